"""Swap the CPU kernels into a model's stock layers for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from clbench.engine.dropout import cheap_dropout
from clbench.engine.sparse import sparse_linear, worthwhile


@contextmanager
def fast_layers(model: nn.Module, *, dropout: bool, products: bool) -> Iterator[None]:
    """Afterwards the model is as it was, down to the layout of its weights in memory."""
    parts = [part for part in model.modules() if "forward" not in vars(part)]
    dropouts = [part for part in parts if dropout and type(part) is nn.Dropout]
    linears = [part for part in parts if products and type(part) is nn.Linear and worthwhile(part)]
    for layer in dropouts:
        vars(layer)["forward"] = partial(_unless_transformed, cheap_dropout, layer)
    for linear in linears:
        vars(linear)["forward"] = partial(_unless_transformed, sparse_linear, linear)
        linear.weight.data = linear.weight.data.T.contiguous().T
    try:
        yield
    finally:
        for part in (*dropouts, *linears):
            del part.forward
        for linear in linears:
            linear.weight.data = linear.weight.data.contiguous()


def _unless_transformed(fast: Callable[[Any, Tensor], Tensor], layer: Any, x: Tensor) -> Tensor:
    # Under torch.func a tensor has no memory of its own for a kernel to read.
    if torch._C._are_functorch_transforms_active() or x.dtype.itemsize < 4:
        return type(layer).forward(layer, x)
    return fast(layer, x)
