"""`engine.plain.update` in one call, and one pass over memory."""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic
from torch import Tensor

from clbench.engine.cpu.jit import Array, kernel
from clbench.engine.cpu.team import on_threads, share, threads_for


def update(
    parameters: Sequence[Tensor],
    gradients: Sequence[Tensor],
    task_gradients: Sequence[Tensor],
    constants: Tensor,
    *buffers: Tensor | None,
) -> None:
    # Addresses are many times quicker to get than arrays, which matters to a small network.
    triples = zip(parameters, gradients, task_gradients, strict=True)
    table = [(w.data_ptr(), g.data_ptr(), t.data_ptr(), w.numel()) for w, g, t in triples]
    rules = constants.numpy().reshape(-1, constants.shape[-1])
    flat = [part if part is None else part.numpy().reshape(-1) for part in buffers]
    _update(threads_for(sum(entry[3] for entry in table)), (np.array(table), rules, *flat))


def _typed_pointer(typing: Any, address: Any, like: Any) -> Any:
    kind = numba.types.CPointer(like.dtype)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(kind))

    return kind(address, like), build


_pointer: Any = intrinsic(_typed_pointer)


@kernel
def _update(threads: int, arguments: tuple[Any, ...]) -> None:
    on_threads(_update_part, threads, arguments)


@kernel
def _update_part(
    thread: int,
    threads: int,
    table: Array,
    rules: Array,
    m: Any,
    v: Any,
    integral: Any,
    stiffness: Any,
    anchor: Any,
    implicit: Any,
    mask: Any,
) -> None:
    # Numba compiles a version for each choice of buffers that are None, without those branches.
    one, offset = rules.dtype.type(1), np.uint64(0)
    for run in range(len(rules)):
        size, keep_m, take_m, keep_v, take_v, inner, outer = rules[run]
        for entry in table:
            count = entry[3] // len(rules)
            skipped = run * count * rules.itemsize
            w = _pointer(entry[0] + skipped, rules)
            gradient = _pointer(entry[1] + skipped, rules)
            task_gradient = _pointer(entry[2] + skipped, rules)
            first, last = share(thread, threads, count)
            for i in range(first, last):
                at, g = offset + i, gradient[i]
                if stiffness is not None:
                    g += stiffness[at] * (w[i] - anchor[at])
                if implicit is not None:
                    g /= one + size * implicit[at]
                direction = g
                if m is not None:
                    m[at] = direction = keep_m * m[at] + take_m * g
                if v is not None:
                    v[at] = square = keep_v * v[at] + take_v * g * g
                    direction /= np.sqrt(square + inner) + outer
                change = -size * direction
                if mask is not None:
                    change *= mask[at]
                if integral is not None:
                    integral[at] -= task_gradient[i] * change
                w[i] += change
            offset += np.uint64(count)
