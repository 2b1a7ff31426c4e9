"""Stacked forms of the commonest operations, which `vmap` would split up or loop over.

Each takes its operation's arguments with an axis of runs in front, and returns None if they are
of an unusual kind.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_EACH, _MEAN = 0, 1


def _addmm(bias: Tensor, a: Tensor, b: Tensor, **scales: float) -> Tensor | None:
    return aten.baddbmm(bias[:, None], a, b, **scales) if bias.ndim == 2 else None


def _nll_loss(log_p: Tensor, y: Tensor, weight: Any, reduction: int, ignored: int) -> Any:
    if log_p.ndim != 3 or weight is not None or reduction != _MEAN:
        return None
    each, _ = aten.nll_loss_forward(log_p.flatten(0, 1), y.flatten(), None, _EACH, ignored)
    count = (y != ignored).sum(1, dtype=log_p.dtype)
    return each.view(y.shape).sum(1) / count, count


def _nll_loss_backward(
    delta: Tensor,
    log_p: Tensor,
    y: Tensor,
    weight: Any,
    reduction: int,
    ignored: int,
    count: Tensor,
) -> Tensor | None:
    if log_p.ndim != 3 or weight is not None or reduction != _MEAN:
        return None
    each = (delta[:, None].expand(y.shape) / count[:, None]).flatten()
    flat = each, log_p.flatten(0, 1), y.flatten(), None, _EACH, ignored, count[0]
    return aten.nll_loss_backward(*flat).view(log_p.shape)


STACKED: dict[Any, Callable[..., Any]] = {
    aten.addmm.default: _addmm,
    aten.nll_loss_forward.default: _nll_loss,
    aten.nll_loss_backward.default: _nll_loss_backward,
}
