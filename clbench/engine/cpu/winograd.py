"""A 3 x 3 convolution with pooling, by Winograd's F(2 x 2, 3 x 3) (Lavin and Gray 2016).

A pooling window's four outputs take 16 products instead of 36: A'[(G g G') * (B' d B)]A, for a
filter g and the 4 x 4 tile d around the window. Arrays are laid out as in `pooled_kernels`.
"""

from typing import Any

import numpy as np

from clbench.engine.cpu.jit import Array, inlined, kernel
from clbench.engine.cpu.pooled_kernels import pool_window
from clbench.engine.cpu.team import on_threads, share
from clbench.engine.cpu.vector import LANES, add_scaled, load, scratch, store, zeros

# Six rows of sums fill AVX2's registers, and 18 tiles fit the second cache beside the filters.
_ROWS = 6
_TILES = 3 * _ROWS


@inlined
def _by_g(a: Any, b: Any, c: Any, half: Any, zero: Any) -> Any:
    return a, add_scaled(zero, half, a + c + b), add_scaled(zero, half, a + c - b), c


@inlined
def _by_b(a: Any, b: Any, c: Any, d: Any) -> Any:
    return a - c, b + c, c - b, b - d


@inlined
def _by_a(a: Any, b: Any, c: Any, d: Any) -> Any:
    return a + b + c, b - c - d


@kernel
def _transform_filters(filters: Array) -> Array:
    """Turn (3, 3, channels, outputs) into G g G', as (16, outputs / LANES, channels, LANES)."""
    channels, outputs = filters.shape[2:]
    size, half, zero = channels * outputs, filters.dtype.type(0.5), zeros(filters, LANES)
    result = scratch(16 * size, filters)
    for group, c in np.ndindex((outputs // LANES, channels)):
        at, to = c * outputs + group * LANES, (group * channels + c) * LANES
        for j in range(3):
            top, middle = (
                load(filters, at + j * size, LANES),
                load(filters, at + (3 + j) * size, LANES),
            )
            column = _by_g(top, middle, load(filters, at + (6 + j) * size, LANES), half, zero)
            for i in range(4):
                store(result, to + (4 * i + j) * size, column[i])
        for row in range(to, to + 16 * size, 4 * size):
            left, middle = load(result, row, LANES), load(result, row + size, LANES)
            done = _by_g(left, middle, load(result, row + 2 * size, LANES), half, zero)
            for j in range(4):
                store(result, row + j * size, done[j])
    return result


@inlined
def _pixel(x: Array, n: int, i: int, j: int, c: int) -> Any:
    _, height, width, channels = x.shape
    if 0 <= i < height and 0 <= j < width:
        return load(x, ((n * height + i) * width + j) * channels + c, LANES)
    return zeros(x, LANES)


@inlined
def _tile_row(x: Array, n: int, i: int, j: int, c: int) -> Any:
    left, right = _pixel(x, n, i, j - 1, c), _pixel(x, n, i, j + 2, c)
    return _by_b(left, _pixel(x, n, i, j, c), _pixel(x, n, i, j + 1, c), right)


@inlined
def _transform_tile(x: Array, n: int, i: int, j: int, tiles: Array, at: int) -> None:
    """Write B' d B for the window at (i, j) into `tiles`, which is (16, _TILES, channels)."""
    plane = _TILES * x.shape[3]
    for c in range(0, x.shape[3], LANES):
        r0, r1 = _tile_row(x, n, i - 1, j, c), _tile_row(x, n, i, j, c)
        r2, r3 = _tile_row(x, n, i + 1, j, c), _tile_row(x, n, i + 2, j, c)
        for k in range(4):
            column = _by_b(r0[k], r1[k], r2[k], r3[k])
            for row in range(4):
                store(tiles, at + (4 * row + k) * plane + c, column[row])


@kernel
def _multiply(tiles: Array, filters: Array, products: Array, count: int) -> None:
    """For each of the 16 positions, multiply `count` tiles by the filters."""
    channels, outputs = len(tiles) // (16 * _TILES), len(products) // (16 * _TILES)
    stride = np.uint64(channels)
    for position in range(16):
        for o in range(0, outputs, LANES):
            panel = (position * outputs + o) * channels
            for first in range(position * _TILES, position * _TILES + count, _ROWS):
                s0 = s1 = s2 = s3 = s4 = s5 = zeros(tiles, LANES)
                for c in range(channels):
                    w, at = load(filters, panel + c * LANES, LANES), np.uint64(first * channels + c)
                    s0 = add_scaled(s0, tiles[at], w)
                    s1 = add_scaled(s1, tiles[at + stride], w)
                    s2 = add_scaled(s2, tiles[at + np.uint64(2) * stride], w)
                    s3 = add_scaled(s3, tiles[at + np.uint64(3) * stride], w)
                    s4 = add_scaled(s4, tiles[at + np.uint64(4) * stride], w)
                    s5 = add_scaled(s5, tiles[at + np.uint64(5) * stride], w)
                sums = s0, s1, s2, s3, s4, s5
                for row in range(_ROWS):
                    store(products, (first + row) * outputs + o, sums[row])


@inlined
def _product_row(products: Array, at: int, plane: int) -> Any:
    a, b = load(products, at, LANES), load(products, at + plane, LANES)
    return _by_a(a, b, load(products, at + 2 * plane, LANES), load(products, at + 3 * plane, LANES))


@kernel
def _convolve_share(
    thread: int,
    threads: int,
    x: Array,
    filters: Array,
    bias: Array,
    drive: Array,
    room: Array,
    output: Array,
    winners: Array,
) -> None:
    examples, rows, columns, outputs = output.shape
    height, width, channels = x.shape[1:]
    split, plane = 16 * _TILES * channels, _TILES * outputs
    tiles, products = room[thread, :split], room[thread, split:]
    start, stop = share(thread, threads, examples * rows * columns)
    for first in range(np.int64(start), np.int64(stop), _TILES):
        count = min(_TILES, int(np.int64(stop)) - first)
        for tile in range(count):
            line, j = divmod(first + tile, columns)
            _transform_tile(x, line // rows, 2 * (line % rows), 2 * j, tiles, tile * channels)
        _multiply(tiles, filters, products, count)
        for tile in range(count):
            line, j = divmod(first + tile, columns)
            corner = ((line // rows * height + 2 * (line % rows)) * width + 2 * j) * outputs
            for o in range(0, outputs, LANES):
                at, offset = tile * outputs + o, load(bias, o, LANES)
                r0, r1 = (
                    _product_row(products, at, plane),
                    _product_row(products, at + 4 * plane, plane),
                )
                r2 = _product_row(products, at + 8 * plane, plane)
                r3 = _product_row(products, at + 12 * plane, plane)
                a, c = _by_a(r0[0], r1[0], r2[0], r3[0])
                b, d = _by_a(r0[1], r1[1], r2[1], r3[1])
                a, b, c, d = a + offset, b + offset, c + offset, d + offset
                if drive.size:
                    upper, lower = corner + o, corner + width * outputs + o
                    a, b = a + load(drive, upper, LANES), b + load(drive, upper + outputs, LANES)
                    c, d = c + load(drive, lower, LANES), d + load(drive, lower + outputs, LANES)
                pool_window(a, b, c, d, output, winners, (first + tile) * outputs + o)


@kernel
def convolve_and_pool(
    threads: int, x: Array, filters: Array, bias: Array, drive: Array
) -> tuple[Array, Array]:
    """Return the outputs and the winners. `drive` is added before pooling, unless it is empty."""
    examples, height, width, channels = x.shape
    shape = examples, height // 2, width // 2, len(bias)
    output, winners = np.empty(shape, x.dtype), np.empty(shape, np.int32)
    room = scratch(threads * 16 * _TILES * (channels + len(bias)), x).reshape(threads, -1)
    arguments = x, _transform_filters(filters), bias, drive, room, output, winners
    on_threads(_convolve_share, threads, arguments)
    return output, winners
