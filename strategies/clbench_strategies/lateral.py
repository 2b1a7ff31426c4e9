"""Lateral connections between columns, for progressive networks and Progress & Compress."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from clbench import Context, Network, Refused, inference

_LARGEST_INITIAL_GAIN = 0.1


def column_of(network: nn.Module) -> Network:
    """Return the network, if it is a stack of layers that can take lateral input."""
    if not isinstance(network, Network) or not network.axes or network.input_blocks > 1:
        raise Refused("it needs a feed-forward network with a table of axes")
    return network


class Adapter(nn.Module):
    """alpha * U relu(V k + c), where k is the frozen columns' activity one layer down.

    Between convolutions, U and V act on each pixel's channels.
    """

    def __init__(self, inputs: int, units: int, outputs: int, target: nn.Module) -> None:
        super().__init__()
        self.per_pixel, self.pool = isinstance(target, nn.Conv2d), nn.Sequential()
        if isinstance(target, nn.Conv2d) and (max(target.stride) > 1 or target.padding == (0, 0)):
            # This convolution shrinks the image, so k is averaged over the same windows.
            windows: Any = target.kernel_size, target.stride, target.padding
            self.pool.append(nn.AvgPool2d(*windows))
        self.v, self.u = nn.Linear(inputs, units), nn.Linear(units, outputs, bias=False)
        self.alpha = nn.Parameter(_LARGEST_INITIAL_GAIN * torch.rand(outputs))

    def forward(self, k: Tensor) -> Tensor:
        if not self.per_pixel:
            return self.alpha * self.u(self.v(k.flatten(1)).relu())
        hidden = self.v(self.pool(k).movedim(1, -1)).relu()
        # Scaling U costs less than scaling every pixel.
        return functional.linear(hidden, self.alpha[:, None] * self.u.weight).movedim(-1, 1)


class LateralColumn(nn.Module):
    """A column whose layers, from the second on, also read `sources` frozen columns."""

    def __init__(self, column: Network, sources: int) -> None:
        super().__init__()
        self.column, self.adapters = column, nn.ModuleDict()
        self.below: dict[str, str] = {}
        for name, axes in column.axes.items():
            if sources and len(axes) == 2 and axes[1]:
                layer, weight = axes[0].layer if axes[0] else "output", column.get_parameter(name)
                self.below[layer] = below = axes[1].layer
                sizes = sources * weight.shape[1], column.hidden[below], len(weight)
                self.adapters[layer] = Adapter(
                    *sizes, column.get_submodule(name.rpartition(".")[0])
                )

    def forward(self, x: Tensor, context: Context, frozen: Sequence[Context]) -> Tensor:
        inputs = dict(context.inputs)
        for layer, adapter in self.adapters.items():
            parts = [other.activity[self.below[layer]] for other in frozen]
            added = adapter(torch.cat(parts, 1) if len(parts) > 1 else parts[0])
            inputs[layer] = context.drive(layer, added)
        return self.column(x, replace(context, inputs=inputs))


def frozen_pass(column: nn.Module, x: Tensor, context: Context, *rest: object) -> Context:
    """Run a column without dropout or gradients, and return a context with its activity."""
    own = replace(context, activity={})
    with torch.no_grad(), inference(column):
        column(x, own, *rest)
    return own
