"""Check every run before any trains, and find out which are still to do."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from clbench.config.spec import Spec
from clbench.errors import ClbenchError
from clbench.results import Result
from clbench.runs.demand import Demand
from clbench.runs.execution import Execution
from clbench.runs.job import Job
from clbench.runs.launch.stacks import demand_in_a_stack
from clbench.runs.place import folder_stem


@dataclass
class Survey:
    """Runs are known by their position in the list."""

    done: dict[int, Result] = field(default_factory=dict)
    to_do: dict[int, Demand] = field(default_factory=dict)
    threads: dict[int, int] = field(default_factory=dict)
    """Of the runs that have begun."""


def preflight(specs: Sequence[Spec], execution: Execution, *, stacking: bool = False) -> Survey:
    """Raise what would stop a run from starting. Seeds of one configuration are tried once."""
    survey, stems = Survey(), stored_stems(execution)
    demands: dict[object, Demand] = {}
    for number, spec in enumerate(specs):
        key = spec.key
        try:
            if key not in demands or spec.folder or folder_stem(spec) in stems:
                job = Job(spec, execution)
                if result := job.stored():
                    survey.done[number] = result
                    continue
                if threads := job.threads_so_far():
                    survey.threads[number] = threads
                if key not in demands:
                    demands[key] = _rehearsed(job, stacking)
        except ClbenchError:
            raise
        except Exception:  # A fault in a plugin's code fails that run alone, with its traceback.
            demands.setdefault(key, Demand())
        survey.to_do[number] = demands[key]
    return survey


def _rehearsed(job: Job, stacking: bool) -> Demand:
    with job.execution.applied():
        learner = job.rehearse()
        return demand_in_a_stack(job) if stacking and learner.can_stack() else job.demand


def stored_stems(execution: Execution) -> set[str]:
    """A run whose stem isn't among these is still to do, and no data need be read to tell."""
    return {path.name.rpartition("_")[0] for path in execution.out.glob("*_seed*")}
