"""Linear layers that skip zeros. After ReLU and dropout, most of their input is zero.

A sparse matrix times a dense one is, for each row, a weighted sum of the dense one's rows, which
is what `embedding_bag` computes. Weights are stored input-major to make those rows contiguous.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from clbench.engine.jit import Array, kernel

# Above this share of non-zeros, the dense product is faster.
_MAX_DENSITY = 0.3
_MIN_UNITS = 64

Rows = tuple[Array, Array, Array]
"""Compressed sparse rows: where each row starts, then each entry's column and value."""


def worthwhile(layer: nn.Linear) -> bool:
    return min(layer.weight.shape) >= _MIN_UNITS


def sparse_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    if x.ndim != 2 or not len(x):
        return nn.Linear.forward(layer, x)
    product = _Product.apply(x, layer.weight.T)
    return product if layer.bias is None else product.add_(layer.bias)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        input_major = weight.is_contiguous()
        ctx.rows = rows = (
            _compress(x.detach().contiguous().numpy(), _MAX_DENSITY) if input_major else None
        )
        return _dense_product(x, weight) if rows is None else _sparse_product(rows, weight)

    @staticmethod
    def backward(ctx: Any, delta: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        if torch.is_grad_enabled():  # A higher derivative needs products that autograd knows.
            return delta @ weight.T, x.T @ delta
        for_x = _dense_product(delta, weight.T) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return for_x, None
        if not weight.is_contiguous():
            return for_x, _dense_product(delta.T, x).T
        if ctx.rows is None:
            return for_x, _dense_product(x.T, delta)
        starts, columns, values = ctx.rows
        return for_x, _sparse_product(_transpose(starts, columns, values, x.shape[1]), delta)


def _sparse_product(rows: Rows, dense: Tensor) -> Tensor:
    starts, columns, values = map(torch.from_numpy, rows)
    return functional.embedding_bag(
        columns,
        dense.detach().contiguous(),
        starts,
        mode="sum",
        per_sample_weights=values,
        include_last_offset=True,
    )


def _dense_product(a: Tensor, b: Tensor) -> Tensor:
    # `@` goes to MKL, which runs at half of oneDNN's speed on AMD processors.
    if a.dtype == torch.float32 and torch.backends.mkl.is_available():
        return torch.ops.mkldnn._linear_pointwise(a.detach(), b.detach().T, None, "none", [], "")
    return a @ b


@kernel
def _compress(x: Array, max_density: float) -> Rows | None:
    flat, count = x.ravel(), 0
    for i in range(len(flat)):
        count += flat[i] != 0
    if count > max_density * len(flat):
        return None
    starts = np.zeros(len(x) + 1, np.int32)
    columns, values = np.empty(count + 1, np.int32), np.empty(count + 1, x.dtype)
    end = np.uint64(0)  # Unsigned, which spares the check for a negative index.
    for i in range(len(x)):
        row = x[i]
        for j in range(len(row)):
            # Always write, and advance past non-zeros only: a branch here is unpredictable.
            columns[end], values[end] = j, row[j]
            end += np.uint64(row[j] != 0)
        starts[i + 1] = end
    return starts, columns[:count], values[:count]


@kernel
def _transpose(starts: Array, columns: Array, values: Array, width: int) -> Rows:
    """Sort the entries by column, with a counting sort."""
    new_starts = np.zeros(width + 1, np.int32)
    for column in columns:
        new_starts[np.uint64(column + 1)] += 1
    for column in range(width):
        new_starts[column + 1] += new_starts[column]
    free = new_starts.astype(np.uint64)
    new_columns, new_values = np.empty_like(columns), np.empty_like(values)
    for row in range(len(starts) - 1):
        for entry in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            column = np.uint64(columns[entry])
            place = free[column]
            free[column] = place + np.uint64(1)
            new_columns[place], new_values[place] = row, values[entry]
    return new_starts, new_columns, new_values
