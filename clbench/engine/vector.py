"""Fixed-width vectors for kernels. They stay in registers across a loop, which arrays never do.

Nothing here checks bounds, and widths must be constants. Numba's cache doesn't see edits to this
file: delete `__pycache__` after one.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from clbench.engine.jit import Array, kernel

LANES = 16
"""Widths are multiples of this. LLVM would take other vectors apart between loop iterations."""

_CACHE_LINE = 64


class Vector(types.Type):
    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"Vector({dtype}, {width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        register = ir.VectorType(manager.lookup(vector.dtype).get_value_type(), LANES)
        super().__init__(manager, vector, ir.ArrayType(register, vector.width // LANES))


def _pointer(context: Any, builder: Any, signature: Any, args: Any, vector: Vector) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    at = context.cast(builder, args[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(data, [at]), context.get_value_type(vector).as_pointer())


def _load(typing: Any, array: Any, at: Any, width: Any) -> Any:
    """load(array, at, width): the elements of a contiguous array from flat position `at` on."""
    if not isinstance(width, types.IntegerLiteral):
        return None
    vector = Vector(array.dtype, width.literal_value)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_pointer(context, builder, signature, args, vector), align=1)

    return vector(array, at, width), build


def _store(typing: Any, array: Any, at: Any, vector: Any) -> Any:
    """store(array, at, vector)."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _pointer(context, builder, signature, args, vector), align=1)

    return types.none(array, at, vector), build


def _add_scaled(typing: Any, total: Any, scale: Any, vector: Any) -> Any:
    """add_scaled(total, scale, vector): total + scale x vector, for a number `scale`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        register, index = args[0].type.element, ir.IntType(32)
        first = builder.insert_element(register(None), args[1], index(0))
        repeated = builder.shuffle_vector(first, first, ir.VectorType(index, LANES)(None))
        name = f"llvm.fmuladd.v{LANES}f{vector.dtype.bitwidth}"
        kind = ir.FunctionType(register, [register] * 3)
        fused = cgutils.get_or_insert_function(builder.module, kind, name)
        pairs = zip(*(cgutils.unpack_tuple(builder, args[i]) for i in (2, 0)), strict=True)
        return cgutils.pack_array(builder, [builder.call(fused, [repeated, *p]) for p in pairs])

    return vector(vector, vector.dtype, vector), build


load: Any = intrinsic(prefer_literal=True)(_load)
store: Any = intrinsic(_store)
add_scaled: Any = intrinsic(_add_scaled)


@kernel
def scratch(size: int, like: Array) -> Array:
    """Return zeros that start on a cache line, so that no vector straddles two."""
    room = np.zeros(size + _CACHE_LINE, like.dtype)
    start = -np.int64(room.ctypes.data) % _CACHE_LINE // room.itemsize
    return room[start : start + size]
