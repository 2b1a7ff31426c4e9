"""Linear layers that skip zeros. After ReLU and dropout, most activity and gradients are zero."""

from typing import Any

import torch
from torch import Tensor, nn

from clbench.engine.cpu import narrow_kernels
from clbench.engine.cpu import sparse_kernels as kernels
from clbench.engine.cpu.sparse_kernels import Rows
from clbench.engine.cpu.team import threads_for
from clbench.engine.recording import Kernel

# Above this share of non-zeros, the dense product is faster.
_MAX_DENSITY, _MAX_DENSITY_IF_NARROW = 0.4, 0.7
_MIN_UNITS = 64
# With few rows and few weights, the dense product is over before the kernels have been called.
_FEW_ROWS, _FEW_WEIGHTS = 16, 2**18


def worthwhile(layer: nn.Linear, rows: float) -> bool:
    small = rows < _FEW_ROWS and layer.weight.numel() < _FEW_WEIGHTS
    return min(layer.weight.shape) >= _MIN_UNITS and not small


def sparse_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    if x.ndim != 2 or not len(x) or (x.shape[1], x.dtype) != _takes(layer):
        return nn.Linear.forward(layer, x)
    return _Product.apply(x, layer.weight, layer.bias)


def _takes(layer: nn.Linear) -> tuple[int, torch.dtype]:
    """The kernels check no bounds, so PyTorch gets to reject any other input."""
    return layer.weight.shape[1], layer.weight.dtype


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        product, *rows = _forward(x, weight)
        ctx.save_for_backward(x, weight, *rows)
        return product if bias is None else product.add_(bias)

    @staticmethod
    def backward(ctx: Any, delta: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, *rows = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        for_bias = delta.sum(0) if wants_bias else None
        if torch.is_grad_enabled():  # A higher derivative needs products that autograd knows.
            return delta @ weight, delta.T @ x, for_bias
        return *_backward(delta, x, weight, rows, wants_x, wants_weight), for_bias


@Kernel
def _forward(x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    """Return the product, and the non-zeros of `x`."""
    rows = _rows_of(x)
    return _product(x, _if_sparse(rows, weight.T), weight.T), *map(torch.from_numpy, rows)


@Kernel
def _backward(
    delta: Tensor, x: Tensor, weight: Tensor, kept: Any, wants_x: bool, wants_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    of_x = _if_sparse(tuple(part.numpy() for part in kept), delta)
    by_x = not weight.is_contiguous() or (of_x and _is_narrow(delta))
    of_delta = _rows_of(delta) if wants_x or not by_x else None
    for_x = _product(delta, _if_sparse(of_delta, weight), weight) if wants_x else None
    if not wants_weight:
        return for_x, None
    # Either way, the gradient comes out in the weight's own layout.
    if by_x:
        rows = of_x and kernels.transpose(of_x, x.shape[1])
        return for_x, _product(x.T, rows, delta, by_columns=weight.is_contiguous()).T
    rows = _if_sparse(of_delta, x)
    return for_x, _product(delta.T, rows and kernels.transpose(rows, len(weight)), x)


def _rows_of(x: Tensor) -> Rows:
    return kernels.compress(threads_for(x.numel()), x.detach().contiguous().numpy())


def _is_narrow(b: Tensor) -> bool:
    return b.shape[0] <= narrow_kernels.DEPTH and b.shape[1] <= narrow_kernels.WIDTH


def _if_sparse(rows: Any, b: Tensor) -> Rows | None:
    """Return a matrix's rows, if they are the quicker way to its product with `b`."""
    most = _MAX_DENSITY_IF_NARROW if _is_narrow(b) else _MAX_DENSITY
    return rows if kernels.count(rows[0]) <= most * len(rows[1]) else None


def _product(a: Tensor, rows: Rows | None, b: Tensor, *, by_columns: bool = False) -> Tensor:
    """Return a @ b, from the rows of `a` if it is sparse. Only a narrow one can lie by columns."""
    if rows is None:
        return _dense_product(a, b)
    if _is_narrow(b):
        shape = len(a), b.shape[1]
        product = a.new_empty_strided(shape, (1, len(a)) if by_columns else (shape[1], 1))
        narrow_kernels.multiply(threads_for(a.numel()), rows, b.detach().numpy(), product.numpy())
        return product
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
