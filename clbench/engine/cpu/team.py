"""Run a kernel on PyTorch's own OpenMP threads. A second pool would fight them for the cores.

A worker takes (thread, threads, *arguments). It must not raise, and so must not allocate.
Numba's cache doesn't see edits to this file: delete `__pycache__` after one.
"""

import ctypes
import sys
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from clbench.engine.cpu.jit import kernel

_HAS_OPENMP = sys.platform == "linux" and hasattr(ctypes.CDLL(None), "GOMP_parallel")
_ELEMENTS_PER_THREAD = 2**14
_INT, _ADDRESS = ir.IntType(32), ir.IntType(8).as_pointer()
_ROOM_FOR_FENV = ir.ArrayType(ir.IntType(64), 16)


def threads_for(elements: int) -> int:
    # OpenMP would rebuild its team for each new size, so it is all threads or one.
    return torch.get_num_threads() if elements >= 2 * _ELEMENTS_PER_THREAD else 1


@kernel
def share(thread: int, threads: int, size: int) -> tuple[np.uint64, np.uint64]:
    """Return a thread's part of range(size). Unsigned indices need no check for a negative."""
    return np.uint64(size * thread // threads), np.uint64(size * (thread + 1) // threads)


def _call(builder: Any, name: str, returns: Any, *values: Any) -> Any:
    kind = ir.FunctionType(returns, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _on_threads(typing: Any, worker: Any, threads: Any, arguments: Any) -> Any:
    """on_threads(worker, threads, arguments), from a kernel. Without OpenMP it uses one thread."""
    own = worker.get_call_type(typing, (types.int32, types.int32, *arguments), {})
    compiled = worker.dispatcher.overloads[own.args]

    def work(context: Any, builder: Any, place: list[Any], packed: Any) -> None:
        context.add_linking_libs([compiled.library])
        values = [*place, *cgutils.unpack_tuple(builder, packed)]
        context.call_internal_no_propagate(builder, compiled.fndesc, own, values)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if not _HAS_OPENMP:
            return work(context, builder, [_INT(0), _INT(1)], args[2])
        kind = ir.LiteralStructType([_ROOM_FOR_FENV, args[2].type])
        body = ir.Function(
            builder.module,
            ir.FunctionType(ir.VoidType(), [kind.as_pointer()]),
            builder.module.get_unique_name("team"),
        )
        body.linkage = "internal"
        inner = ir.IRBuilder(body.append_basic_block())
        # Each thread borrows the caller's floating-point modes, which may flush denormals.
        before = inner.bitcast(inner.alloca(_ROOM_FOR_FENV), _ADDRESS)
        _call(inner, "fegetenv", _INT, before)
        _call(inner, "fesetenv", _INT, inner.bitcast(body.args[0], _ADDRESS))
        place = [_call(inner, name, _INT) for name in ("omp_get_thread_num", "omp_get_num_threads")]
        work(context, inner, place, inner.load(cgutils.gep_inbounds(inner, body.args[0], 0, 1)))
        _call(inner, "fesetenv", _INT, before)
        inner.ret_void()

        shared = cgutils.alloca_once(builder, kind)
        builder.store(args[2], cgutils.gep_inbounds(builder, shared, 0, 1))
        start, data = builder.bitcast(body, _ADDRESS), builder.bitcast(shared, _ADDRESS)
        _call(builder, "fegetenv", _INT, data)
        count = context.cast(builder, args[1], threads, types.int32)
        _call(builder, "GOMP_parallel", ir.VoidType(), start, data, count, _INT(0))
        return None

    return types.none(worker, threads, arguments), build


on_threads: Any = intrinsic(_on_threads)
