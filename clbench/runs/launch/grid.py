"""Run many runs. All are checked before any trains, and one that fails doesn't stop the rest."""

import json
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from clbench.config.spec import Spec
from clbench.engine.driver import together
from clbench.engine.work import Course
from clbench.errors import ClbenchError
from clbench.results import Result
from clbench.runs.execution import Execution
from clbench.runs.job import Job
from clbench.ui.progress import Progress


@dataclass(frozen=True)
class Outcome:
    """A run's result, or why there is none."""

    spec: Spec
    result: Result | None = None
    error: str | None = None


def preflight(specs: Sequence[Spec], execution: Execution) -> None:
    """Raise what would stop a run from starting. Seeds of one configuration are tried once."""
    tried = set()
    for spec in specs:
        try:
            if spec.key not in tried and not (job := Job(spec, execution)).stored():
                tried.add(spec.key)
                job.rehearse()
        except ClbenchError:
            raise
        except Exception:
            continue  # A fault in a plugin's code fails that run alone, with its traceback.


def stacks(specs: Sequence[Spec], size: int) -> list[list[int]]:
    """Group the positions of runs that differ only in seed or strength."""
    alike: dict[object, list[int]] = defaultdict(list)
    for number, spec in enumerate(specs):
        kind = spec.scenario_name, spec.strategy_name, json.dumps(spec.config("protocol"))
        alike[number if size == 1 else kind].append(number)
    return [
        own[start : start + size] for own in alike.values() for start in range(0, len(own), size)
    ]


def attempt(
    specs: Sequence[Spec], execution: Execution, progress: Callable[[], Progress]
) -> list[Outcome]:
    """Run one run, or several as a stack."""
    execution = replace(execution, stacked=len(specs) > 1)

    def course(spec: Spec) -> Course[Result]:
        return (yield from Job(spec, execution).course(progress()))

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
