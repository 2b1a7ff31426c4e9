"""An actor-critic network: convolutions, dense layers, and one output layer for both heads."""

from collections.abc import Sequence

from torch import Tensor, nn

from clbench import ClbenchError, Context, Network, Units

Convolution = tuple[int, int, int]
"""Filters, size and stride."""


class ActorCritic(Network):
    mixes_tasks = True

    def __init__(
        self,
        shape: Sequence[int],
        convolutions: Sequence[Convolution],
        dense: Sequence[int],
        actions: int,
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleDict()
        self.hidden: dict[str, int] = {}
        self.axes = {}
        (inputs, *size), below = shape, None
        for number, (filters, kernel, stride) in enumerate(convolutions, start=1):
            size = [(side - kernel) // stride + 1 for side in size]
            if min(size) < 1:
                raise ClbenchError(f"Observations of shape {tuple(shape)} are too small.")
            below = self._add(f"conv{number}", nn.Conv2d(inputs, filters, kernel, stride), below)
            inputs = filters
        if below:
            below = Units(below.layer, span=size[0] * size[1])
            inputs *= below.span
        for number, units in enumerate(dense, start=1):
            below, inputs = self._add(f"dense{number}", nn.Linear(inputs, units), below), units
        self.layers["output"] = nn.Linear(inputs, actions + 1)
        self.axes |= {"layers.output.weight": (None, below), "layers.output.bias": ()}

    def _add(self, name: str, layer: nn.Conv2d | nn.Linear, below: Units | None) -> Units:
        self.layers[name], self.hidden[name], own = layer, len(layer.weight), Units(name)
        self.axes = {
            **self.axes,
            f"layers.{name}.weight": (own, below),
            f"layers.{name}.bias": (own,),
        }
        return own

    def forward(self, x: Tensor, context: Context) -> Tensor:
        for name, layer in self.layers.items():
            x = context.drive(name, layer(x.flatten(1) if isinstance(layer, nn.Linear) else x))
            if name in self.hidden:
                x = context.gate(name, x.relu())
        return x
