"""The loops behind `sparse`. No sum is split among threads, so their number changes no bit."""

import numpy as np

from clbench.engine.cpu.jit import Array, inlined, kernel
from clbench.engine.cpu.shuffles import append_nonzeros, copy_transposed
from clbench.engine.cpu.team import on_threads, share
from clbench.engine.cpu.vector import LANES, add_scaled, aligned, load, store, zeros

Rows = tuple[Array, Array, Array]
"""A sparse matrix: each row's start and stop, then each entry's column and value."""

# A row of sums takes 14 of AVX2's 16 registers, a block of the dense matrix fills the first cache,
# and all the rows of sums fit in the second.
WIDTH = 7 * LANES
_DEPTH = 96
_HEIGHT = 512

index = np.uint64  # Unsigned, which spares the check for a negative index.


@kernel
def compress(threads: int, x: Array, transposed: bool) -> tuple[Rows, int]:
    """Return the non-zeros of `x` or of x.T, in arrays that have room for all, and their number."""
    height, width = x.shape[::-1] if transposed else x.shape
    spans = np.empty((height, 2), index)
    rows = spans, np.empty(x.size, np.uint32), np.empty(x.size, x.dtype)
    strips = aligned(threads * LANES * width * transposed, x).reshape(threads, LANES, -1)
    on_threads(_compress_part, threads, (x, transposed, rows, strips))
    return rows, int((spans[:, 1] - spans[:, 0]).sum())


@kernel
def _compress_part(
    thread: int, threads: int, x: Array, transposed: bool, rows: Rows, strips: Array
) -> None:
    spans, columns, values = rows
    first, last = _signed(share(thread, threads, len(spans)))
    source = strips[thread] if transposed else x
    width = source.shape[1]
    whole, stop = width - width % LANES, first * width
    for row in range(first, last):
        i = (row - first) % LANES if transposed else row
        if transposed and i == 0:
            copy_transposed(x[:, row : min(row + LANES, last)], source)
        spans[row, 0] = stop
        for j in range(0, whole, LANES):
            stop = append_nonzeros(source, i, j, columns, values, stop)
        for j in range(whole, width):
            columns[stop], values[stop] = j, source[i, j]
            stop += source[i, j] != 0
        spans[row, 1] = stop


@kernel
def multiply(
    threads: int, rows: Rows, dense: Array, transposed: bool, product: Array, by_columns: bool
) -> None:
    """Fill `product` with rows @ dense. A flag says that a matrix is given as its transpose."""
    room = aligned(threads * (_DEPTH + _HEIGHT) * WIDTH, dense).reshape(threads, -1, WIDTH)
    cursors = np.empty((threads, _HEIGHT), index)
    arguments = rows, dense, transposed, product, by_columns, room, cursors
    on_threads(_multiply_part, threads, arguments)


@kernel
def _multiply_part(
    thread: int,
    threads: int,
    rows: Rows,
    dense: Array,
    transposed: bool,
    product: Array,
    by_columns: bool,
    room: Array,
    cursors: Array,
) -> None:
    """The product is cut into strips of columns, and a thread takes a run of the strips' rows."""
    spans, columns, values = rows
    block, sums, cursor = room[thread, :_DEPTH], room[thread, _DEPTH:], cursors[thread]
    depth, width = dense.shape[::-1] if transposed else dense.shape
    height = len(spans)
    block[:] = 0  # Lanes beyond the product's edge are computed too, and must not be denormal.
    done, last = _signed(share(thread, threads, -(-width // WIDTH) * height))
    while done < last:
        top, left = done % height, done // height * WIDTH
        tall, wide = min(_HEIGHT, height - top, last - done), min(WIDTH, width - left)
        for i in range(tall):
            cursor[i] = spans[top + i, 0]
        for near in range(0, depth, _DEPTH):
            far = min(near + _DEPTH, depth)
            if transposed:
                copy_transposed(dense[left : left + wide, near:far], block)
            else:
                _copy(dense, near * width + left, block, 0, far - near, wide)
            for i in range(index(tall)):
                total = load(sums, i * index(WIDTH), WIDTH) if near else zeros(sums, WIDTH)
                entry, stop = cursor[i], spans[index(top) + i, 1]
                while entry < stop and columns[entry] < index(far):
                    part = load(block, (columns[entry] - index(near)) * index(WIDTH), WIDTH)
                    total = add_scaled(total, values[entry], part)
                    entry += index(1)
                store(sums, i * index(WIDTH), total)
                cursor[i] = entry
        if by_columns:
            copy_transposed(sums[:tall, :wide], product[left:, top:])
        else:
            _copy(sums, 0, product, top * width + left, tall, wide)
        done += tall


@inlined
def _signed(bounds: tuple[index, index]) -> tuple[int, int]:
    return np.int64(bounds[0]).item(), np.int64(bounds[1]).item()


@inlined
def _copy(source: Array, at: int, target: Array, to: int, tall: int, wide: int) -> None:
    """Copy `tall` rows of `wide` elements, whose first ones lie at these flat positions."""
    for _ in range(tall):
        if wide < LANES:
            for j in range(wide):
                target.flat[to + j] = source.flat[at + j]
        else:
            for start in range(0, wide, LANES):
                j = min(start, wide - LANES)  # The last vector overlaps its neighbour.
                store(target, to + j, load(source, at + j, LANES))
        at, to = at + source.shape[1], to + target.shape[1]
