"""Linear layers that skip zeros. After ReLU and dropout, most activity and gradients are zero."""

from typing import Any

import torch
from torch import Tensor, nn

from clbench.engine.cpu import sparse_kernels as kernels
from clbench.engine.cpu.sparse_kernels import Rows
from clbench.engine.cpu.team import threads_for

# Above this share of non-zeros, the dense product is faster.
_MAX_DENSITY = 0.4
_MIN_UNITS = 64


def worthwhile(layer: nn.Linear) -> bool:
    return min(layer.weight.shape) >= _MIN_UNITS


def sparse_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    if x.ndim != 2 or not len(x) or (x.shape[1], x.dtype) != _takes(layer):
        return nn.Linear.forward(layer, x)
    product = _Product.apply(x, layer.weight)
    return product if layer.bias is None else product.add_(layer.bias)


def _takes(layer: nn.Linear) -> tuple[int, torch.dtype]:
    """The kernels check no bounds, so PyTorch gets to reject any other input."""
    return layer.weight.shape[1], layer.weight.dtype


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.rows = _rows_of(x)
        return _product(x, ctx.rows, weight.T)

    @staticmethod
    def backward(ctx: Any, delta: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        if torch.is_grad_enabled():  # A higher derivative needs products that autograd knows.
            return delta @ weight, delta.T @ x
        wants_x, wants_weight = ctx.needs_input_grad
        rows = _rows_of(delta) if wants_x or weight.is_contiguous() else None
        for_x = _product(delta, rows, weight) if wants_x else None
        if not wants_weight:
            return for_x, None
        # Either way, the gradient comes out in the weight's own layout.
        if weight.is_contiguous():
            return for_x, _product(delta.T, rows and kernels.transpose(rows, len(weight)), x)
        return for_x, _product(x.T, ctx.rows and kernels.transpose(ctx.rows, x.shape[1]), delta).T


def _rows_of(x: Tensor) -> Rows | None:
    rows, count = kernels.compress(threads_for(x.numel()), x.detach().contiguous().numpy())
    return rows if count <= _MAX_DENSITY * x.numel() else None


def _product(a: Tensor, rows: Rows | None, b: Tensor) -> Tensor:
    """Return a @ b, from the rows of `a` if it is sparse."""
    if rows is None:
        return _dense_product(a, b)
    product, transposed = a.new_empty(len(a), b.shape[1]), b.stride(1) != 1
    dense = (b.T if transposed else b).detach().contiguous().numpy()
    kernels.multiply(
        threads_for(product.numel() + dense.size), rows, dense, transposed, product.numpy()
    )
    return product


def _dense_product(a: Tensor, b: Tensor) -> Tensor:
    # `@` goes to MKL, which runs at half of oneDNN's speed on AMD processors.
    if a.dtype == torch.float32 and torch.backends.mkl.is_available():
        return torch.ops.mkldnn._linear_pointwise(a.detach(), b.detach().T, None, "none", [], "")
    return a @ b
