"""A run on a Dask worker. It works in a scratch folder, and sends each change to the caller."""

import math
import tempfile
import threading
import time
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any

from distributed import Event, Queue, get_client

from clbench.config.spec import Spec
from clbench.engine.plan import Plan
from clbench.files import write_atomically
from clbench.runs.execution import Execution
from clbench.runs.job import Job
from clbench.runs.launch.grid import attempt
from clbench.ui.progress import ConsoleProgress

Changes = list[tuple[str, bytes | None]]
"""Files by their path in a run's folder, in the order of writing. None is a removal."""

BUSY = "another process has it"
_CALLER_SECONDS = 900
_SECONDS_BETWEEN_LOOKS = 1.0
_SENDING_SHARE = 0.1
# Runs seed the global generators, so the threads of one worker must take turns.
_one_run_at_a_time = threading.Lock()


class Mirror:
    """Tells what has changed in a folder, whichever files a run keeps there."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.known: dict[str, tuple[int, ...]] = {}

    def changes(self) -> Changes:
        """Return the folder as it was at one instant, from which a run resumes as after a kill."""
        while True:
            try:
                stamps = self._stamps()
                new = sorted((s, name) for name, s in stamps.items() if self.known.get(name) != s)
                written = [(name, (self.folder / name).read_bytes()) for _, name in new]
                if stamps == self._stamps():
                    break
            except FileNotFoundError:  # Another thread has just removed it.
                continue
        removed, self.known = self.known.keys() - stamps.keys(), stamps
        return [*written, *((name, None) for name in removed)]

    def apply(self, changes: Changes) -> None:
        for name, content in changes:
            if content is None:
                (self.folder / name).unlink(missing_ok=True)
            else:
                write_atomically(self.folder / name, content)
        self.known = self._stamps()

    def _stamps(self) -> dict[str, tuple[int, ...]]:
        found = {path: path.stat() for path in self.folder.rglob("[!.]*") if path.is_file()}
        return {
            path.relative_to(self.folder).as_posix(): (stat.st_mtime_ns, stat.st_size, stat.st_ino)
            for path, stat in found.items()
        }


class _Reporter(ConsoleProgress):
    """Prints to the worker's log, and sends the caller the same lines and the run's new files."""

    def __init__(self, channel: str, number: int, mirror: Mirror) -> None:
        super().__init__(shared=True)
        self.client, self.number, self.mirror = get_client(), number, mirror
        self.inbox, self.ended = Queue(channel, self.client), Event(channel, self.client)
        self.token, self.lines = uuid.uuid4().hex, list[str]()
        self.began, self.looked, self.sending = time.monotonic(), -math.inf, 0.0
        self.resumed_at: float | None = None

    def fetch(self) -> bool:
        """Ask the caller for the files as they are now, since Dask may be repeating this task."""
        reply = Queue(self.token, self.client)
        try:
            self._put(hello=True)
            files = reply.get(timeout=_CALLER_SECONDS)
        finally:
            reply.close()
        self.mirror.apply(files or [])
        return files is not None

    def message(self, text: str) -> None:
        self.lines.append(text)
        super().message(text)

    def planned(self, phase: str, plan: Plan) -> None:
        super().planned(phase, plan)
        self._send_if_cheap()

    def scored(self, visit: int, task: str, scores: dict[str, float | None]) -> None:
        super().scored(visit, task, scores)
        self._send_if_cheap()

    def advanced(self, visits: float) -> None:
        if self.resumed_at is None:
            self.resumed_at = visits
            self._put(resumed_at=visits)
        if time.monotonic() - self.looked > _SECONDS_BETWEEN_LOOKS:
            self._send_if_cheap()

    def _send_if_cheap(self) -> None:
        self.looked = time.monotonic()
        if self.sending < _SECONDS_BETWEEN_LOOKS + _SENDING_SHARE * (self.looked - self.began):
            if self.ended.is_set():
                raise ConnectionError("the command that asked for this run has ended")
            self.send()
            self.sending += time.monotonic() - self.looked

    def send(self) -> None:
        changes, lines, self.lines = self.mirror.changes(), self.lines, []
        if changes or lines:
            self._put(changes=changes, lines=lines)

    def _put(self, **news: Any) -> None:
        self.inbox.put({"run": self.number, "token": self.token} | news, timeout=_CALLER_SECONDS)


def work(spec: Spec, choices: dict[str, Any], name: str, channel: str, number: int) -> str | None:
    """Train the run whose folder has this `name` at the caller's, and return its error, if any."""
    with _one_run_at_a_time, tempfile.TemporaryDirectory(prefix="clbench-") as scratch:
        folder = Path(scratch, name)
        spec = replace(spec, folder=folder if spec.folder and spec.folder.name == name else None)
        reporter = _Reporter(channel, number, Mirror(folder))
        try:
            if reporter.ended.is_set() or not reporter.fetch():
                return BUSY
            job = Job(spec, replace(Execution.choose(**choices), out=Path(scratch)))
            if job.folder != folder:
                return "the worker has other plugin code or other data than this machine"
            execution = replace(job.execution, threads=job.threads_alone())
            del job  # Its data would be held twice.
            (outcome,) = attempt([spec], execution, lambda: reporter)
            reporter.send()
        finally:
            reporter.inbox.close()
        return outcome.error
