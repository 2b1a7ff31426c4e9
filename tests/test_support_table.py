"""Every strategy on every scenario runs or is refused, as the docs' support table says."""

import math
import re

import pytest
import torch
from support import ON_A_TRANSFORMER, REPOSITORY

from clbench import Classification, Refused
from clbench.config import plugins
from clbench.config.spec import Resolver, prefix_of
from clbench.runs.execution import Execution
from clbench.runs.job import Job
from clbench.runs.learner import Learner, Watcher

BRIDGED = [name for name in plugins.names("strategy") if name.startswith("avalanche:")]
BUDGET = {"steps": 2, "batch_size": 4}
KEPT_EXAMPLES = 40


def thinned(examples):
    return examples.subset(torch.arange(0, len(examples), 1 + len(examples) // KEPT_EXAMPLES))


def is_refused(scenario, strategy, settings, execution):
    """Learn two tasks and score the first. Any error but a refusal with a reason escapes."""
    resolver = Resolver(scenario, strategy)
    few = {key: 4 for key in [f"{strategy}.examples"] if resolver.key(key)}
    try:
        spec = resolver.resolve(BUDGET | settings | few | resolver.small_settings())
        curriculum = Job(spec, execution).curriculum
        for task in curriculum.tasks[:2]:
            if isinstance(task, Classification):
                task.train, task.scored = thinned(task.train), thinned(task.scored)
        learner = Learner(spec, curriculum, execution)
        for _ in range(2):
            learner.learn(Watcher())
    except Refused as refusal:
        reason = str(refusal)
    else:
        assert all(map(math.isfinite, learner.scorer.score(curriculum.tasks[0]).values()))
        return False
    assert prefix_of(strategy) in reason
    return True


@pytest.mark.parametrize("scenario", list(plugins.names("scenario")))
def test_every_strategy_runs_or_is_refused(scenario, tiny):
    pytest.importorskip("avalanche")
    settings, data_dir = tiny(scenario)
    if "unroll" in settings:
        settings["batch_size"] = 1  # Each copy of a game starts an emulator.
    execution = Execution.choose(data_dir=data_dir, device="cpu")
    refused = [s for s in plugins.names("strategy") if is_refused(scenario, s, settings, execution)]
    if "backbone" not in settings:  # The docs say so once, above the table.
        refused = [name for name in refused if name not in ON_A_TRANSFORMER]
    if set(BRIDGED) <= set(refused):
        refused = [name for name in refused if name not in BRIDGED] + ["avalanche:*"]
    refusals = ", ".join(f"`{name}`" for name in refused) or "None"
    page = (REPOSITORY / "docs" / "strategies.md").read_text()
    table = page.partition("| Scenarios | Refuse |")[2].partition("\n\n")[0]
    listed = re.findall(rf"^\| [^|]*`{scenario}`[^|]* \| (.*) \|$", table, re.MULTILINE)
    assert listed == [refusals], f"in docs/strategies.md, `{scenario}` must refuse: {refusals}"
