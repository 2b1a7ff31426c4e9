"""Moves between a vector's lanes, which LLVM doesn't find in plain loops. No bounds are checked.

Numba's cache doesn't see edits to this file: delete `__pycache__` after one.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from clbench.engine.cpu.jit import Array, kernel
from clbench.engine.cpu.vector import LANES

_INT = ir.IntType(32)
_INDICES = ir.VectorType(_INT, LANES)
_BYTE = 8
_ORDER = ir.VectorType(_INT, _BYTE)
_SET_BITS = ir.Constant.literal_array(
    [_ORDER(sorted(range(_BYTE), key=lambda bit: ~byte >> bit & 1)) for byte in range(2**_BYTE)]
)
"""For each byte, the positions of its bits, with those that are set first."""


def _places(context: Any, builder: Any, signature: Any, args: Any, width: int) -> Any:
    """Return at(argument's position, *indices): a pointer to `width` elements from there on."""

    def at(position: int, *indices: Any) -> Any:
        kind = signature.args[position]
        array = context.make_array(kind)(context, builder, args[position])
        lanes = ir.VectorType(context.get_data_type(kind.dtype), width)
        first = cgutils.get_item_pointer(context, builder, kind, array, indices)
        return builder.bitcast(first, lanes.as_pointer())

    return at


def _transpose_tile(typing: Any, source: Any, i: Any, j: Any, target: Any) -> Any:
    """transpose_tile(source, i, j, target): target[j:, i:] = source[i:, j:].T, LANES each way."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        at, (_, i, j, _) = _places(context, builder, signature, args, LANES), args
        half = LANES // 2
        rows = [builder.load(at(0, builder.add(i, i.type(k)), j), align=1) for k in range(LANES)]
        zips = [_INDICES([s + k // 2 + k % 2 * LANES for k in range(LANES)]) for s in (0, half)]
        for _ in range(LANES.bit_length() - 1):  # Each perfect shuffle rotates an index by a bit.
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [builder.shuffle_vector(*pair, order) for pair in pairs for order in zips]
        for k, row in enumerate(rows):
            builder.store(row, at(3, builder.add(j, j.type(k)), i), align=1)

    return types.none(source, types.intp, types.intp, target), build


def _append_nonzeros(typing: Any, x: Any, i: Any, j: Any, columns: Any, values: Any, n: Any) -> Any:
    """append_nonzeros(x, i, j, columns, values, n): put those of x[i, j:j + LANES] after n entries.

    It returns the new number of entries, and may overwrite all LANES places.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        at, (_, i, j, _, _, n) = _places(context, builder, signature, args, _BYTE), args
        table = context.insert_unique_const(builder.module, "set bits", _SET_BITS)
        for start in range(0, LANES, _BYTE):
            first = builder.add(j, j.type(start))
            found = builder.load(at(0, i, first), align=1)
            kept = builder.fcmp_unordered("!=", found, found.type(None))
            bits = builder.zext(builder.bitcast(kept, ir.IntType(_BYTE)), n.type)
            order = builder.load(builder.gep(table, [n.type(0), bits]))
            moved, offsets = found, order
            for lane in map(_INT, range(_BYTE)):  # LLVM makes one instruction of each of these.
                chosen = builder.extract_element(found, builder.extract_element(order, lane))
                moved = builder.insert_element(moved, chosen, lane)
                offsets = builder.insert_element(offsets, builder.trunc(first, _INT), lane)
            builder.store(builder.add(order, offsets), at(3, n), align=1)
            builder.store(moved, at(4, n), align=1)
            n = builder.add(n, builder.ctpop(bits))
        return n

    return types.intp(x, types.intp, types.intp, columns, values, types.intp), build


transpose_tile: Any = intrinsic(_transpose_tile)
append_nonzeros: Any = intrinsic(_append_nonzeros)


@kernel
def copy_transposed(source: Array, target: Array) -> None:
    """Put source.T into the corner of `target`. Neither may have gaps along its last axis."""
    height, width = source.shape
    if min(height, width) < LANES:
        for i in range(np.uint64(height)):
            for j in range(np.uint64(width)):
                target[j, i] = source[i, j]
        return
    for i in range(0, height, LANES):
        for j in range(0, width, LANES):  # The last tiles overlap their neighbours.
            transpose_tile(source, min(i, height - LANES), min(j, width - LANES), target)
