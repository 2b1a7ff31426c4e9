"""Rebuild a stored run's learner from the model that it kept."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from clbench import checkpoint, plugins, results
from clbench.errors import ClbenchError
from clbench.execution import Execution
from clbench.history import History
from clbench.job import Job
from clbench.learner import Learner
from clbench.model import Model
from clbench.results import Result
from clbench.spec import Resolver, ScenarioLike, Spec, components


@dataclass
class Kept:
    learner: Learner
    history: History
    displacement: dict[str, Tensor]


def spec_of(result: Result, scenario: ScenarioLike | None = None) -> Spec:
    """Resolve a stored run again. A file never chooses a module to import."""
    names: list[tuple[plugins.Kind, str]] = [("strategy", n) for n in components(result.strategy)]
    for kind, name in names if scenario else [("scenario", result.scenario), *names]:
        if ":" in name and not plugins.is_trusted(kind, name):
            raise ClbenchError(
                f"{result.folder} was made by {name}, which isn't installed. If you trust it, "
                "import its module first; on the command line, give --import."
            )
    for key, value in result.config.items():
        # Gymnasium, for one, imports the module in an id such as "module:Name".
        modules = re.findall(r"([A-Za-z_][\w.]*):\w", str(value))
        if key in result.record["protocol"] and any(name not in sys.modules for name in modules):
            raise ClbenchError(f"{result.folder} has {key}={value}. Import that module first.")
    given = (
        result.config if scenario is None else {k: v for k, v in result.config.items() if "." in k}
    )
    resolver = Resolver(scenario or result.scenario, result.strategy)
    return resolver.resolve(given, result.seed, result.visits)


def restore(result: Result, execution: Execution, scenario: ScenarioLike | None = None) -> Kept:
    path = result.folder / checkpoint.model_name(result.visits)
    if not path.exists():
        raise ClbenchError(f"{result.folder} has no model. Run it again with --keep-model.")
    job = Job(spec_of(result, scenario), execution)
    if job.curriculum.fingerprint != result.record["data"]:
        raise ClbenchError(f"{result.folder} was trained on other data than is found now.")
    learner = Learner(job.spec, job.curriculum, execution)
    snapshot, history = checkpoint.read(path)
    return Kept(learner, History(**history), learner.restore(snapshot)["displacement"])


def load_model(
    run: Result | str | Path,
    *,
    device: str = "cpu",
    data_dir: str | Path | None = None,
    scenario: ScenarioLike | None = None,
) -> Model:
    """Return the final model of a run made with `keep_model`, in evaluation mode.

    Call it as `model(x, task_index)`. Give `scenario` again if it was built from Python objects.
    """
    result = run if isinstance(run, Result) else results.read(Path(run).expanduser())
    execution = Execution.choose(data_dir=data_dir, device=device)
    return restore(result, execution, scenario).learner.run.model.eval()
