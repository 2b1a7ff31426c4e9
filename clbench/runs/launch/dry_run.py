"""How far runs have come, without training or downloading anything."""

from collections.abc import Iterator, Sequence

from clbench.config.spec import Spec
from clbench.core.data import without_downloads
from clbench.errors import MissingData
from clbench.runs.execution import Execution
from clbench.runs.job import Job
from clbench.runs.launch.preflight import stored_stems
from clbench.runs.place import folder_stem


def states(specs: Sequence[Spec], execution: Execution) -> Iterator[str]:
    stems = stored_stems(execution)
    for spec in specs:
        yield _state(spec, execution) if spec.folder or folder_stem(spec) in stems else "to do"


def _state(spec: Spec, execution: Execution) -> str:
    try:
        with without_downloads():
            job = Job(spec, execution)
    except MissingData:
        return "unknown, as its data is missing"
    if job.stored():
        return "done"
    if begun := job.begun():
        return f"{begun.status} after {begun.visits} of {job.visits} tasks"
    likest = job.place.likest()
    return f"to do; {likest[0].folder.name} differs: {likest[1]}" if likest else "to do"
