"""Spread runs over local cores or GPUs. Each gets a process, so a crash ends only that run."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from clbench.config.spec import Spec
from clbench.runs.execution import Execution
from clbench.runs.launch.grid import Outcome, attempt
from clbench.ui.progress import ConsoleProgress


def run_in_processes(
    stacks: Sequence[list[Spec]], execution: Execution, jobs: int
) -> list[list[Outcome]]:
    method = "forkserver" if sys.platform == "linux" else "spawn"
    context: Any = multiprocessing.get_context(method)
    context.set_forkserver_preload([__name__])
    free = [_share(execution, slot, jobs) for slot in range(jobs)]
    waiting = list(enumerate(stacks))
    running: dict[Any, tuple[int, Any, Execution]] = {}
    outcomes = {}
    try:
        while waiting or running:
            while waiting and free:
                (number, specs), share = waiting.pop(0), free.pop(0)
                receiver, sender = context.Pipe(duplex=False)
                process = context.Process(target=_work, args=(specs, share, sender))
                process.start()
                sender.close()
                running[receiver] = number, process, share
            for receiver in wait(list(running)):
                number, process, share = running.pop(receiver)
                outcomes[number] = _collect(stacks[number], process, receiver)
                free.append(share)
    finally:
        for _, process, _ in running.values():
            process.terminate()
        for _, process, _ in running.values():
            process.join()
    return [outcomes[number] for number in range(len(stacks))]


def _share(execution: Execution, slot: int, jobs: int) -> Execution:
    threads = execution.threads or max(1, torch.get_num_threads() // jobs)
    device = execution.device
    if device.type == "cuda":
        device = torch.device("cuda", slot % torch.cuda.device_count())
    return replace(execution, threads=threads, device=device)


def _collect(specs: list[Spec], process: Any, receiver: Any) -> list[Outcome]:
    try:
        return [Outcome(spec, *own) for spec, own in zip(specs, receiver.recv(), strict=True)]
    except EOFError:
        process.join()
        error = f"its process ended with status {process.exitcode}"
        return [Outcome(spec, error=error) for spec in specs]
    finally:
        process.join()
        receiver.close()


def _work(specs: list[Spec], execution: Execution, sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears Ctrl-C, and sends SIGTERM.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    outcomes = attempt(specs, execution, lambda: ConsoleProgress(shared=True))
    sender.send([(outcome.result, outcome.error) for outcome in outcomes])


def _stop_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
