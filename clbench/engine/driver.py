"""Carry courses to their ends, training the phases that they yield."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

from clbench.core.phase import Trace
from clbench.engine.loop import train
from clbench.engine.stack import shape_of, train_stacked
from clbench.engine.work import Course, Work

T = TypeVar("T")


def alone(course: Course[T]) -> T:
    (ended,) = together([course])
    if isinstance(ended, Exception):
        raise ended
    return ended


def together(courses: Sequence[Course[T]]) -> list[T | Exception]:
    """Return each course's value, or the error that ended it and it alone."""
    ended: dict[int, T | Exception] = {}
    waiting: dict[int, Work] = {}
    since: dict[int, float] = {}

    def advance(number: int, result: Callable[[], Any]) -> None:
        course = courses[number]
        try:
            try:
                resume = partial(course.send, result())
            except Exception as error:
                resume = partial(course.throw, error)
            waiting[number] = resume()
            since[number] = time.perf_counter()
        except StopIteration as stop:
            ended[number] = stop.value
        except Exception as error:
            ended[number] = error

    with ExitStack() as closing:
        for number, course in enumerate(courses):
            closing.callback(course.close)
            advance(number, lambda: None)
        while waiting:
            numbers = _next_group(waiting)
            works, start = [waiting.pop(number) for number in numbers], time.perf_counter()
            results = _trained(works)
            for work in works:
                work.waited -= time.perf_counter() - start  # A stack's training is each run's own.
            for number in numbers:
                works[0].waited += time.perf_counter() - since[number]
                del works[0]  # So that a phase's tensors are freed before the next is prepared.
                advance(number, results.pop(0))
    return [ended[number] for number in range(len(courses))]


def _next_group(waiting: dict[int, Work]) -> list[int]:
    """Those furthest behind go first, so that resumed runs fall into step."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    earliest = min(work.purpose[1] for work in waiting.values())
    for number, work in waiting.items():
        if work.purpose[1] == earliest:
            groups[shape_of(work) if work.plan.stacking else number].append(number)
    return next(iter(groups.values()))


def _trained(works: list[Work]) -> list[Callable[[], Trace]]:
    if not works[0].plan.stacking:
        return [partial(train, work) for work in works]
    try:
        return train_stacked(works)
    except Exception as error:
        return [partial(_raise, error)] * len(works)


def _raise(error: Exception) -> Trace:
    raise error
