"""The standard metrics of an accuracy matrix. One that can't be computed is None."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

NAMES = (
    "average_accuracy",
    "forgetting",
    "backward_transfer",
    "forward_transfer",
    "learning_accuracy",
)


def metrics(
    matrix: NDArray[np.float64], order: Sequence[int], untrained: Sequence[float | None]
) -> dict[str, float | None]:
    """Summarise `matrix[visit, task]`, in which NaN marks an unmeasured cell.

    `order` is the task of each visit, and `untrained` each task's score before any training.
    """
    order = order[: len(matrix)]
    last = {task: visit for visit, task in enumerate(order)}
    first = {task: visit for visit, task in reversed(list(enumerate(order)))}
    final = {task: matrix[-1, task] for task in last}
    earlier = [task for task in last if task != order[-1]]
    baseline = np.array(untrained, float)
    parts = {
        "average_accuracy": list(final.values()),
        "forgetting": [np.fmax.reduce(matrix[first[t] : -1, t]) - final[t] for t in earlier],
        "backward_transfer": [final[t] - matrix[last[t], t] for t in earlier],
        "forward_transfer": [matrix[v - 1, t] - baseline[t] for t, v in first.items() if v],
        "learning_accuracy": [matrix[visit, task] for task, visit in last.items()],
    }
    return {name: _mean(values) for name, values in parts.items()}


def curve_area(steps: Sequence[int], scores: Sequence[float]) -> float:
    """Return the area under a learning curve, per step: its mean height."""
    return float(np.trapezoid(scores, steps) / (steps[-1] - steps[0]))


def _mean(values: Sequence[float]) -> float | None:
    return float(np.mean(values)) if len(values) and not np.isnan(values).any() else None
