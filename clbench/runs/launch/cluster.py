"""Run on a Dask cluster. Workers need no shared disk, and a run outlives any of them."""

import time
import uuid
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from distributed import Client, Event, KilledWorker, Queue

from clbench.config.spec import Spec
from clbench.errors import ClbenchError
from clbench.locks import Lock
from clbench.runs.execution import Execution
from clbench.runs.job import LOCK, Job
from clbench.runs.launch.grid import Outcome
from clbench.runs.launch.remote import BUSY, Mirror, work
from clbench.ui.progress import Progress

_CONNECT_SECONDS = 10
_POLL_SECONDS = 0.05
_UNREAD_MESSAGES = 16
_FRUITLESS_STARTS = 3
_GOES_ON = "The same command continues."
_NO_HEADWAY = (
    "it keeps losing its worker at the same point. Give workers more memory or time, or save "
    "within a task with --set checkpoint_every=STEPS."
)


def run_on_cluster(
    specs: Mapping[int, Spec],
    choices: dict[str, Any],
    here: Execution,
    address: str,
    worker_wait: float,
    progress: Progress,
) -> dict[int, Outcome]:
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ClbenchError(f"Can't reach a Dask scheduler at {address}: {error}") from None
    with client, closing(_Caller(client, choices, here, progress)) as caller:
        progress.message(f"Sending {len(specs)} runs to {address}")
        cause = ""
        try:
            for number, spec in specs.items():
                caller.add(number, spec)
                caller.attend()
            while caller.runs and not cause:
                if not caller.attend():
                    cause = caller.lack_of_workers(worker_wait)
                    time.sleep(_POLL_SECONDS)
        except Exception as error:
            if client.status == "running" and not isinstance(error, OSError):
                raise
            cause = f"the scheduler at {address} was lost. {_GOES_ON}"
    return {n: caller.outcomes.get(n) or Outcome(spec, error=cause) for n, spec in specs.items()}


@dataclass
class _Run:
    spec: Spec
    mirror: Mirror
    lock: Lock
    future: Any = None
    """None while another process has the run."""
    token: str | None = None
    """Of the latest start. A worker that was given up for lost may still be sending."""
    resumed_at: float | None = None
    starts: int = 0
    """Since the run last resumed from a later point."""


class _Caller:
    def __init__(
        self, client: Client, choices: dict[str, Any], here: Execution, progress: Progress
    ) -> None:
        self.client, self.choices, self.here, self.progress = client, choices, here, progress
        self.inbox = Queue(f"clbench-{uuid.uuid4().hex}", client, maxsize=_UNREAD_MESSAGES)
        self.runs: dict[int, _Run] = {}
        self.outcomes: dict[int, Outcome] = {}
        self.deserted: float | None = None

    def add(self, number: int, spec: Spec) -> None:
        job = Job(spec, self.here)
        if not job.begun():  # A worker can't see the runs beside it.
            for line in job.place.news(None):
                self.progress.message(f"{spec.label}: {line}")
        folder = job.folder
        self.runs[number] = _Run(spec, Mirror(folder), Lock(folder / LOCK))
        self._submit(number)

    def _submit(self, number: int) -> None:
        run = self.runs[number]
        arguments = run.spec, self.choices, run.mirror.folder.name, self.inbox.name, number
        run.future = self.client.submit(work, *arguments, pure=False)

    def attend(self) -> bool:
        """Deal with what has happened, and return whether any worker sent something."""
        # Listed first, so that all which these runs sent is in the inbox.
        ended = [number for number, run in self.runs.items() if run.future and run.future.done()]
        messages = self.inbox.get(batch=True)
        for message in messages:
            if message["run"] in self.runs:
                self._read(message)
        for number in ended:
            self._collect(number)
        for number, run in self.runs.items():
            if not run.future and run.lock.acquire(blocking=False):
                run.lock.release()
                self._submit(number)
        return bool(messages)

    def _read(self, message: dict[str, Any]) -> None:
        run = self.runs[message["run"]]
        if "hello" in message:
            return self._answer(message["run"], message["token"])
        if message["token"] != run.token:
            return None
        if message.get("resumed_at", run.resumed_at) != run.resumed_at:
            run.resumed_at, run.starts = message["resumed_at"], 1
        if "changes" in message:
            run.mirror.apply(message["changes"])
        for line in message.get("lines", ()):
            self.progress.message(line)
        return None

    def _answer(self, number: int, token: str) -> None:
        """Give a worker the run's files. The run stays locked here until it ends."""
        run, files = self.runs[number], None
        if run.starts >= _FRUITLESS_STARTS:
            self._end(number, _NO_HEADWAY)
        elif run.token or run.lock.acquire(blocking=False):
            if run.token:
                self.progress.message(f"{run.spec.label}: its worker was lost; another takes over")
            run.token, run.starts = token, run.starts + 1
            files = Mirror(run.mirror.folder).changes()
        with closing(Queue(token, self.client)) as reply:
            reply.put(files)

    def _collect(self, number: int) -> None:
        if not (run := self.runs.get(number)):
            return None
        try:
            error = run.future.result()
        except Exception as failure:
            # A run's own error is returned, so this is a worker's. Dask gives up after a few lost
            # ones, however far the run came with each.
            if run.starts < _FRUITLESS_STARTS and not isinstance(failure, ClbenchError):
                run.starts += 1
                return self._submit(number)
            lost = isinstance(failure, KilledWorker)
            error = _NO_HEADWAY if lost else f"on a worker, {type(failure).__name__}: {failure}"
        if error == BUSY:
            self.progress.message(f"{run.spec.label}: waiting for another process that runs it")
            run.future = None
        else:
            self._end(number, error)
        return None

    def _end(self, number: int, error: str | None) -> None:
        run = self.runs.pop(number)
        result = None if error else Job(run.spec, self.here).stored()
        if run.token:
            run.lock.release()
        self.outcomes[number] = Outcome(run.spec, result, error)
        self.progress.message(f"{run.spec.label}: {error or 'done'}")

    def lack_of_workers(self, minutes: float) -> str:
        """Say when the last worker has gone, and return a cause once none has come for too long."""
        if self.client.nthreads():
            self.deserted = None
        elif self.deserted is None:
            self.deserted = time.monotonic()
            self.progress.message(f"The cluster has no worker. Waiting up to {minutes:g} minutes.")
        elif time.monotonic() - self.deserted > 60 * minutes:
            return f"the cluster had no worker for {minutes:g} minutes. {_GOES_ON}"
        return ""

    def close(self) -> None:
        """Dask can't interrupt a task, so those under way are told to stop."""
        for run in self.runs.values():
            if run.token:
                run.lock.release()
        if self.runs and self.client.status == "running":
            with suppress(OSError):
                Event(self.inbox.name, self.client).set()
                self.inbox.get(batch=True)
        self.inbox.close()
