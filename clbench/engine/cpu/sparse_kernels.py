"""The loops behind `sparse`. No sum is split among threads, so their number changes no bit."""

import numpy as np

from clbench.engine.cpu.jit import Array, kernel
from clbench.engine.cpu.team import on_threads, share
from clbench.engine.cpu.vector import LANES, add_scaled, load, scratch, store

Rows = tuple[Array, Array, Array]
"""A sparse matrix: each row's start and stop, then each entry's column and value."""

# A row of sums fills the registers, a block of the dense matrix the first cache, and all the
# rows of sums fit in the second.
_WIDTH = 5 * LANES
_DEPTH = 80
_HEIGHT = 256

index = np.uint64  # Unsigned, which spares the check for a negative index.


@kernel
def compress(threads: int, x: Array) -> Rows:
    """Return the non-zeros, in arrays that have room for all of `x`."""
    spans = np.empty((len(x), 2), index)
    rows = spans, np.empty(x.size, np.uint32), np.empty(x.size, x.dtype)
    on_threads(_compress_rows, threads, (x, *rows))
    return rows


@kernel
def count(spans: Array) -> int:
    return int((spans[:, 1] - spans[:, 0]).sum())


@kernel
def _compress_rows(
    thread: int, threads: int, x: Array, spans: Array, columns: Array, values: Array
) -> None:
    first, last = share(thread, threads, len(x))
    width = index(x.shape[1])
    stop = first * width
    for i in range(first, last):
        start = stop
        for j in range(width):
            # Always write, and advance past non-zeros only: a branch here is unpredictable.
            columns[stop] = j
            stop += index(x[i, j] != 0)
        for entry in range(start, stop):
            values[entry] = x[i, columns[entry]]
        spans[i, 0], spans[i, 1] = start, stop


@kernel
def transpose(rows: Rows, width: int) -> Rows:
    """Sort the entries by column, with a counting sort."""
    spans, columns, values = rows
    counts = np.zeros(width, index)
    for start, stop in spans:
        for entry in range(start, stop):
            counts[columns[entry]] += index(1)
    new_spans = np.empty((width, 2), index)
    new_spans[:, 0] = new_spans[:, 1] = counts.cumsum() - counts
    size = int(counts.sum())
    new_columns, new_values = np.empty(size, np.uint32), np.empty(size, values.dtype)
    for row, (start, stop) in enumerate(spans):
        for entry in range(start, stop):
            place = new_spans[columns[entry], 1]
            new_spans[columns[entry], 1] = place + index(1)
            new_columns[place], new_values[place] = row, values[entry]
    return new_spans, new_columns, new_values


@kernel
def multiply(threads: int, rows: Rows, dense: Array, transposed: bool, product: Array) -> None:
    """Fill `product` with rows @ dense, or with rows @ dense.T."""
    room = scratch(threads * (_DEPTH + _HEIGHT) * _WIDTH, dense).reshape(threads, -1, _WIDTH)
    cursors = np.empty((threads, _HEIGHT), index)
    on_threads(_multiply_part, threads, (rows, dense, transposed, product, room, cursors))


@kernel
def _multiply_part(
    thread: int,
    threads: int,
    rows: Rows,
    dense: Array,
    transposed: bool,
    product: Array,
    room: Array,
    cursors: Array,
) -> None:
    """The product is cut into strips of columns, and a thread takes a run of the strips' rows."""
    spans, columns, values = rows
    block, sums, cursor = room[thread, :_DEPTH], room[thread, _DEPTH:], cursors[thread]
    height, width = index(product.shape[0]), index(product.shape[1])
    depth = index(dense.shape[1] if transposed else len(dense))
    done, last = share(thread, threads, -(-product.shape[1] // _WIDTH) * len(product))
    while done < last:
        top, left = done % height, done // height * index(_WIDTH)
        tall = min(index(_HEIGHT), height - top, last - done)
        wide = min(index(_WIDTH), width - left)
        for i in range(tall):
            cursor[i] = spans[top + i, 0]
            for j in range(_WIDTH):
                sums[i, j] = 0
        far = index(0)
        while far < depth:
            near, far = far, min(far + index(_DEPTH), depth)
            _pack(dense, transposed, near, far - near, left, wide, block)
            for i in range(tall):
                total, entry, stop = (
                    load(sums, i * index(_WIDTH), _WIDTH),
                    cursor[i],
                    spans[top + i, 1],
                )
                while entry < stop and columns[entry] < far:
                    part = load(block, (columns[entry] - near) * index(_WIDTH), _WIDTH)
                    total = add_scaled(total, values[entry], part)
                    entry += index(1)
                store(sums, i * index(_WIDTH), total)
                cursor[i] = entry
        for i in range(tall):
            for j in range(wide):
                product[top + i, left + j] = sums[i, j]
        done += tall


@kernel
def _pack(
    dense: Array, transposed: bool, near: index, deep: index, left: index, wide: index, block: Array
) -> None:
    if transposed:
        for j in range(wide):
            for k in range(deep):
                block[k, j] = dense[left + j, near + k]
    else:
        for k in range(deep):
            for j in range(wide):
                block[k, j] = dense[near + k, left + j]
