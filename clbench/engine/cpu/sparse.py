"""Linear layers that skip zeros. After ReLU and dropout, most activity and gradients are zero."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clbench.engine.cpu import sparse_kernels as kernels
from clbench.engine.cpu.team import threads_for
from clbench.engine.recorder import Kernel

# Above this share of non-zeros, the dense product is faster.
_MAX_DENSITY, _MAX_DENSITY_IF_NARROW = 0.4, 0.7
_NARROW_DEPTH = 1024
_MIN_UNITS = 64
# With few rows and few weights, the dense product is over before the kernels have been called.
_FEW_ROWS, _FEW_WEIGHTS = 16, 2**18


def worthwhile(layer: nn.Linear, rows: float) -> bool:
    small = rows < _FEW_ROWS and layer.weight.numel() < _FEW_WEIGHTS
    return min(layer.weight.shape) >= _MIN_UNITS and not small


def sparse_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    if x.is_nested or x.ndim < 2 or not x.numel() or (x.shape[-1], x.dtype) != _takes(layer):
        return nn.Linear.forward(layer, x)
    product = _Product.apply(x.flatten(0, -2), layer.weight, layer.bias)
    return product.unflatten(0, x.shape[:-1]) if x.ndim > 2 else product


def _takes(layer: nn.Linear) -> tuple[int, torch.dtype]:
    """The kernels check no bounds, so PyTorch gets to reject any other input."""
    return layer.weight.shape[1], layer.weight.dtype


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        product = _forward(x, weight)
        return product if bias is None else product.add_(bias)

    @staticmethod
    def backward(ctx: Any, delta: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        for_bias = delta.sum(0) if wants_bias else None
        if torch.is_grad_enabled():  # A higher derivative needs products that autograd knows.
            return delta @ weight, delta.T @ x, for_bias
        return *_backward(delta, x, weight, wants_x, wants_weight), for_bias


@Kernel
def _forward(x: Tensor, weight: Tensor) -> Tensor:
    return _product(x, weight.T)


@Kernel
def _backward(
    delta: Tensor, x: Tensor, weight: Tensor, wants_x: bool, wants_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    for_x = _product(delta, weight) if wants_x else None
    if not wants_weight:
        return for_x, None
    # The gradient comes out in the weight's own layout, whichever factor is sparse.
    by_rows = weight.is_contiguous()
    for_weight = x.new_empty(weight.shape) if by_rows else x.new_empty(weight.shape[::-1]).T
    if _fill_sparsely(for_weight.T, x.T, delta) or _fill_sparsely(for_weight, delta.T, x):
        return for_x, for_weight
    return for_x, _dense_product(delta.T, x) if by_rows else _dense_product(x.T, delta).T


def _product(a: Tensor, b: Tensor) -> Tensor:
    product = a.new_empty(len(a), b.shape[1])
    return product if _fill_sparsely(product, a, b) else _dense_product(a, b)


def _fill_sparsely(product: Tensor, a: Tensor, b: Tensor) -> bool:
    """Fill `product` with a @ b, if `a` has so many zeros that this is the quicker way."""
    sparse = _stored(a)
    marks, count = kernels.nonzeros(threads_for(a.numel()), *sparse)
    narrow = b.shape[0] <= _NARROW_DEPTH and b.shape[1] <= kernels.WIDTH
    if count > (_MAX_DENSITY_IF_NARROW if narrow else _MAX_DENSITY) * a.numel():
        return False
    threads = threads_for(product.numel() + b.numel())
    kernels.multiply(threads, marks, sparse, _stored(b), _stored(product))
    return True


def _stored(matrix: Tensor) -> kernels.Stored:
    array = matrix.numpy(force=True)
    transposed = array.flags.f_contiguous and not array.flags.c_contiguous
    return (array.T if transposed else np.ascontiguousarray(array)), transposed


def _dense_product(a: Tensor, b: Tensor) -> Tensor:
    # `@` goes to MKL, which runs at half of oneDNN's speed on AMD processors.
    if a.dtype == torch.float32 and torch.backends.mkl.is_available():
        return torch.ops.mkldnn._linear_pointwise(a.detach(), b.detach().T, None, "none", [], "")
    return a @ b
