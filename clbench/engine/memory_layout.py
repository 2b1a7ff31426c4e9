"""Where a tensor's elements lie in memory. Kernels and recordings count on it staying so."""

from collections.abc import Sequence

import torch
from torch import Tensor


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return how many elements lie from a tensor's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def addresses(tensor: Tensor) -> range:
    size = span(tensor.shape, tensor.stride()) * tensor.element_size()
    return range(tensor.data_ptr(), tensor.data_ptr() + size)


def memory(tensor: Tensor) -> Tensor:
    """Return that stretch of memory as a vector."""
    return tensor.as_strided((span(tensor.shape, tensor.stride()),), (1,))


def repeated(like: Tensor, *counts: int) -> Tensor:
    """Return room for many tensors that are laid out as this one, along new axes in front."""
    room = like.new_empty((*counts, span(like.shape, like.stride())))
    return room.as_strided((*counts, *like.shape), (*room.stride()[:-1], *like.stride()))


def has_layout(tensor: Tensor, shape: Sequence[int], strides: Sequence[int]) -> bool:
    pairs = zip(tensor.stride(), strides, shape, strict=False)
    return tensor.shape == shape and all(a == b or size == 1 for a, b, size in pairs)


def laid_out_like(like: Tensor, tensor: Tensor) -> Tensor:
    if (tensor.stride(), tensor.shape, tensor.dtype) == (like.stride(), like.shape, like.dtype):
        return tensor
    if tensor.dtype == like.dtype and has_layout(tensor, like.shape, like.stride()):
        return tensor
    return torch.empty_like(like).copy_(tensor)
