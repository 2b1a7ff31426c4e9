"""The loops behind `sparse`. No sum is split among threads, so their number changes no bit."""

import numpy as np

from clbench.engine.cpu.jit import Array, inlined, kernel
from clbench.engine.cpu.shuffles import bit_count, copy_transposed, lowest_bit, nonzero_bits
from clbench.engine.cpu.team import on_threads, share
from clbench.engine.cpu.vector import LANES, add_scaled, aligned, load, store, zeros

Stored = tuple[Array, bool]
"""A matrix or its transpose, whichever lies in memory by rows, and whether it is the latter."""

# A row of sums takes 14 of AVX2's 16 registers, a block of the dense matrix fills the first cache,
# and all the rows of sums fit in the second.
WIDTH = 7 * LANES
_DEPTH = 64  # No more, as a word has a bit for each of a block's rows.
_HEIGHT = 512

index = np.uint64  # Unsigned, which spares the check for a negative index.


@kernel
def nonzeros(threads: int, x: Array, transposed: bool) -> tuple[Array, int]:
    """Return where x, or x.T, isn't zero, and in how many places.

    Bit k of `marks[block, row]` stands for column 64 x block + k.
    """
    height, depth = x.shape[::-1] if transposed else x.shape
    marks = np.zeros((-(-depth // _DEPTH), height), np.uint64)
    on_threads(_mark_part, threads, (x, transposed, marks))
    count = 0
    for word in marks.flat:
        count += bit_count(word)
    return marks, count


@kernel
def _mark_part(thread: int, threads: int, x: Array, transposed: bool, marks: Array) -> None:
    first, last = share(thread, threads, marks.shape[1])
    if transposed:
        for k in range(index(len(x))):
            words, bit = marks[k // index(_DEPTH)], index(1) << k % index(_DEPTH)
            for row in range(first, last):
                words[row] |= bit if x[k, row] != 0 else index(0)
        return
    depth = index(x.shape[1])
    whole = depth - depth % index(LANES)
    for row in range(first, last):
        for k in range(index(0), whole, index(LANES)):
            found = nonzero_bits(load(x, row * depth + k, LANES))
            marks[k // index(_DEPTH), row] |= found << k % index(_DEPTH)
        for k in range(whole, depth):
            marks[k // index(_DEPTH), row] |= index(x[row, k] != 0) << k % index(_DEPTH)


@kernel
def multiply(threads: int, marks: Array, sparse: Stored, dense: Stored, product: Stored) -> None:
    """Fill `product` with sparse @ dense."""
    room = aligned(threads * (_DEPTH + _HEIGHT) * WIDTH, dense[0]).reshape(threads, -1, WIDTH)
    on_threads(_multiply_part, threads, (marks, *sparse, *dense, *product, room))


@kernel
def _multiply_part(
    thread: int,
    threads: int,
    marks: Array,
    sparse: Array,
    sparse_by_columns: bool,
    dense: Array,
    transposed: bool,
    product: Array,
    by_columns: bool,
    room: Array,
) -> None:
    """The product is cut into strips of columns, and a thread takes a run of the strips' rows."""
    block, sums, values = room[thread, :_DEPTH], room[thread, _DEPTH:], sparse.ravel()
    depth, width = dense.shape[::-1] if transposed else dense.shape
    height = marks.shape[1]
    down, across = (1, height) if sparse_by_columns else (depth, 1)
    block[:] = 0  # Lanes beyond the product's edge are computed too, and must not be denormal.
    done, last = _signed(share(thread, threads, -(-width // WIDTH) * height))
    while done < last:
        top, left = done % height, done // height * WIDTH
        tall, wide = min(_HEIGHT, height - top, last - done), min(WIDTH, width - left)
        for near in range(0, depth, _DEPTH):
            far = min(near + _DEPTH, depth)
            if transposed:
                copy_transposed(dense[left : left + wide, near:far], block)
            else:
                _copy(dense, near * width + left, block, 0, far - near, wide)
            words = marks[near // _DEPTH, top:]
            for i in range(index(tall)):
                total = load(sums, i * index(WIDTH), WIDTH) if near else zeros(sums, WIDTH)
                word, start = words[i], (index(top) + i) * index(down) + index(near * across)
                while word:
                    k = lowest_bit(word)
                    part = load(block, k * index(WIDTH), WIDTH)
                    total = add_scaled(total, values[start + k * index(across)], part)
                    word &= word - index(1)
                store(sums, i * index(WIDTH), total)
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
