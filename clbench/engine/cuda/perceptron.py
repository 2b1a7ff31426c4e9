"""`engine.plain.perceptron` in Triton: five launches for two hidden layers, where autograd has 21.

Every tensor is contiguous. A program's last index is its run in the stack.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from clbench.engine import plain
from clbench.engine.cuda.kernels import OPTIONS, survives

# A product's tile is (rows, columns, depth). Small ones spread a lone run over the whole GPU.
TILES = {"alone": ((32, 32, 128), (32, 64, 64)), "stacked": ((64, 64, 64), (64, 64, 64))}
_HEAD_ROWS, _HEAD_UNITS = 16, 128


def perceptron(
    x: Tensor,
    y: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    key: Tensor,
    first: int,
    units: Sequence[Tensor | None],
    p: float,
) -> list[Tensor]:
    runs, batch, inputs = key.numel(), y.shape[-1], [x]
    tile, gradient_tile = TILES["stacked" if runs > 1 else "alone"]
    precision = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
    shared: Any = {"SCALE": 1 / (1 - p), "PRECISION": precision, **OPTIONS}

    def grid(width: int) -> tuple[int, int, int]:
        return triton.cdiv(batch, tile[0]), triton.cdiv(width, tile[1]), runs

    for layer, own in enumerate(units):
        width, depth = weights[layer].shape[-2:]
        inputs.append(x.new_empty(*y.shape, width))
        forward_kernel[grid(width)](
            *inputs[-2:], weights[layer], biases[layer], key, own, batch, width, depth,
            plain.salt(first + layer), int(p * 2**32), *tile, **shared,
        )  # fmt: skip
    classes, width = weights[-1].shape[-2:]
    errors = [*map(torch.empty_like, inputs[1:]), x.new_empty(*y.shape, classes)]
    losses, loss = x.new_empty(y.shape), x.new_empty(key.shape)
    head_kernel[triton.cdiv(batch, _HEAD_ROWS), triton.cdiv(width, _HEAD_UNITS), runs](
        inputs[-1], weights[-1], biases[-1], y, losses, *errors[-2:], batch, classes, width,
        _HEAD_ROWS, max(16, triton.next_power_of_2(classes)), _HEAD_UNITS, **shared,
    )  # fmt: skip
    for layer in reversed(range(1, len(units))):
        depth, width = weights[layer].shape[-2:]
        backward_kernel[grid(width)](
            *errors[layer - 1 : layer + 1], weights[layer], inputs[layer], batch, width, depth,
            *tile, **shared,
        )  # fmt: skip
    found = [tuple(map(torch.empty_like, own)) for own in (weights, biases)]
    heights, widths = zip(*(weight.shape[-2:] for weight in weights), strict=True)
    rows, columns, _ = gradient_tile
    counts = (
        triton.cdiv(h, rows) * triton.cdiv(w, columns) for h, w in zip(heights, widths, strict=True)
    )
    starts = tuple(accumulate(counts, initial=0))
    gradient_kernel[starts[-1] + 1, runs](
        tuple(inputs), tuple(errors), *found, heights, widths, starts, losses, loss, batch,
        *gradient_tile, precision, **OPTIONS,
    )  # fmt: skip
    return [loss, *found[0], *found[1]]


@triton.jit
def product(  # type: ignore[no-untyped-def]
    a, a_step, a_inside, b, b_step, b_inside, depth, DEPTH: tl.constexpr, PRECISION: tl.constexpr
):
    """`a` points to the start of some rows, and `b` of some columns. Return their products."""
    total = tl.zeros((a.shape[0], b.shape[0]), tl.float32)
    for start in range(0, depth, DEPTH):
        k = start + tl.arange(0, DEPTH)
        left = tl.load(
            a[:, None] + k[None, :] * a_step, a_inside[:, None] & (k < depth)[None, :], 0.0
        )
        right = tl.load(
            b[None, :] + k[:, None] * b_step, b_inside[None, :] & (k < depth)[:, None], 0.0
        )
        total = tl.dot(left, right, total, input_precision=PRECISION)
    return total


@triton.jit(do_not_specialize=["salt"])  # type: ignore[untyped-decorator]
def forward_kernel(  # type: ignore[no-untyped-def]
    x, output, weight, bias, keys, units, batch, width, depth, salt, THRESHOLD: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SCALE: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    run = tl.program_id(2)
    m = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    n = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    row, column, unit = run * batch + m, run * width + n, n
    if units is not None:
        unit = tl.load(units + column, n < width)
    kept = survives(tl.load(keys + run), salt, m[:, None], unit[None, :], THRESHOLD)
    shift = tl.load(bias + column, n < width)
    a, b = x + row * depth, weight + column * depth
    z = product(a, 1, m < batch, b, 1, n < width, depth, DEPTH, PRECISION) + shift[None, :]
    inside = (m < batch)[:, None] & (n < width)[None, :]
    tl.store(
        output + row[:, None] * width + n[None, :], z * tl.where(kept & (z > 0), SCALE, 0.0), inside
    )


@triton.jit  # type: ignore[untyped-decorator]
def head_kernel(  # type: ignore[no-untyped-def]
    h, weight, bias, y, losses, below, error, batch, classes, width, ROWS: tl.constexpr,
    CLASSES: tl.constexpr, UNITS: tl.constexpr, SCALE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """The losses, their gradient at the logits, and a slice of it at the last hidden layer."""
    run = tl.program_id(2)
    m, n = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, CLASSES)
    row, column = run * batch + m, run * classes + n
    right = tl.load(y + row, m < batch)[:, None] == n[None, :]
    a, b = h + row * width, weight + column * width
    k = (tl.program_id(1) * UNITS + tl.arange(0, UNITS))[None, :]
    inside = (m < batch)[:, None] & (k < width)
    alive = tl.load(a[:, None] + k, inside, 0.0) > 0
    outgoing = tl.load(b[:, None] + k, (n < classes)[:, None] & (k < width), 0.0)
    shift = tl.load(bias + column, n < classes, -float("inf"))
    z = product(a, 1, m < batch, b, 1, n < classes, width, UNITS, PRECISION) + shift[None, :]
    z -= tl.max(z, 1)[:, None]
    z -= tl.log(tl.sum(tl.exp(z), 1))[:, None]
    delta = (tl.exp(z) - right.to(tl.float32)) / batch
    if tl.program_id(1) == 0:
        tl.store(losses + row, -tl.sum(tl.where(right, z, 0.0), 1), m < batch)
        tl.store(
            error + row[:, None] * classes + n[None, :],
            delta,
            (m < batch)[:, None] & (n < classes)[None, :],
        )
    back = tl.dot(delta, outgoing, input_precision=PRECISION)
    tl.store(below + row[:, None] * width + k, tl.where(alive, back * SCALE, 0.0), inside)


@triton.jit  # type: ignore[untyped-decorator]
def backward_kernel(  # type: ignore[no-untyped-def]
    below, error, weight, h, batch, width, depth, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr, SCALE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    run = tl.program_id(2)
    m = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    n = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    row = run * batch + m
    at, inside = row[:, None] * width + n[None, :], (m < batch)[:, None] & (n < width)[None, :]
    alive = tl.load(h + at, inside, 0.0) > 0
    a, b = error + row * depth, weight + run * depth * width + n
    back = product(a, 1, m < batch, b, width, n < width, depth, DEPTH, PRECISION)
    tl.store(below + at, tl.where(alive, back * SCALE, 0.0), inside)


@triton.jit  # type: ignore[untyped-decorator]
def gradient_kernel(  # type: ignore[no-untyped-def]
    inputs, errors, for_weights, for_biases, heights, widths, starts, losses, loss, batch,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """A program takes a tile of some layer's weights, and the last one the mean loss."""
    tile, run = tl.program_id(0), tl.program_id(1)
    for i in tl.static_range(len(inputs)):
        if (tile >= starts[i]) & (tile < starts[i + 1]):
            across = tl.cdiv(widths[i], COLUMNS)
            n = (tile - starts[i]) // across * ROWS + tl.arange(0, ROWS)
            k = (tile - starts[i]) % across * COLUMNS + tl.arange(0, COLUMNS)
            a, b = errors[i] + run * batch * heights[i] + n, inputs[i] + run * batch * widths[i] + k
            found = product(
                a, heights[i], n < heights[i], b, widths[i], k < widths[i], batch, DEPTH, PRECISION
            )
            row, inside = run * heights[i] + n, (n < heights[i])[:, None] & (k < widths[i])[None, :]
            tl.store(for_weights[i] + row[:, None] * widths[i] + k[None, :], found, inside)
            if (tile - starts[i]) % across == across - 1:
                tl.store(
                    for_biases[i] + row,
                    column_sums(a, heights[i], n < heights[i], batch),
                    n < heights[i],
                )
    if tile == starts[len(inputs)]:
        one = tl.arange(0, 1)
        tl.store(
            loss + run + one, column_sums(losses + run * batch + one, 1, one < 1, batch) / batch
        )


@triton.jit
def column_sums(top, step, inside, height):  # type: ignore[no-untyped-def]
    total = tl.zeros((128, top.shape[0]), tl.float32)
    for start in range(0, height, 128):
        m = (start + tl.arange(0, 128))[:, None]
        total += tl.load(top[None, :] + m * step, inside[None, :] & (m < height), 0.0)
    return tl.sum(total, 0)
