"""Rebuild a stored run: its description, to resume it, and its learner from a kept model."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from clbench import results
from clbench.config import plugins
from clbench.config.card import components
from clbench.config.identity.origin import modules_named
from clbench.config.spec import USERS_OWN, Resolver, ScenarioLike, Spec, StrategyLike
from clbench.config.stored import changed_settings, completed, objects_in, texts_in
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
    result: Result,
    scenario: ScenarioLike | None = None,
    settings: Mapping[str, Any] | None = None,
    strategy: StrategyLike | None = None,
    *,
    needs_data: bool = True,
) -> Spec:
    """Resolve a stored run again. A file never chooses a module to import."""
    names: list[tuple[plugins.Kind, str]] = [] if scenario else [("scenario", result.scenario)]
    names += [] if strategy else [("strategy", name) for name in components(result.strategy)]
    for kind, name in names:
        if ":" in name and not plugins.is_trusted(kind, name):
            raise ClbenchError(
                f"{result.folder} was made by {name}, which isn't installed. If you trust it, "
                "import its module first; on the command line, give --import."
            )
    resolver = Resolver(scenario or result.scenario, strategy or result.strategy)
    config = completed(result, resolver.parts).config
    objects = objects_in(config)
    stored = {key: value for key, value in config.items() if key not in objects}
    missing = objects - {
        *(settings or ()),
        *(() if needs_data else result.record.get("unhashed", ())),
    }
    if missing := {key for key in missing if not (strategy if "." in key else scenario)}:
        raise ClbenchError(
            f"{result.folder} had Python objects as {min(missing)}. Give them again, in "
            "`settings` or `scenario`."
        )
    for key, value in stored.items():
        # Gymnasium, for one, imports the module in an id such as "module:Name".
        for module, _ in (found for text in texts_in(value) for found in modules_named(text)):
            if module not in sys.modules and key not in (settings or ()):
                raise ClbenchError(
                    f"{result.folder} has {key}={value}. Import {module} first, if you trust it; "
                    "on the command line, give --import."
                )
    return resolver.resolve(stored | dict(settings or {}), result.seed, result.visits or None)


def resumed_spec(
    result: Result,
    tasks: int | None = None,
    settings: Mapping[str, Any] | None = None,
    scenario: ScenarioLike | None = None,
    strategy: StrategyLike | None = None,
) -> Spec:
    """Describe the rest of a run: as far as it was asked to go or, if it got there, to the end."""
    spec = spec_of(result, scenario, settings, strategy)
    config = spec.config("identity")
    plain = config.keys() & result.config.keys() - objects_in(config)
    if changed := changed_settings(result, {key: config[key] for key in sorted(plain)}):
        raise ClbenchError(f"A resumed run keeps its settings, and {changed[0]}.")
    if tasks is not None and tasks < 1:
        raise ClbenchError("The number of tasks must be at least 1.")
    planned = None if result.complete else result.record.get("planned")
    # Every setting was given just now, which doesn't make the strengths the user's own.
    tuning = result.record["tuning"] if spec.tuning == USERS_OWN else spec.tuning
    folder = result.folder.resolve() if result.folder.name in ("", "..") else result.folder
    return replace(spec, tasks=tasks or planned, tuning=tuning, folder=folder)


def restore(result: Result, execution: Execution, spec: Spec) -> Restored:
    path = result.folder / checkpoint.model_name(result.visits)
    if not path.exists():
        raise ClbenchError(f"{result.folder} has no model. Run it again with --keep-model.")
    job = Job(spec, execution)
    if job.curriculum.fingerprint != result.record["data"]:
        raise ClbenchError(f"{result.folder} was trained on other data than is found now.")
    learner = Learner(job.spec, job.curriculum, execution)
    snapshot, history = checkpoint.read(path, result.record["hash"], result.record["untrained"])
    with checkpoint.fitting(path):
        return Restored(learner, history, learner.restore(snapshot)["displacement"])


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
