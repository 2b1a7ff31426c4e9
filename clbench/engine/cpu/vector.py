"""Fixed-width vectors for kernels. They stay in registers across a loop, which arrays never do.

Nothing here checks bounds, and widths must be constants. Numba's cache doesn't see edits to this
file: delete `__pycache__` after one.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from clbench.engine.cpu.jit import Array, kernel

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


def _zeros(typing: Any, like: Any, width: Any) -> Any:
    """zeros(like, width), of the type of the array `like`."""
    if not isinstance(width, types.IntegerLiteral):
        return None
    vector = Vector(like.dtype, width.literal_value)
    return vector(like, width), lambda context, *_: context.get_constant_null(vector)


def _store_maximum(typing: Any, values: Any, positions: Any, at: Any, vectors: Any) -> Any:
    """store_maximum(values, positions, at, vectors): lane by lane, the maximum and its position.

    The vectors are LANES wide and `positions` is int32. The first of equals wins, and so does NaN.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        best, *rest = (builder.extract_value(v, 0) for v in cgutils.unpack_tuple(builder, args[3]))
        index = ir.VectorType(ir.IntType(32), LANES)
        position = index([0] * LANES)
        for number, other in enumerate(rest, start=1):
            larger = builder.fcmp_ordered(">", other, best)
            wins = builder.or_(larger, builder.fcmp_unordered("uno", other, other))
            best = builder.select(wins, other, best)
            position = builder.select(wins, index([number] * LANES), position)
        for array, register in enumerate((best, position)):
            data = context.make_array(signature.args[array])(context, builder, args[array]).data
            to = builder.gep(data, [context.cast(builder, args[2], at, types.intp)])
            builder.store(register, builder.bitcast(to, register.type.as_pointer()), align=1)

    return types.none(values, positions, at, vectors), build


def _define(operation: Any, instruction: str) -> None:
    def lane_by_lane(typing: Any, a: Any, b: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pairs = zip(*(cgutils.unpack_tuple(builder, arg) for arg in args), strict=True)
            return cgutils.pack_array(builder, [getattr(builder, instruction)(*p) for p in pairs])

        return a(a, a), build

    apply: Any = intrinsic(lane_by_lane)
    overload(operation, jit_options={"forceinline": True})(
        lambda a, b: (lambda a, b: apply(a, b)) if isinstance(a, Vector) else None
    )


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
zeros: Any = intrinsic(prefer_literal=True)(_zeros)
store_maximum: Any = intrinsic(_store_maximum)
load: Any = intrinsic(prefer_literal=True)(_load)
store: Any = intrinsic(_store)
add_scaled: Any = intrinsic(_add_scaled)


@kernel
def aligned(size: int, like: Array) -> Array:
    """Return unset memory that starts on a cache line, so that no vector straddles two."""
    room = np.empty(size + _CACHE_LINE, like.dtype)
    start = -np.int64(room.ctypes.data) % _CACHE_LINE // room.itemsize
    return room[start : start + size]


@kernel
def scratch(size: int, like: Array) -> Array:
    """The same, set to zero."""
    room = aligned(size, like)
    room[:] = 0
    return room
