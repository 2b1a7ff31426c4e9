"""The sparse product for a narrow result, whose whole row stays in the registers."""

import numpy as np

from clbench.engine.cpu.jit import Array, kernel
from clbench.engine.cpu.sparse_kernels import Rows
from clbench.engine.cpu.team import on_threads, share
from clbench.engine.cpu.vector import LANES, add_scaled, load, scratch, store, zeros

# A row takes 14 of AVX2's 16 registers, and the dense matrix must fit in the second cache.
WIDTH, DEPTH = 7 * LANES, 1024


@kernel
def multiply(threads: int, rows: Rows, dense: Array, product: Array) -> None:
    """Fill `product` with rows @ dense. Either matrix may be transposed in memory."""
    depth, width = dense.shape
    room = scratch((depth + threads) * WIDTH, dense).reshape(-1, WIDTH)
    for k in range(np.uint64(depth)):
        for j in range(np.uint64(width)):
            room[k, j] = dense[k, j]
    on_threads(_multiply_rows, threads, (rows, room, product))


@kernel
def _multiply_rows(thread: int, threads: int, rows: Rows, room: Array, product: Array) -> None:
    spans, columns, values = rows
    sums = room[-1 - thread]
    first, last = share(thread, threads, len(product))
    for i in range(first, last):
        total = zeros(room, WIDTH)
        for entry in range(spans[i, 0], spans[i, 1]):
            part = load(room, columns[entry] * np.uint64(WIDTH), WIDTH)
            total = add_scaled(total, values[entry], part)
        store(sums, 0, total)
        for j in range(np.uint64(product.shape[1])):
            product[i, j] = sums[j]
