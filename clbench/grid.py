"""Run many runs. All are checked before any trains, and one that fails doesn't stop the rest."""

import json
import traceback
from collections.abc import Sequence
from dataclasses import dataclass

from clbench.errors import ClbenchError
from clbench.execution import Execution
from clbench.job import Job
from clbench.results import Result
from clbench.spec import Spec
from clbench.trainer import Progress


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
        key = spec.scenario_name, spec.strategy_name, json.dumps(spec.config())
        if key not in tried and not (job := Job(spec, execution)).stored():
            job.rehearse()
            tried.add(key)


def attempt(spec: Spec, execution: Execution, progress: Progress) -> Outcome:
    try:
        return Outcome(spec, Job(spec, execution).execute(progress))
    except ClbenchError as error:
        progress.message(f"{spec.label} failed: {error}")
        return Outcome(spec, error=str(error))
    except Exception as error:
        progress.message(f"{spec.label} failed:\n{traceback.format_exc()}")
        return Outcome(spec, error=f"{type(error).__name__}: {error}")
