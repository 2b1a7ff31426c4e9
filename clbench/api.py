"""The Python call."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from clbench.config.spec import Resolver, ScenarioLike, StrategyLike
from clbench.results import Result
from clbench.runs.execution import Execution
from clbench.runs.job import Job
from clbench.runs.launch.grid import Outcome
from clbench.tools.report.display import show_outcomes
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
    job = Job(spec, execution)
    if not job.stored():
        job.rehearse()
    result = job.execute(Progress() if quiet else ConsoleProgress())
    if not quiet:
        show_outcomes([Outcome(spec, result)])
    return result
