"""Run a list of runs: one after another, on several local processes, or on a Dask cluster."""

from collections.abc import Sequence
from typing import Any

from clbench.display import ConsoleProgress
from clbench.errors import ClbenchError, require_extra
from clbench.execution import Execution
from clbench.grid import Outcome, attempt, preflight
from clbench.launch.local import run_in_processes
from clbench.spec import Spec


def launch(
    specs: Sequence[Spec], choices: dict[str, Any], jobs: int = 1, scheduler: str | None = None
) -> list[Outcome]:
    """Check every run, then train. `choices` are the arguments of `Execution.choose`."""
    if scheduler:
        if jobs > 1:
            raise ClbenchError("Give --jobs or --scheduler, not both.")
        require_extra("dask", "distributed")
        from clbench.launch.cluster import run_on_cluster

        return run_on_cluster(specs, choices, scheduler)
    execution = Execution.choose(**choices)
    preflight(specs, execution)
    if jobs > 1 and len(specs) > 1:
        return run_in_processes(specs, execution, min(jobs, len(specs)))
    return [attempt(spec, execution, ConsoleProgress()) for spec in specs]
