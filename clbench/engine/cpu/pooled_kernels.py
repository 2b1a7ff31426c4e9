"""The loops behind `pooled`. Arrays are (examples, height, width, channels).

A pooled output's winner is the position that it came from, 1 + 2 x row + column in its window,
or `_STOPPED` if ReLU made it zero. Vectors run along an axis of channels, whose size must be a
multiple of LANES.
"""

from typing import Any

import numpy as np

from clbench.engine.cpu.jit import Array, inlined, kernel
from clbench.engine.cpu.vector import LANES, add_scaled, load, scratch, store, store_maximum, zeros

_STOPPED = 0
_ROW = 3 * LANES


@inlined
def pool_window(a: Any, b: Any, c: Any, d: Any, output: Array, winners: Array, at: int) -> None:
    store_maximum(output, winners, at, (zeros(output, LANES), a, b, c, d))


@kernel
def unpool(delta: Array, winners: Array, height: int, width: int) -> Array:
    spread = np.zeros((len(delta), height, width, delta.shape[3]), delta.dtype)
    for n, i, j, position in np.ndindex((*delta.shape[:3], 4)):
        source, winner = delta[n, i, j], winners[n, i, j]
        target = spread[n, 2 * i + position // 2, 2 * j + position % 2]
        for o in range(len(target)):
            target[o] = source[o] * (winner[o] == 1 + position)
    return spread


@kernel
def bias_gradient(delta: Array, winners: Array) -> Array:
    total = np.zeros(delta.shape[3], delta.dtype)
    for n, i, j in np.ndindex(delta.shape[:3]):
        source, winner = delta[n, i, j], winners[n, i, j]
        for o in range(len(total)):
            total[o] += source[o] * (winner[o] != _STOPPED)
    return total


@kernel
def _list_winners(delta: Array, winners: Array, line: int, corners: Array, values: Array) -> Array:
    """For each filter, list one example's gradients with the corner of each one's patch."""
    counts = np.zeros(delta.shape[2], np.uint64)
    # Column by column, so that one entry's store never holds up the next one's load.
    for j, i in np.ndindex((delta.shape[1], delta.shape[0])):
        for o in range(len(counts)):
            winner, count = winners[i, j, o], counts[o]
            down, right = (winner - 1) >> 1, (winner - 1) & 1
            corners[o, count] = (2 * i + down) * line + (2 * j + right) * LANES
            values[o, count] = delta[i, j, o]
            counts[o] = count + np.uint64(winner != _STOPPED)
    return counts


@kernel
def sparse_backward(x: Array, filters: Array, delta: Array, winners: Array) -> tuple[Array, Array]:
    """Return the gradients of x and of the (channels / LANES, outputs, 3, 3, LANES) filters.

    It takes LANES channels of one image at a time, which fit the processor's fastest cache.
    """
    examples, height, width, channels = x.shape
    outputs, line = delta.shape[3], (width + 2) * LANES
    for_x, for_filters = np.empty_like(x), np.zeros_like(filters)
    image, for_image = scratch((height + 2) * line, x), scratch((height + 2) * line, x)
    most = outputs, delta.shape[1] * delta.shape[2] + 1
    corners, values = np.empty(most, np.int64), np.empty(most, x.dtype)
    for n in range(examples):
        counts = _list_winners(delta[n], winners[n], line, corners, values)
        for group in range(channels // LANES):
            first = n * height * width * channels + group * LANES
            for i, j in np.ndindex((height, width)):
                pixel = load(x, first + (i * width + j) * channels, LANES)
                store(image, (i + 1) * line + (j + 1) * LANES, pixel)
            for_image[:] = 0
            for o in range(np.uint64(outputs)):
                # One row of a filter, with its gradient, fills AVX2's registers.
                for row in range(3):
                    taps = ((group * outputs + np.int64(o)) * 3 + row) * _ROW
                    weights, total = load(filters, taps, _ROW), load(for_filters, taps, _ROW)
                    for entry in range(counts[o]):
                        at, value = corners[o, entry] + row * line, values[o, entry]
                        total = add_scaled(total, value, load(image, at, _ROW))
                        store(for_image, at, add_scaled(load(for_image, at, _ROW), value, weights))
                    store(for_filters, taps, total)
            for i, j in np.ndindex((height, width)):
                pixel = load(for_image, (i + 1) * line + (j + 1) * LANES, LANES)
                store(for_x, first + (i * width + j) * channels, pixel)
    return for_x, for_filters


@kernel
def thin_forward(padded: Array, taps: Array, bias: Array) -> tuple[Array, Array]:
    """Convolve (examples, height + 2, width + 2) images with (3, 3, outputs) taps, and pool."""
    rows, columns, outputs = padded.shape[1] // 2 - 1, padded.shape[2] // 2 - 1, len(bias)
    shape = len(padded), rows, columns, outputs
    output, winners = np.empty(shape, padded.dtype), np.empty(shape, np.int32)
    pixels, line, one = padded.ravel(), np.uint64(padded.shape[2]), np.uint64(1)
    for n, i, j in np.ndindex(shape[:3]):
        upper = np.uint64((n * padded.shape[1] + 2 * i) * padded.shape[2] + 2 * j)
        for o in range(0, outputs, LANES):
            a = b = c = d = load(bias, o, LANES)
            for row in range(3):
                for column in range(3):
                    tap = load(taps, (3 * row + column) * outputs + o, LANES)
                    at = upper + np.uint64(row) * line + np.uint64(column)
                    a, b = add_scaled(a, pixels[at], tap), add_scaled(b, pixels[at + one], tap)
                    c = add_scaled(c, pixels[at + line], tap)
                    d = add_scaled(d, pixels[at + line + one], tap)
            pool_window(a, b, c, d, output, winners, ((n * rows + i) * columns + j) * outputs + o)
    return output, winners


@kernel
def thin_backward(padded: Array, delta: Array, winners: Array) -> Array:
    """Return the gradient of the taps."""
    examples, rows, columns, outputs = delta.shape
    for_taps = np.zeros((3, 3, outputs), delta.dtype)
    for n, i in np.ndindex((examples, rows)):
        spread = unpool(delta[n, i][None, None], winners[n, i][None, None], 2, 2 * columns)
        for o in range(0, outputs, LANES):
            for row in range(3):
                left = 3 * row * outputs + o
                middle, right = left + outputs, left + 2 * outputs
                a, b = load(for_taps, left, LANES), load(for_taps, middle, LANES)
                c = load(for_taps, right, LANES)
                for half in range(2):
                    pixels = padded[n, 2 * i + half + row]
                    for j in range(2 * columns):
                        part = load(spread, (half * 2 * columns + j) * outputs + o, LANES)
                        a = add_scaled(a, pixels[j], part)
                        b = add_scaled(b, pixels[j + 1], part)
                        c = add_scaled(c, pixels[j + 2], part)
                store(for_taps, left, a)
                store(for_taps, middle, b)
                store(for_taps, right, c)
    return for_taps
