"""What a run has measured so far. It is checkpointed with the learner."""

import time
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Scores = dict[str, float]


@dataclass
class History:
    cells: dict[str, "array[float]"] = field(default_factory=dict)
    """For each measure, the visit, task and score of every scoring, flat and in order. A long
    stream's matrix is mostly empty, and so costs only what was measured."""
    untrained: dict[str, float] = field(default_factory=dict)
    curves: list[dict[str, Any]] = field(default_factory=list)
    class_accuracy: list[dict[str, float]] = field(default_factory=list)
    """For each task, by class. It is measured only where a run ends."""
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
        for measure, score in scores.items():
            self.cells.setdefault(measure, array("d")).extend((visit, task, score))

    def keep_only(self, visit: int, task: int) -> None:
        for measure in self.cells:
            table = self._table(measure)
            kept = table[(table[:, 0] != visit) | (table[:, 1] == task)]
            self.cells[measure] = array("d", kept.tobytes())

    def _table(self, measure: str) -> NDArray[np.float64]:
        return np.array(self.cells[measure]).reshape(-1, 3)

    def matrices(self, order: Sequence[int]) -> dict[str, NDArray[np.float64]]:
        """Return a (visits, tasks) matrix per measure, with NaN where nothing was measured."""
        shape, found = (len(order), max(order, default=-1) + 1), {}
        for measure in self.cells if order else ():
            table = self._table(measure)
            visits, tasks, scores = table[(table[:, :2] < shape).all(1)].T
            found[measure] = np.full(shape, np.nan)
            found[measure][visits.astype(int), tasks.astype(int)] = scores
        return found

    def packed(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return it as JSON, and each measure's cells."""
        plain = {own.name: getattr(self, own.name) for own in fields(self)}
        cells = {measure: torch.from_numpy(self._table(measure)) for measure in self.cells}
        return plain | {"cells": list(cells)}, cells

    @classmethod
    def unpacked(cls, plain: dict[str, Any], cells: dict[str, Tensor]) -> Self:
        history = cls(**{key: value for key, value in plain.items() if key != "rows"})
        history.cells = {m: array("d", cells[m].numpy().tobytes()) for m in plain.get("cells", ())}
        for visit, row in enumerate(plain.get("rows", ())):  # As format 1 held the scores.
            for measure, scores in row.items():
                for task, score in enumerate(scores):
                    if score is not None:
                        history.note(visit, task, {measure: score})
        return history

    @contextmanager
    def timed(self, kind: str) -> Iterator[None]:
        """Add the time spent to `timing[kind]`, less any that was timed within it."""
        start, outer = time.perf_counter(), self._nested_seconds
        self._nested_seconds = 0.0
        yield
        spent = time.perf_counter() - start
        self.timing[kind] += spent - self._nested_seconds
        self._nested_seconds = outer + spent
