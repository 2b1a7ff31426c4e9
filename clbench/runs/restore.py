"""Rebuild a stored run's learner from the model that it kept."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from clbench import results
from clbench.config import plugins
from clbench.config.card import components
from clbench.config.spec import Resolver, ScenarioLike, Spec
from clbench.config.stored import completed
from clbench.core.model import Model
from clbench.errors import ClbenchError
from clbench.results import Result
from clbench.runs import checkpoint
from clbench.runs.execution import Execution
from clbench.runs.history import History
from clbench.runs.job import Job
from clbench.runs.learner import Learner


@dataclass
class Restored:
    learner: Learner
    history: History
    displacement: dict[str, Tensor]


def spec_of(
    result: Result, scenario: ScenarioLike | None = None, settings: Mapping[str, Any] | None = None
) -> Spec:
    """Resolve a stored run again. A file never chooses a module to import."""
    names: list[tuple[plugins.Kind, str]] = [("strategy", n) for n in components(result.strategy)]
    for kind, name in names if scenario else [("scenario", result.scenario), *names]:
        if ":" in name and not plugins.is_trusted(kind, name):
            raise ClbenchError(
                f"{result.folder} was made by {name}, which isn't installed. If you trust it, "
                "import its module first; on the command line, give --import."
            )
    result = completed(result)
    objects = {k for k, v in result.config.items() if isinstance(v, str) and v.startswith("<")}
    if scenario is None and (missing := objects - set(settings or ())):
        raise ClbenchError(
            f"{result.folder} had Python objects as {min(missing)}. Give them again, in "
            "`settings` or `scenario`."
        )
    stored = {key: value for key, value in result.config.items() if key not in objects}
    resolver = Resolver(scenario or result.scenario, result.strategy)
    spec = resolver.resolve(stored | dict(settings or {}), result.seed, result.visits)
    for key, value in spec.config("identity").items():
        # Gymnasium, for one, imports the module in an id such as "module:Name".
        for text in value if isinstance(value, list) else str(value).split(","):
            module, colon, _ = str(text).strip().partition(":")
            if colon and module not in sys.modules and not isinstance(value, dict):
                raise ClbenchError(f"{result.folder} has {key}={value}. Import {module} first.")
    return spec


def restore(result: Result, execution: Execution, spec: Spec) -> Restored:
    path = result.folder / checkpoint.model_name(result.visits)
    if not path.exists():
        raise ClbenchError(f"{result.folder} has no model. Run it again with --keep-model.")
    job = Job(spec, execution)
    if job.curriculum.fingerprint != result.record["data"]:
        raise ClbenchError(f"{result.folder} was trained on other data than is found now.")
    learner = Learner(job.spec, job.curriculum, execution)
    snapshot, history = checkpoint.read(path)
    return Restored(learner, History(**history), learner.restore(snapshot)["displacement"])


def load_model(
    run: Result | str | Path,
    *,
    device: str = "cpu",
    data_dir: str | Path | None = None,
    scenario: ScenarioLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Model:
    """Return the final model of a run made with `keep_model`, in evaluation mode.

    Call it as `model(x, task_index)`. Python objects that the run had are given again, as to `run`.
    """
    result = run if isinstance(run, Result) else results.read(Path(run).expanduser())
    execution = Execution.choose(data_dir=data_dir, device=device)
    return restore(result, execution, spec_of(result, scenario, settings)).learner.run.model.eval()
