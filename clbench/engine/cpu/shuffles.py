"""Work on lanes and bits, which LLVM doesn't find in plain loops. No bounds are checked.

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

_INDICES = ir.VectorType(ir.IntType(32), LANES)


def _places(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Return at(argument's position, *indices): a pointer to LANES elements from there on."""

    def at(position: int, *indices: Any) -> Any:
        kind = signature.args[position]
        array = context.make_array(kind)(context, builder, args[position])
        lanes = ir.VectorType(context.get_data_type(kind.dtype), LANES)
        first = cgutils.get_item_pointer(context, builder, kind, array, indices)
        return builder.bitcast(first, lanes.as_pointer())

    return at


def _transpose_tile(typing: Any, source: Any, i: Any, j: Any, target: Any) -> Any:
    """transpose_tile(source, i, j, target): target[j:, i:] = source[i:, j:].T, LANES each way."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        at, (_, i, j, _) = _places(context, builder, signature, args), args
        half = LANES // 2
        rows = [builder.load(at(0, builder.add(i, i.type(k)), j), align=1) for k in range(LANES)]
        zips = [_INDICES([s + k // 2 + k % 2 * LANES for k in range(LANES)]) for s in (0, half)]
        for _ in range(LANES.bit_length() - 1):  # Each perfect shuffle rotates an index by a bit.
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [builder.shuffle_vector(*pair, order) for pair in pairs for order in zips]
        for k, row in enumerate(rows):
            builder.store(row, at(3, builder.add(j, j.type(k)), i), align=1)

    return types.none(source, types.intp, types.intp, target), build


def _nonzero_bits(typing: Any, vector: Any) -> Any:
    """nonzero_bits(vector): a word with a bit for each of LANES lanes. NaN counts as non-zero."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = builder.extract_value(args[0], 0)
        found = builder.fcmp_unordered("!=", lanes, lanes.type(None))
        return builder.zext(builder.bitcast(found, ir.IntType(LANES)), ir.IntType(64))

    return types.uint64(vector), build


def _bit_count(typing: Any, word: Any) -> Any:
    """bit_count(word): how many of its 64 bits are set."""
    return types.int64(types.uint64), lambda context, builder, _, args: builder.ctpop(args[0])


def _lowest_bit(typing: Any, word: Any) -> Any:
    """lowest_bit(word): the position of the first bit that is set. There must be one."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.true_bit)

    return types.uint64(types.uint64), build


transpose_tile: Any = intrinsic(_transpose_tile)
nonzero_bits: Any = intrinsic(_nonzero_bits)
bit_count: Any = intrinsic(_bit_count)
lowest_bit: Any = intrinsic(_lowest_bit)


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
