"""A multilayer perceptron."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from clbench.core.network import Context, Network, Units


class MLP(Network):
    """Each hidden layer is linear, additive input, ReLU, dropout, gate.

    Weights start uniform in +-1/sqrt(fan-in), and biases at zero.
    """

    mixes_tasks = static = True

    def __init__(
        self,
        inputs: int,
        hidden: Sequence[int],
        outputs: int,
        *,
        input_dropout: float = 0.0,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.hidden = {f"hidden{number}": width for number, width in enumerate(hidden, start=1)}
        self.input_dropout = nn.Dropout(input_dropout)
        self.dropout = nn.Dropout(dropout)
        self.layers = nn.ModuleDict()
        self.axes = {}
        sizes = pairwise([inputs, *hidden, outputs])
        sides = pairwise([None, *map(Units, self.hidden), None])
        for name, size, (below, own) in zip([*self.hidden, "output"], sizes, sides, strict=True):
            self.layers[name] = layer = nn.Linear(*size)
            nn.init.zeros_(layer.bias)
            self.axes |= {f"layers.{name}.weight": (own, below), f"layers.{name}.bias": (own,)}

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = self.input_dropout(x.flatten(1))
        for name in self.hidden:
            x = context.drive(name, self.layers[name](x))
            x = context.gate(name, context.backend.rectify(name, x, self.dropout))
        return context.drive("output", self.layers["output"](x))
