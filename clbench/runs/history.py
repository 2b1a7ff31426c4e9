"""What a run has measured so far. It is checkpointed with the learner."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Scores = dict[str, float]


@dataclass
class History:
    rows: list[dict[str, list[float | None]]] = field(default_factory=list)
    """For each visit and each measure, a score per task."""
    untrained: dict[str, float] = field(default_factory=dict)
    curves: list[dict[str, Any]] = field(default_factory=list)
    distances: list[float] = field(default_factory=list)
    """How far each visit moved the parameters."""
    abandoned: list[dict[str, Any]] = field(default_factory=list)
    """The phases that diverged, and that a strategy recovered from."""
    engine: list[dict[str, Any]] = field(default_factory=list)
    executions: list[dict[str, Any]] = field(default_factory=list)
    timing: dict[str, float] = field(
        default_factory=lambda: {"train_seconds": 0.0, "eval_seconds": 0.0, "steps": 0}
    )
    _nested_seconds = 0.0

    def note(self, visit: int, task: int, scores: Scores) -> None:
        if visit == len(self.rows):
            self.rows.append({})
        for measure, score in scores.items():
            row = self.rows[visit].setdefault(measure, [])
            row += [None] * (task + 1 - len(row))
            row[task] = float(score)

    def keep_only(self, visit: int, task: int) -> None:
        for row in self.rows[visit].values():
            row[:] = [score if index == task else None for index, score in enumerate(row)]

    def matrices(self, order: Sequence[int]) -> dict[str, NDArray[np.float64]]:
        """Return a (visits, tasks) matrix per measure, with NaN where nothing was measured."""
        shape = len(order), max(order, default=-1) + 1
        found: dict[str, NDArray[np.float64]] = {}
        for visit, measures in enumerate(self.rows[: len(order)]):
            for measure, row in measures.items():
                cells = np.array(row[: shape[1]], float)
                found.setdefault(measure, np.full(shape, np.nan))[visit, : len(cells)] = cells
        return found

    @contextmanager
    def timed(self, kind: str) -> Iterator[None]:
        """Add the time spent to `timing[kind]`, less any that was timed within it."""
        start, outer = time.perf_counter(), self._nested_seconds
        self._nested_seconds = 0.0
        yield
        spent = time.perf_counter() - start
        self.timing[kind] += spent - self._nested_seconds
        self._nested_seconds = outer + spent
