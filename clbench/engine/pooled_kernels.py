"""The loops behind `pooled`. Arrays are (examples, height, width, channels).

A pooled output's winner is the position that it came from, 2 x row + column in its window, or
`_STOPPED` if ReLU made it zero. Vectors run along an axis of channels, whose size must be a
multiple of LANES.
"""

import numpy as np

from clbench.engine.jit import Array, kernel
from clbench.engine.vector import LANES, add_scaled, load, scratch, store

_STOPPED = 4
_ROW = 3 * LANES


@kernel
def _pool_rows(upper: Array, lower: Array, output: Array, winners: Array) -> None:
    for j in range(len(output)):
        a, b, c, d = upper[2 * j], upper[2 * j + 1], lower[2 * j], lower[2 * j + 1]
        best, winner = output[j], winners[j]
        for o in range(len(best)):
            # As in PyTorch, the first of equals wins.
            top, bottom = max(a[o], b[o]), max(c[o], d[o])
            position = 2 + (d[o] > c[o]) if bottom > top else 0 + (b[o] > a[o])
            value = max(top, bottom)
            best[o] = 0 if value <= 0 else value
            winner[o] = _STOPPED if value <= 0 else position


@kernel
def pool(summed: Array) -> tuple[Array, Array]:
    examples, height, width, channels = summed.shape
    shape = examples, height // 2, width // 2, channels
    output, winners = np.empty(shape, summed.dtype), np.empty(shape, np.int32)
    for n in range(examples):
        for i in range(height // 2):
            _pool_rows(summed[n, 2 * i], summed[n, 2 * i + 1], output[n, i], winners[n, i])
    return output, winners


@kernel
def unpool(delta: Array, winners: Array, height: int, width: int) -> Array:
    spread = np.zeros((len(delta), height, width, delta.shape[3]), delta.dtype)
    for n, i, j, position in np.ndindex((*delta.shape[:3], 4)):
        source, winner = delta[n, i, j], winners[n, i, j]
        target = spread[n, 2 * i + position // 2, 2 * j + position % 2]
        for o in range(len(target)):
            target[o] = source[o] * (winner[o] == position)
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
    for i, j in np.ndindex(delta.shape[:2]):
        for o in range(len(counts)):
            winner, count = winners[i, j, o], counts[o]
            corners[o, count] = (2 * i + (winner >> 1)) * line + (2 * j + (winner & 1)) * LANES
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
            for o in range(outputs):
                top = (group * outputs + o) * 3 * _ROW
                mid, low = top + _ROW, top + 2 * _ROW
                w0, d0 = load(filters, top, _ROW), load(for_filters, top, _ROW)
                w1, d1 = load(filters, mid, _ROW), load(for_filters, mid, _ROW)
                w2, d2 = load(filters, low, _ROW), load(for_filters, low, _ROW)
                for entry in range(counts[o]):
                    a, value = corners[o, entry], values[o, entry]
                    b, c = a + line, a + 2 * line
                    d0 = add_scaled(d0, value, load(image, a, _ROW))
                    d1 = add_scaled(d1, value, load(image, b, _ROW))
                    d2 = add_scaled(d2, value, load(image, c, _ROW))
                    store(for_image, a, add_scaled(load(for_image, a, _ROW), value, w0))
                    store(for_image, b, add_scaled(load(for_image, b, _ROW), value, w1))
                    store(for_image, c, add_scaled(load(for_image, c, _ROW), value, w2))
                store(for_filters, top, d0)
                store(for_filters, mid, d1)
                store(for_filters, low, d2)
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
    summed = np.empty((2, 2 * columns, outputs), padded.dtype)
    for n, i in np.ndindex((len(padded), rows)):
        for o in range(0, outputs, LANES):
            for half in range(2):
                for j in range(2 * columns):
                    total = load(bias, o, LANES)
                    for tap in range(9):
                        pixel = padded[
                            n, np.uint64(2 * i + half + tap // 3), np.uint64(j + tap % 3)
                        ]
                        total = add_scaled(total, pixel, load(taps, tap * outputs + o, LANES))
                    store(summed, (half * 2 * columns + j) * outputs + o, total)
        _pool_rows(summed[0], summed[1], output[n, i], winners[n, i])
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
