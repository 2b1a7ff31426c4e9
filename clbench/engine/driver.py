"""Carry runs to their ends, training the phases that they yield."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from clbench.engine.loop import train
from clbench.engine.work import Coroutine, Work


def alone[T](run: Coroutine[T]) -> T:
    (ended,) = together([run])
    if isinstance(ended, Exception):
        raise ended
    return ended


def together[T](runs: Sequence[Coroutine[T]]) -> list[T | Exception]:
    """Return each run's value, or the error that ended it and it alone."""
    ended: dict[int, T | Exception] = {}
    waiting: dict[int, Work] = {}
    since: dict[int, float] = {}

    def advance(number: int, result: Any) -> None:
        run = runs[number]
        try:
            waiting[number] = (
                run.throw(result) if isinstance(result, Exception) else run.send(result)
            )
            since[number] = time.perf_counter()
        except StopIteration as stop:
            ended[number] = stop.value
        except Exception as error:
            ended[number] = error

    with ExitStack() as closing:
        for number, run in enumerate(runs):
            closing.callback(run.close)
            advance(number, None)
        while waiting:
            numbers = _next_group(waiting)
            works, start = [waiting.pop(number) for number in numbers], time.perf_counter()
            results = train(works)
            spent = time.perf_counter() - start  # A stack's training is each run's own.
            for number in numbers:
                works[0].waited = time.perf_counter() - since[number] - spent
                del works[0]  # So that a phase's tensors are freed before the next is prepared.
                advance(number, results.pop(0))
    return [ended[number] for number in range(len(runs))]


def _next_group(waiting: dict[int, Work]) -> list[int]:
    """Those furthest behind go first, so that resumed runs fall into step."""
    earliest = min((work.visit, work.number) for work in waiting.values())
    due = [n for n, work in waiting.items() if (work.visit, work.number) == earliest]
    return [n for n in due if not waiting[n].plan.stacking][:1] or due
