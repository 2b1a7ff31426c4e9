"""Training from Python."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from clbench.config.spec import Resolver, ScenarioLike, Spec, StrategyLike, listed
from clbench.config.study import Block, Study, expand, read_study
from clbench.results import Result, read
from clbench.runs.execution import Execution
from clbench.runs.job import Job
from clbench.runs.launch import launch
from clbench.runs.launch.grid import Outcome
from clbench.runs.restore import resumed_spec
from clbench.tools.report.display import outcome_tables, show_outcomes
from clbench.tools.tune.tuning import Tuning
from clbench.ui.progress import ConsoleProgress, Progress


def run(
    scenario: ScenarioLike,
    strategy: StrategyLike,
    *,
    seed: int = 0,
    tasks: int | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    engine: str = "auto",
    data_dir: str | Path | None = None,
    out: str | Path = "results/runs",
    threads: int | None = None,
    keep_model: bool = False,
    tensorboard: bool = False,
    quiet: bool = False,
) -> Result:
    """Train one run, or resume or reuse it, and return its result.

    `scenario` and `strategy` are names, classes or instances; a list of strategies combines them.
    `settings` is what `--set` takes, such as `{"steps": 500, "si.c": 0.1}`.
    """
    spec = Resolver(scenario, strategy).resolve(settings or {}, seed, tasks)
    execution = Execution.choose(out, data_dir, device, engine, threads, keep_model, tensorboard)
    return _train(spec, execution, quiet)


def resume(
    run: Result | str | Path,
    *,
    tasks: int | None = None,
    scenario: ScenarioLike | None = None,
    strategy: StrategyLike | None = None,
    settings: Mapping[str, Any] | None = None,
    quiet: bool = False,
    **options: Any,
) -> Result:
    """Continue or extend a stored run with its own settings, under today's code.

    Python objects that the run had are given again. `options` are those of `run`, such as `device`.
    """
    stored = read(run.folder if isinstance(run, Result) else Path(run).expanduser())
    spec = resumed_spec(stored, tasks, settings, scenario, strategy)
    return _train(spec, Execution.choose(**options), quiet)


def _train(spec: Spec, execution: Execution, quiet: bool) -> Result:
    job = Job(spec, execution)
    if not job.stored():
        job.rehearse()
    result = job.execute(Progress() if quiet else ConsoleProgress())
    if not quiet:
        show_outcomes([Outcome(spec, result)])
    return result


class Runs(list[Result]):
    """A list of results, which a notebook shows as a table."""

    def __init__(self, results: Sequence[Result], outcomes: Sequence[Outcome]) -> None:
        super().__init__(results)
        self._outcomes = outcomes

    def _repr_html_(self) -> str:
        return "\n".join(table.html() for table in outcome_tables(self._outcomes))


def run_all(
    scenarios: ScenarioLike | Sequence[ScenarioLike] | Path | Tuning,
    strategies: StrategyLike | Sequence[StrategyLike] = (),
    *,
    seeds: int | Collection[int] | None = None,
    tasks: int | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    engine: str = "auto",
    data_dir: str | Path | None = None,
    out: str | Path = "results/runs",
    threads: int | None = None,
    jobs: int | None = None,
    stack: int | None = None,
    scheduler: str | None = None,
    worker_wait: float = 60,
    keep_model: bool = False,
    tensorboard: bool = False,
    quiet: bool = False,
) -> Runs:
    """Train each strategy on each scenario, as `clbench run` does, and return the results.

    In place of the scenarios, give a study file or what `tune` returned; `strategies` then selects
    among its runs. Here a list of strategies is a grid, and a list within it combines them. A list
    of values in `settings` is swept. A run that fails doesn't stop the others: it gives a warning,
    and its result has the status "failed".
    """
    given = Block.of([], listed(strategies), seeds, tasks, settings)
    if isinstance(scenarios, Tuning):
        specs = expand(scenarios.study(), given)
    elif isinstance(scenarios, Path | str) and Path(scenarios).suffix.lower() == ".toml":
        specs = read_study(Path(scenarios).expanduser(), given)
    else:
        specs = expand(Study(), given.model_copy(update={"scenarios": listed(scenarios)}))
    choices: dict[str, Any] = {"out": out, "data_dir": data_dir, "device": device, "engine": engine}
    choices |= {"threads": threads, "keep_model": keep_model, "tensorboard": tensorboard}
    outcomes = launch(specs, choices, jobs, scheduler, stack, quiet, worker_wait)
    if not quiet:
        show_outcomes(outcomes)
    results = []
    for outcome in outcomes:
        if outcome.result:
            results.append(outcome.result)
            continue
        warnings.warn(f"{outcome.spec.label} failed: {outcome.error}", stacklevel=2)
        with suppress(Exception):  # It may have failed before it had a folder.
            results += filter(None, [Job(outcome.spec, Execution.choose(out, data_dir)).begun()])
    return Runs(results, outcomes)
