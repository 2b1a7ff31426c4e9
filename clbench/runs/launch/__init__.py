"""Run a list of runs: one after another, on several local processes, or on a Dask cluster."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

from clbench.config.spec import Spec
from clbench.errors import ClbenchError, require_extra
from clbench.runs.execution import Execution
from clbench.runs.launch.grid import Outcome, attempt, preflight, stacks
from clbench.runs.launch.local import run_in_processes
from clbench.ui.progress import ConsoleProgress

_GPU_STACK = 8


def launch(
    specs: Sequence[Spec],
    choices: dict[str, Any],
    jobs: int = 1,
    scheduler: str | None = None,
    stack: int | None = None,
) -> list[Outcome]:
    """Check every run, then train. `choices` are the arguments of `Execution.choose`."""
    if scheduler:
        if jobs > 1 or stack:
            raise ClbenchError("--scheduler takes neither --jobs nor --stack.")
        require_extra("dask", "distributed")
        from clbench.runs.launch.cluster import run_on_cluster

        return run_on_cluster(specs, choices, scheduler)
    execution = Execution.choose(**choices)
    preflight(specs, execution)
    gpu_share = min(_GPU_STACK, math.ceil(len(specs) / jobs))
    groups = stacks(specs, stack or (gpu_share if execution.device.type == "cuda" else 1))
    units = [[specs[number] for number in group] for group in groups]
    if jobs > 1 and len(units) > 1:
        ended = run_in_processes(units, execution, min(jobs, len(units)))
    else:
        ended = [attempt(u, execution, partial(ConsoleProgress, shared=len(u) > 1)) for u in units]
    outcomes = dict(zip(chain(*groups), chain(*ended), strict=True))
    return [outcomes[number] for number in range(len(specs))]
