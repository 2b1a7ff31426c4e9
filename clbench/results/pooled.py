"""The metrics of class-incremental papers, in which each test example counts alike."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def pooled_metrics(
    matrix: NDArray[np.float64], order: Sequence[int], sizes: Sequence[int]
) -> dict[str, float | None]:
    """`sizes` has each task's number of scored examples. Unmeasured rows give None."""
    weights, rows = np.zeros(matrix.shape[1]), []
    for scores, task in zip(matrix, order, strict=False):
        weights[task] = sizes[task]
        seen = weights > 0
        rows.append(scores[seen] @ weights[seen] / weights.sum())
    found = {"pooled_accuracy": rows[-1], "average_incremental_accuracy": np.mean(rows)}
    return {name: None if np.isnan(value) else float(value) for name, value in found.items()}
