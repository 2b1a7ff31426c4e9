"""Run a list of runs: in this process, on several local ones, or on a Dask cluster."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from clbench.config.spec import Spec
from clbench.errors import ClbenchError, require_extra
from clbench.limits import require_runs
from clbench.runs.execution import Execution
from clbench.runs.launch.allocation import allocate
from clbench.runs.launch.grid import Outcome, attempt
from clbench.runs.launch.local import Pool, can_spread
from clbench.runs.launch.preflight import Survey, preflight
from clbench.ui.progress import ConsoleProgress, Progress


def launch(
    specs: Sequence[Spec],
    choices: dict[str, Any],
    jobs: int | None = None,
    scheduler: str | None = None,
    stack: int | None = None,
    quiet: bool = False,
    worker_wait: float = 60,
) -> list[Outcome]:
    """Check every run, then train. `choices` are the arguments of `Execution.choose`.

    `worker_wait` is the minutes for which a cluster may be without any worker.
    """
    require_runs(len(specs))
    if any(count is not None and count < 1 for count in (jobs, stack)):
        raise ClbenchError("The number of jobs and the size of a stack must be at least 1.")
    if scheduler:
        if (jobs or 1) > 1 or stack:
            raise ClbenchError("--scheduler takes neither --jobs nor --stack.")
        require_extra("dask", "distributed")
    here: dict[str, Any] = dict(choices, device="cpu") if scheduler else choices
    execution = Execution.choose(**here)
    stack = stack or (None if execution.device.type == "cuda" else 1)  # On a CPU, processes win.
    survey = preflight(specs, execution, stacking=stack != 1 and len(specs) > 1)
    progress = Progress() if quiet else ConsoleProgress()
    outcomes = {number: Outcome(specs[number], result) for number, result in survey.done.items()}
    for number, result in survey.done.items():
        progress.message(f"{specs[number].label}: already done, in {result.folder}")
    if survey.to_do and scheduler:
        from clbench.runs.launch.cluster import run_on_cluster

        to_do = {number: specs[number] for number in survey.to_do}
        outcomes |= run_on_cluster(to_do, choices, execution, scheduler, worker_wait, progress)
    elif survey.to_do:
        outcomes |= _run_locally(specs, survey, execution, jobs, stack, progress)
    return [outcomes[number] for number in range(len(specs))]


def _run_locally(
    specs: Sequence[Spec],
    survey: Survey,
    execution: Execution,
    jobs: int | None,
    stack: int | None,
    progress: Progress,
) -> dict[int, Outcome]:
    plan = allocate(specs, survey, execution, jobs, stack)
    if stack != 1 and len(survey.to_do) > 1:
        alone = {specs[n].strategy_name for n, own in survey.to_do.items() if not own.stackable}
        for name in sorted(alone):
            progress.message(f"{name} can't be stacked here, so each of its runs trains alone.")
    if plan.jobs > 1:
        if can_spread([specs[number] for number in survey.to_do], asked=bool(jobs)):
            return Pool(specs, execution, plan, progress).run()
        if jobs:
            progress.message("No other process can be given these runs, so they take turns.")
        plan = allocate(specs, survey, execution, 1, stack)
    outcomes: dict[int, Outcome] = {}
    for unit in plan.units:
        own = [specs[number] for number in unit.numbers]
        shown = partial(ConsoleProgress, shared=len(own) > 1)
        each = shown if isinstance(progress, ConsoleProgress) else Progress
        ended = attempt(own, replace(execution, threads=unit.threads), each)
        outcomes |= zip(unit.numbers, ended, strict=True)
    return outcomes
