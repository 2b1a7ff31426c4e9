"""The kernels of `engine.plain`, in Triton. Each is one launch, for all the runs of a stack.

Triton compiles a version for each choice of arguments that are None, and reads annotations.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from clbench.engine import plain

BLOCK = 1024
_OPTIONS = {"enable_fp_fusion": True}  # Triton warns unless it is told.
# The kernel's code is repeated for each tensor that it takes.
_TENSORS_PER_LAUNCH = 8
_GOLDEN, _SPREAD = tl.constexpr(plain.GOLDEN), tl.constexpr(plain.SPREAD)


def update(
    parameters: Sequence[Tensor],
    gradients: Sequence[Tensor],
    task_gradients: Sequence[Tensor],
    constants: Tensor,
    *buffers: Tensor | None,
) -> None:
    runs = constants.numel() // constants.shape[-1]
    sizes = [parameter.numel() // runs for parameter in parameters]
    offsets = list(accumulate(sizes, initial=0))
    for first in range(0, len(sizes), _TENSORS_PER_LAUNCH):
        some = slice(first, first + _TENSORS_PER_LAUNCH)
        blocks = tuple(accumulate((triton.cdiv(size, BLOCK) for size in sizes[some]), initial=0))
        lists = (
            tuple(own[some]) for own in (parameters, gradients, task_gradients, sizes, offsets)
        )
        update_kernel[blocks[-1], runs](
            *lists, blocks, offsets[-1], constants, *buffers, BLOCK, **_OPTIONS
        )


@triton.jit  # type: ignore[untyped-decorator]
def update_kernel(  # type: ignore[no-untyped-def]
    parameters, gradients, task_gradients, sizes, offsets, blocks, total, constants,
    m, v, integral, stiffness, anchor, implicit, mask, BLOCK: tl.constexpr,
):  # fmt: skip
    block, run = tl.program_id(0), tl.program_id(1).to(tl.int64)
    rule = constants + 7 * run
    for i in tl.static_range(len(parameters)):
        if (block >= blocks[i]) & (block < blocks[i + 1]):
            within = (block - blocks[i]).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
            inside = within < sizes[i]
            own, at = run * sizes[i] + within, run * total + offsets[i] + within
            w, g = tl.load(parameters[i] + own, inside), tl.load(gradients[i] + own, inside)
            if stiffness is not None:
                g += tl.load(stiffness + at, inside) * (w - tl.load(anchor + at, inside))
            if implicit is not None:
                g /= 1 + tl.load(rule) * tl.load(implicit + at, inside)
            direction = g
            if m is not None:
                direction = tl.load(rule + 1) * tl.load(m + at, inside) + tl.load(rule + 2) * g
                tl.store(m + at, direction, inside)
            if v is not None:
                square = tl.load(rule + 3) * tl.load(v + at, inside) + tl.load(rule + 4) * g * g
                tl.store(v + at, square, inside)
                direction /= tl.sqrt(square + tl.load(rule + 5)) + tl.load(rule + 6)
            change = -tl.load(rule) * direction
            if mask is not None:
                change *= tl.load(mask + at, inside)
            if integral is not None:
                gained = tl.load(task_gradients[i] + own, inside) * change
                tl.store(integral + at, tl.load(integral + at, inside) - gained, inside)
            tl.store(parameters[i] + own, w + change, inside)


def drop(
    x: Tensor, key: Tensor, layer: int, units: Tensor | None, p: float, rectify: bool, gain: bool
) -> tuple[Tensor, ...]:
    results: list[Any] = [torch.empty_like(x), torch.empty_like(x) if gain else None]
    size = x.shape[-2] * x.shape[-1]
    drop_kernel[triton.cdiv(size, BLOCK), key.numel()](
        x, key, units, *results, size, x.shape[-1], layer * plain.GOLDEN % 2**32, int(p * 2**32),
        1 / (1 - p), rectify, BLOCK, **_OPTIONS,
    )  # fmt: skip
    return tuple(results[: 1 + gain])


@triton.jit  # type: ignore[untyped-decorator]
def drop_kernel(  # type: ignore[no-untyped-def]
    x, keys, units, output, gain, size, width, layer, THRESHOLD: tl.constexpr,
    SCALE: tl.constexpr, RECTIFY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    run = tl.program_id(1).to(tl.int64)
    within = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside, at, key = within < size, run * size + within, tl.load(keys + run)
    row, unit = within // width, within % width
    if units is not None:
        unit = tl.load(units + run * width + unit, inside)
    layer_key = mix(mix((key >> 32) + layer) ^ key)
    kept = mix(mix(layer_key + row * _GOLDEN) ^ (unit * _SPREAD)) >= THRESHOLD
    value = tl.load(x + at, inside)
    if RECTIFY:
        kept &= value > 0
    factor = kept.to(value.dtype) * tl.full((), SCALE, value.dtype)
    tl.store(output + at, value * factor, inside)
    if gain is not None:
        tl.store(gain + at, factor, inside)


@triton.jit
def mix(wide):  # type: ignore[no-untyped-def]
    bits = wide.to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return (bits ^ (bits >> 16)).to(tl.int64)
