"""Give a model the engine's kernels for a while. This is the one place that swaps layers."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from clbench.core.model import Model
from clbench.core.networks.convnet import ConvBlock
from clbench.engine.dropout import HashedDropout, has_memory


@contextmanager
def fast_layers(
    model: nn.Module,
    dropout: HashedDropout | None = None,
    products: bool = True,
    relayout: bool = True,
    rows: float = math.inf,
) -> Iterator[None]:
    """Afterwards the model is as it was, down to where its weights lie in memory.

    The CPU's sparse `products` are faster with the weights laid out anew. Turn `relayout` off for
    a strategy's code, which may call `view` on them. `rows` is the size of a batch.
    """
    # Numba is slow to import, and a refused run needn't wait for it.
    from clbench.engine.cpu.pooled import sparse_block
    from clbench.engine.cpu.sparse import sparse_linear, worthwhile

    parts = [part for part in model.modules() if "forward" not in vars(part)]
    dropouts = [part for part in parts if dropout and type(part) is nn.Dropout]
    linears = [p for p in parts if products and type(p) is nn.Linear and worthwhile(p, rows)]
    blocks = [part for part in parts if products and type(part) is ConvBlock]
    backends = [(part, part.backend) for part in parts if dropout and isinstance(part, Model)]
    swaps: list[Any] = [(sparse_linear, linears), (sparse_block, blocks)]
    if dropout:
        swaps.append((dropout.forward, dropouts))
        for owner, _ in backends:
            owner.backend = dropout
    for fast, layers in swaps:
        for layer in layers:
            layer.forward = partial(_unless_transformed, fast, layer)
    weights = [linear.weight for linear in linears] + [block.conv.weight for block in blocks]
    homes = [(weight, weight.data) for weight in weights if relayout]
    for weight, home in homes:
        # Linear weights become input-major, and filters channels-last.
        layout = (1, 0) if weight.ndim == 2 else (0, 2, 3, 1)
        weight.data = torch.empty_permuted(weight.shape, layout, dtype=weight.dtype).copy_(home)
    try:
        yield
    finally:
        for part in (*dropouts, *linears, *blocks):
            del part.forward
        for owner, backend in backends:
            owner.backend = backend
        for weight, home in homes:
            weight.data = home.copy_(weight.data)


def _unless_transformed(fast: Callable[..., Tensor], layer: Any, x: Tensor, *rest: Any) -> Tensor:
    return (fast if has_memory(x) else type(layer).forward)(layer, x, *rest)
