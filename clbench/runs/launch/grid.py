"""Train a run or a stack in this process. One that fails doesn't stop the rest."""

import json
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from clbench.config.spec import Spec
from clbench.engine.driver import together
from clbench.engine.work import Coroutine
from clbench.errors import ClbenchError
from clbench.results import Result
from clbench.runs.execution import Execution
from clbench.runs.job import Job
from clbench.runs.shared_data import SharedData
from clbench.ui.progress import Progress


@dataclass(frozen=True)
class Outcome:
    """A run's result, or why there is none."""

    spec: Spec
    result: Result | None = None
    error: str | None = None


def attempt(
    specs: Sequence[Spec], execution: Execution, progress: Callable[[], Progress]
) -> list[Outcome]:
    """Run one run, or several as a stack."""
    execution, data = replace(execution, stacked=len(specs) > 1), SharedData()

    def course(spec: Spec) -> Coroutine[Result]:
        job = Job(spec, execution)
        if execution.stacked:
            data.adopt(job.curriculum.tasks)
        return (yield from job.course(progress()))

    # Every process takes its locks in the same order, so that none waits for another in a ring.
    order = sorted(range(len(specs)), key=lambda n: (specs[n].seed, json.dumps(specs[n].config())))
    with execution.applied():
        ended = dict(zip(order, together([course(specs[n]) for n in order]), strict=True))
    return [_outcome(spec, ended[number], progress()) for number, spec in enumerate(specs)]


def _outcome(spec: Spec, ended: Result | Exception, progress: Progress) -> Outcome:
    if isinstance(ended, Result):
        return Outcome(spec, ended)
    if isinstance(ended, ClbenchError):
        progress.message(f"{spec.label} failed: {ended}")
        return Outcome(spec, error=str(ended))
    progress.message(f"{spec.label} failed:\n{''.join(traceback.format_exception(ended))}")
    return Outcome(spec, error=f"{type(ended).__name__}: {ended}")
