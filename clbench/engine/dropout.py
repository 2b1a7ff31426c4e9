"""Dropout whose masks are a hash of the run, the step, the layer and the position.

So a seed has the same masks on every device and engine, compacted or not, alone and in a stack.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from clbench.core.network import Backend
from clbench.engine.recorder import Kernel

Drop = Callable[..., tuple[Tensor, ...]]


class HashedDropout(Backend):
    def __init__(self, drop: Drop | Kernel, units: Mapping[str, Tensor], *, eager: bool) -> None:
        self.drop, self.units, self.eager = drop, units, eager
        self.begin_step(None)

    def begin_step(self, key: Tensor | None) -> None:
        """Without a key each layer draws one, which activation checkpointing can draw again."""
        self.key, self.calls = key, 0

    def __deepcopy__(self, memo: object) -> "HashedDropout":
        return self

    def rectify(self, layer: str, preactivation: Tensor, dropout: nn.Module) -> Tensor:
        if type(dropout) is nn.Dropout and not dropout.p:
            return preactivation.relu()
        if type(dropout) is not nn.Dropout or not _hashes(dropout, preactivation):
            return super().rectify(layer, preactivation, dropout)
        units = self.units.get(layer) if preactivation.ndim == 2 else None
        return self._apply(preactivation, dropout.p, units, rectify=True)

    def forward(self, dropout: nn.Dropout, x: Tensor) -> Tensor:
        if not _hashes(dropout, x):
            return nn.Dropout.forward(dropout, x)
        return self._apply(x, dropout.p, None, rectify=False)

    def _apply(self, x: Tensor, p: float, units: Tensor | None, *, rectify: bool) -> Tensor:
        self.calls += 1
        key, layer = self.key, self.calls
        if key is None:
            key, layer = torch.randint(2**63 - 1, (), device=x.device), 0
        rows = x.reshape(len(x), -1).contiguous()
        if x.requires_grad and torch.is_grad_enabled():
            return _Dropped.apply(rows, self.drop, key, layer, units, p, rectify).view(x.shape)
        return self.drop(rows, key, layer, units, p, rectify, False)[0].view(x.shape)


def _hashes(dropout: nn.Dropout, x: Tensor) -> bool:
    active = dropout.training and 0 < dropout.p < 1 and x.ndim > 0 and x.numel() > 0
    return active and has_memory(x)


def has_memory(x: Tensor) -> bool:
    """Under torch.func a tensor has none of its own for a kernel to read."""
    return x.dtype.itemsize >= 4 and not torch._C._are_functorch_transforms_active()


class _Dropped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, drop: Drop, *arguments: Any) -> Tensor:
        output, gain = drop(x, *arguments, True)
        ctx.save_for_backward(gain)
        return output

    @staticmethod
    def backward(ctx: Any, delta: Tensor) -> tuple[Tensor | None, ...]:
        return delta * ctx.saved_tensors[0], *[None] * 6
