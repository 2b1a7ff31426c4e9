"""`engine.plain.drop` in one pass. PyTorch's own dropout costs as much as a matrix product."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clbench.engine.cpu.jit import Array, inlined, kernel
from clbench.engine.cpu.team import on_threads, share, threads_for
from clbench.engine.plain import GOLDEN, SPREAD

u32 = np.uint32


def drop(
    x: Tensor, key: Tensor, layer: int, units: Tensor | None, p: float, rectify: bool, gain: bool
) -> tuple[Tensor, ...]:
    results = torch.empty_like(x), *([torch.empty_like(x)] if gain else [])
    keys = key.numpy().reshape(-1)
    values, output, *factors = (
        part.detach().numpy().reshape(-1, x.shape[-1]) for part in (x, *results)
    )
    numbers = _in_order(x.shape[-1], len(keys)) if units is None else units.numpy()
    arguments = keys, u32(layer), numbers.reshape(len(keys), -1), u32(p * 2**32), rectify
    scale = values.dtype.type(1 / (1 - p))
    _drop(
        threads_for(values.size), (values, *arguments, scale, output, factors[0] if gain else None)
    )
    return results


@cache
def _in_order(width: int, runs: int) -> Array:
    return np.tile(np.arange(width), runs)


@kernel
def _drop(threads: int, arguments: tuple[Any, ...]) -> None:
    on_threads(_drop_rows, threads, arguments)


@kernel
def _drop_rows(
    thread: int,
    threads: int,
    x: Array,
    keys: Array,
    layer: np.uint32,
    units: Array,
    threshold: np.uint32,
    rectify: bool,
    scale: np.floating,
    output: Array,
    gain: Any,
) -> None:
    first, last = share(thread, threads, len(x))
    rows, zero = np.uint64(len(x) // len(keys)), x.dtype.type(0)
    for i in range(first, last):
        key, numbers = keys[i // rows], units[i // rows]
        layer_key = _mix(_mix(u32(key >> 32) + layer * u32(GOLDEN)) ^ u32(key))
        row_key = _mix(layer_key + u32(i % rows) * u32(GOLDEN))
        for j in range(x.shape[1]):
            kept = _mix(row_key ^ u32(u32(numbers[j]) * u32(SPREAD))) >= threshold
            factor = scale if kept & ((x[i, j] > 0) | (not rectify)) else zero
            output[i, j] = x[i, j] * factor
            if gain is not None:
                gain[i, j] = factor


@inlined
def _mix(wide: Any) -> np.uint32:
    bits = u32(wide)
    bits = u32(u32(bits ^ (bits >> u32(16))) * u32(0x85EBCA6B))
    bits = u32(u32(bits ^ (bits >> u32(13))) * u32(0xC2B2AE35))
    return u32(bits ^ (bits >> u32(16)))
