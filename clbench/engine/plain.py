"""The fused kernels in plain PyTorch. These define them, and stand in for one that fails.

In a stack, every tensor has an axis of runs in front.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from clbench.core.optimizers import descend

UPDATED = (0, 4, 5, 6)
"""The positions of the arguments that `update` changes."""

GOLDEN, SPREAD = 0x9E3779B1, 0x7FEB352D
_WORD = 2**32 - 1


def update(
    parameters: Sequence[Tensor],
    gradients: Sequence[Tensor],
    task_gradients: Sequence[Tensor],
    constants: Tensor,
    m: Tensor | None,
    v: Tensor | None,
    integral: Tensor | None,
    stiffness: Tensor | None,
    anchor: Any,
    implicit: Tensor | None,
    mask: Tensor | None,
) -> None:
    """Add the penalty's gradient, take the optimiser's step, and add to the path integral.

    The arguments after `constants` hold all the parameters' elements, in the order of memory.
    """
    rule = constants.view(-1, constants.shape[-1], 1).unbind(1)
    runs = len(rule[0])
    w, g, task_g = (
        torch.cat([_rows(part, runs) for part in parts], 1)
        for parts in (parameters, gradients, task_gradients)
    )
    if stiffness is not None:
        g = g.addcmul(stiffness, w - anchor)
    if implicit is not None:
        g = g / (1 + rule[0] * implicit)
    m, v = (moment if moment is None else _rows(moment, runs) for moment in (m, v))
    change = descend(g, m, v, rule)
    if mask is not None:
        change *= mask
    if integral is not None:
        _rows(integral, runs).addcmul_(task_g, change, value=-1)
    parts = change.split([parameter.numel() // runs for parameter in parameters], 1)
    for parameter, part in zip(parameters, parts, strict=True):
        _rows(parameter, runs).add_(part)


def _rows(tensor: Tensor, runs: int) -> Tensor:
    size = tensor.numel() // runs
    return tensor.as_strided((runs, size), (size, 1))


def drop(
    x: Tensor, key: Tensor, layer: int, units: Tensor | None, p: float, rectify: bool, gain: bool
) -> tuple[Tensor, ...]:
    """Return dropout of contiguous (examples, units), after ReLU if asked; then its derivative.

    An element's fate is a hash of the step's key, the layer, its row, and the number that its
    unit has in the whole network.
    """
    key = key[..., None, None]
    rows = torch.arange(x.shape[-2], device=x.device)[:, None]
    units = torch.arange(x.shape[-1], device=x.device) if units is None else units[..., None, :]
    layer_key = _mix(_mix((key >> 32) + layer * GOLDEN) ^ key)
    kept = _mix(_mix(layer_key + rows * GOLDEN) ^ (units * SPREAD)) >= int(p * 2**32)
    factor = (kept & (x > 0) if rectify else kept).to(x.dtype) * (1 / (1 - p))
    return (x * factor, factor) if gain else (x * factor,)


def _mix(bits: Tensor) -> Tensor:
    """MurmurHash3's finaliser, on the low 32 bits."""
    bits = bits & _WORD
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B & _WORD
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35 & _WORD
    return bits ^ (bits >> 16)
