"""Run on a Dask cluster. Workers need no shared disk: a run's files travel back to the caller."""

import json
import tempfile
import threading
from collections.abc import Sequence
from typing import Any

from distributed import Client, as_completed

from clbench.config.spec import Spec
from clbench.errors import ClbenchError
from clbench.files import write_atomically
from clbench.runs import checkpoint
from clbench.runs.execution import Execution
from clbench.runs.job import Job
from clbench.runs.launch.grid import Outcome, attempt, preflight
from clbench.ui.progress import ConsoleProgress

Files = dict[str, bytes]

_CONNECT_SECONDS = 10
# Runs seed the global generators, so the threads of one worker must take turns.
_one_run_at_a_time = threading.Lock()


def run_on_cluster(specs: Sequence[Spec], choices: dict[str, Any], address: str) -> list[Outcome]:
    here, progress = Execution.choose(**_with(choices, device="cpu")), ConsoleProgress()
    preflight(specs, here)
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ClbenchError(f"Can't reach a Dask scheduler at {address}: {error}") from None
    outcomes, submitted = {}, {}
    with client:
        for number, spec in enumerate(specs):
            job = Job(spec, here)
            if result := job.stored():
                outcomes[number] = Outcome(spec, result)
                continue
            saved = job.folder / checkpoint.NAME
            files = {saved.name: saved.read_bytes()} if saved.exists() else {}
            # Dask itself gives the task of a lost worker to another.
            submitted[client.submit(_work, spec, choices, job.hash, files, pure=False)] = number
        progress.message(f"{len(submitted)} runs sent to {address}; {len(outcomes)} already done")
        for future in as_completed(list(submitted), loop=client.loop):
            number = submitted.pop(future)
            outcomes[number] = outcome = _receive(Job(specs[number], here), future, progress)
            progress.message(f"{outcome.spec.label}: {outcome.error or 'done'}")
            future.release()
    return [outcomes[number] for number in range(len(specs))]


def _with(choices: dict[str, Any], **changes: str) -> dict[str, Any]:
    return choices | changes


def _receive(job: Job, future: Any, progress: ConsoleProgress) -> Outcome:
    try:
        files, problem = future.result()
    except Exception as error:
        return Outcome(job.spec, error=f"{type(error).__name__}: {error}")
    with job.lock(progress):
        begun, record = job.begun(), json.loads(files.get("run.json", "{}"))
        if record and not job.stored() and len(record["order"]) >= (begun.visits if begun else 0):
            for name in sorted(files, key="run.json".__eq__):
                write_atomically(job.folder / name, files[name])
            if checkpoint.NAME not in files:
                (job.folder / checkpoint.NAME).unlink(missing_ok=True)
    if problem:
        progress.message(problem[1])
        return Outcome(job.spec, error=problem[0])
    return Outcome(job.spec, job.stored())


class _Log(ConsoleProgress):
    """Remembers its last message, which for a failed run holds the traceback."""

    def message(self, text: str) -> None:
        self.last = text
        super().message(text)


def _work(spec: Spec, choices: dict[str, Any], expected: str, files: Files) -> tuple[Files, Any]:
    with _one_run_at_a_time, tempfile.TemporaryDirectory(prefix="clbench-") as scratch:
        job = Job(spec, Execution.choose(**_with(choices, out=scratch)))
        if job.hash != expected:
            return {}, ("the worker has other plugin code or other data than this machine", "")
        log = _Log(shared=True)
        for name, content in files.items():
            write_atomically(job.folder / name, content)
        (outcome,) = attempt([spec], job.execution, lambda: log)
        problem = outcome.error and (outcome.error, log.last)
        made = (path for path in job.folder.rglob("[!.]*") if path.is_file())
        return {
            path.relative_to(job.folder).as_posix(): path.read_bytes() for path in made
        }, problem
