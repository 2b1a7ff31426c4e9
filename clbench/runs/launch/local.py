"""Spread runs over local cores or GPUs. Workers last, and a crash ends only the run in hand."""

import gc
import math
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil
import torch

from clbench.config.spec import Spec
from clbench.core.threads import stop_idle_threads
from clbench.engine.cpu.process import can_fork
from clbench.runs.execution import Execution
from clbench.runs.launch.allocation import Allocation, Unit
from clbench.runs.launch.grid import Outcome, attempt
from clbench.ui.progress import ConsoleProgress, Progress

_STEPS_WORTH_A_START = 5000
_KILLED = -9


def can_spread(specs: Sequence[Spec], *, asked: bool) -> bool:
    """A forked worker starts at once, with all that the caller has defined.

    Where that is unsafe, a worker is a new Python. It takes seconds to start, runs the caller's
    script again unless that is guarded, and knows nothing of a notebook.
    """
    if multiprocessing.current_process().daemon:
        return False
    if can_fork():
        return True
    main = sys.modules["__main__"]
    if not asked:
        is_command = "clbench" in (main.__package__, Path(sys.argv[0]).name)
        steps = (spec.scenario.steps or _STEPS_WORTH_A_START for spec in specs)  # 0 means epochs.
        return is_command and sum(steps) >= _STEPS_WORTH_A_START
    try:
        return b"__main__" not in pickle.dumps(specs) or hasattr(main, "__file__")
    except (pickle.PicklingError, AttributeError, TypeError):
        return False


@dataclass(eq=False)
class _Worker:
    process: Any
    pipe: Connection
    device: torch.device
    unit: Unit | None = None


class Pool:
    def __init__(
        self, specs: Sequence[Spec], execution: Execution, plan: Allocation, progress: Progress
    ) -> None:
        self.specs, self.execution, self.plan, self.progress = specs, execution, plan, progress
        self.waiting, self.workers = deque(plan.units), list[_Worker]()
        self.outcomes: dict[int, Outcome] = {}
        self.devices, self.memory = [execution.device], plan.memory
        if execution.device.type == "cuda":
            torch.cuda.empty_cache()  # The rehearsals' memory.
            self.devices = [torch.device("cuda", n) for n in range(torch.cuda.device_count())]
        else:  # What others use decides only when a run starts, and so changes no result.
            self.memory = min(self.memory, psutil.virtual_memory().available)

    def run(self) -> dict[int, Outcome]:
        try:
            while self.waiting or self._busy():
                while self.waiting and (device := self._room_for(self.waiting[0])):
                    self._hand_out(self.waiting.popleft(), device)
                ready = wait([worker.pipe for worker in self.workers])
                for worker in [worker for worker in self.workers if worker.pipe in ready]:
                    self._hear(worker)
        finally:
            for worker in self.workers:
                worker.process.terminate()
            for worker in self.workers:
                worker.process.join()
                worker.pipe.close()
        return self.outcomes

    def _busy(self, device: torch.device | None = None) -> list[Unit]:
        return [w.unit for w in self.workers if w.unit and device in (None, w.device)]

    def _room_for(self, unit: Unit) -> torch.device | None:
        device = min(self.devices, key=lambda device: len(self._busy(device)))
        everywhere, there = [unit, *self._busy()], [unit, *self._busy(device)]
        fits = (
            len(everywhere) <= self.plan.jobs
            and sum(other.threads for other in everywhere) <= self.plan.cores
            and (len(there) == 1 or sum(other.memory for other in there) <= self.memory)
        )
        return device if fits or len(everywhere) == 1 else None

    def _hand_out(self, unit: Unit, device: torch.device) -> None:
        idle = (w for w in self.workers if not w.unit and w.device == device)
        worker = next(idle, None) or self._start(device)
        worker.unit = unit
        with suppress(BrokenPipeError):  # Its end will be heard.
            worker.pipe.send(unit)

    def _start(self, device: torch.device) -> _Worker:
        if forking := can_fork():
            stop_idle_threads()  # A copy of this process would wait for them in vain.
        context: Any = multiprocessing.get_context("fork" if forking else "spawn")
        ours, theirs = context.Pipe()
        execution = replace(self.execution, device=device)
        process = context.Process(target=_serve, args=(self.specs, execution, theirs))
        with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            process.start()  # Python warns of forking beside threads, which DataLoader does too.
        self.workers.append(_Worker(process, ours, device))
        return self.workers[-1]

    def _hear(self, worker: _Worker) -> None:
        try:
            said = worker.pipe.recv()
        except (EOFError, ConnectionError):
            return self._bury(worker)
        if isinstance(said, str):
            return self.progress.message(said)
        for number, result, error in said:
            self.outcomes[number] = Outcome(self.specs[number], result, error)
        worker.unit = None
        return None

    def _bury(self, worker: _Worker) -> None:
        self.workers.remove(worker)
        worker.process.join()
        worker.pipe.close()
        if not (unit := worker.unit):
            return
        status = worker.process.exitcode
        if status == _KILLED and unit.memory < math.inf:
            label = self.specs[unit.numbers[0]].label
            self.progress.message(f"{label}: killed, perhaps for memory. It will go on alone.")
            self.waiting.append(replace(unit, memory=math.inf))
            return
        for number in unit.numbers:
            error = f"its process ended with status {status}"
            self.outcomes[number] = Outcome(self.specs[number], error=error)


class _Relayed(ConsoleProgress):
    """The caller prints, since its output may be a notebook's, or turned off."""

    def __init__(self, pipe: Connection) -> None:
        super().__init__(shared=True)
        self.pipe = pipe

    def message(self, text: str) -> None:
        with suppress(BrokenPipeError):
            self.pipe.send(text)


def _serve(specs: Sequence[Spec], execution: Execution, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears Ctrl-C, and sends SIGTERM.
    signal.signal(signal.SIGTERM, _stop)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    gc.freeze()  # What a fork inherits, such as an open game, is the parent's to close.
    if can_fork():
        _reopen_inherited_files()
    with suppress(EOFError, ConnectionError):
        while unit := pipe.recv():
            own = [specs[number] for number in unit.numbers]
            ended = attempt(own, replace(execution, threads=unit.threads), lambda: _Relayed(pipe))
            gc.collect()
            pipe.send([(n, o.result, o.error) for n, o in zip(unit.numbers, ended, strict=True)])


def _reopen_inherited_files() -> None:
    """Forks share each open file's position, so two that read a user's archive would mix it up."""
    for file in psutil.Process().open_files():
        if file.mode in ("r", "r+") and file.fd > 2:
            with suppress(OSError):
                own = os.open(f"/proc/self/fd/{file.fd}", file.flags & os.O_ACCMODE)
                os.lseek(own, file.position, os.SEEK_SET)
                os.dup2(own, file.fd, inheritable=False)
                os.close(own)


def _stop(number: int, frame: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # Slurm signals the parent too, which passes it on.
    sys.exit(128 + number)


def _stop_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
