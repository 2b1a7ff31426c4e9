"""A convolutional block whose backward pass skips zeros.

Max-pooling passes a gradient to one position in four, and ReLU stops most of those.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional, grad

from clbench.core.network import aligned
from clbench.core.networks.convnet import ConvBlock
from clbench.engine.cpu import pooled_kernels as kernels
from clbench.engine.cpu.jit import Array
from clbench.engine.cpu.team import threads_for
from clbench.engine.cpu.vector import LANES
from clbench.engine.cpu.winograd import convolve_and_pool
from clbench.engine.recorder import Kernel


def sparse_block(block: ConvBlock, x: Tensor, drive: Tensor | None = None) -> Tensor:
    weight = block.conv.weight
    # The kernels check no bounds, so PyTorch gets to reject any other input.
    if x.ndim != 4 or (x.shape[1], x.dtype) != (weight.shape[1], weight.dtype):
        return ConvBlock.forward(block, x, drive)
    if drive is not None:
        drive = aligned(drive, x).to(x.dtype).expand(len(x), len(weight), *x.shape[2:])
    return _Block.apply(x, weight, block.conv.bias, drive)


def _array(images: Tensor) -> Array:
    return images.detach().permute(0, 2, 3, 1).contiguous().numpy()


def _images(array: Array) -> Tensor:
    return torch.from_numpy(array).permute(0, 3, 1, 2)


def _whole_lanes(array: Array) -> Array:
    if extra := -array.shape[-1] % LANES:
        return functional.pad(torch.from_numpy(array), (0, extra)).contiguous().numpy()
    return np.ascontiguousarray(array)


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, drive: Tensor | None) -> Tensor:
        # For a grey image, vectors run along the filters instead of the input's channels.
        ctx.thin = x.shape[1] == 1 and drive is None and not ctx.needs_input_grad[0]
        output, winners = _forward(x, weight, bias, drive, ctx.thin)
        ctx.save_for_backward(x, weight, winners)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, winners = ctx.saved_tensors
        if torch.is_grad_enabled():  # A higher derivative needs operations that autograd knows.
            found = _plain_backward(x, weight, gradient, winners.numpy())
            return *found[:3], found[3] if ctx.needs_input_grad[3] else None
        return _backward(gradient, x, weight, winners, ctx.thin, ctx.needs_input_grad[3])


@Kernel
def _forward(
    x: Tensor, weight: Tensor, bias: Tensor, drive: Tensor | None, thin: bool
) -> tuple[Tensor, Tensor]:
    if thin:
        taps = _whole_lanes(weight.detach()[:, 0].permute(1, 2, 0).numpy())
        pooled = kernels.thin_forward(_padded(x), taps, _whole_lanes(bias.detach().numpy()))
    else:
        pooled = _winograd(x, weight, bias, drive)
    output, winners = (np.ascontiguousarray(a[..., : len(bias)]) for a in pooled)
    return _images(output), torch.from_numpy(winners)


@Kernel
def _backward(
    gradient: Tensor, x: Tensor, weight: Tensor, won: Tensor, thin: bool, wants_drive: bool
) -> tuple[Tensor | None, ...]:
    delta, winners, for_x, for_drive = _array(gradient), won.numpy(), None, None
    if thin:
        taps = kernels.thin_backward(_padded(x), _whole_lanes(delta), _whole_lanes(winners))
        for_weight = torch.from_numpy(taps[..., : len(weight)]).permute(2, 0, 1)[:, None]
    else:
        for_x, for_weight = _sparse_backward(x, weight, delta, winners)
    if wants_drive:
        for_drive = _images(kernels.unpool(delta, winners, *x.shape[2:]))
    for_bias = torch.from_numpy(kernels.bias_gradient(delta, winners))
    return for_x, torch.empty_like(weight).copy_(for_weight), for_bias, for_drive


def _padded(grey: Tensor) -> Array:
    return functional.pad(grey.detach()[:, 0], (1, 1, 1, 1)).contiguous().numpy()


def _winograd(x: Tensor, weight: Tensor, bias: Tensor, drive: Tensor | None) -> tuple[Array, Array]:
    spare = 0, -len(weight) % LANES, 0, -x.shape[1] % LANES
    filters = weight.detach().permute(2, 3, 1, 0)
    filters = (functional.pad(filters, spare) if any(spare) else filters).contiguous()
    added = x[:0] if drive is None else drive
    return convolve_and_pool(
        threads_for(x.numel()),
        _whole_lanes(_array(x)),
        filters.numpy(),
        _whole_lanes(bias.detach().numpy()),
        _whole_lanes(_array(added)),
    )


def _sparse_backward(x: Tensor, weight: Tensor, delta: Array, winners: Array) -> list[Tensor]:
    filters = _whole_lanes(_array(weight)).reshape(len(weight), 3, 3, -1, LANES)
    grouped = np.ascontiguousarray(np.moveaxis(filters, 3, 0))
    for_x, for_filters = kernels.sparse_backward(_whole_lanes(_array(x)), grouped, delta, winners)
    for_filters = np.moveaxis(for_filters, 0, 3).reshape(len(weight), 3, 3, -1)
    return [_images(array[..., : x.shape[1]]) for array in (for_x, for_filters)]


def _plain_backward(
    x: Tensor, weight: Tensor, gradient: Tensor, winners: Array
) -> tuple[Tensor, ...]:
    height, width = x.shape[2:]
    won = _images(kernels.unpool(np.ones_like(_array(gradient)), winners, height, width))
    doubled = gradient.repeat_interleave(2, 2).repeat_interleave(2, 3)
    delta = won * functional.pad(doubled, (0, width % 2, 0, height % 2))
    for_x = grad.conv2d_input(x.shape, weight, delta, padding=1)
    for_weight = grad.conv2d_weight(x, weight.shape, delta, padding=1)
    return for_x, for_weight, delta.sum((0, 2, 3)), delta
