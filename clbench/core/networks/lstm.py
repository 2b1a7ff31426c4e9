"""A one-layer LSTM that is read out at every time step."""

from typing import cast

import torch
from torch import Tensor, nn

from clbench.core.network import Axes, Context, Network, Units

_LAYER = "cells"


class LSTM(Network):
    """Maps (examples, time, inputs) to (examples, time, outputs), through PyTorch's fused kernel.

    The gate acts on h, both where it is fed back and where it is read out. Weights start uniform
    in +-`spread`, and biases at zero. With `critic`, a value follows the outputs.

    `encoder` is a fixed (features, inputs) matrix that turns what tasks give into the input
    units' activity. It is folded into the input weights, which is cheaper when features are few.
    """

    input_blocks = 4
    static = reads_values = True
    encoder: Tensor

    def __init__(
        self, encoder: Tensor, cells: int, outputs: int, *, spread: float, critic: bool = False
    ) -> None:
        super().__init__()
        self.register_buffer("encoder", encoder.clone(), persistent=False)
        own, gates = Units(_LAYER), Units(_LAYER, blocks=4)
        self.hidden = {_LAYER: cells}
        self.axes: dict[str, Axes] = {
            "input_weight": (gates,),
            "recurrent_weight": (gates, own),
            "bias": (gates,),
        }
        self.input_weight = nn.Parameter(torch.empty(4 * cells, encoder.shape[1]))
        self.recurrent_weight = nn.Parameter(torch.empty(4 * cells, cells))
        self.bias = nn.Parameter(torch.empty(4 * cells))
        self.readouts = nn.ModuleDict({"output": nn.Linear(cells, outputs)})
        if critic:
            self.readouts["value"] = nn.Linear(cells, 1)
            self.unstabilised = frozenset({"readouts.value.weight", "readouts.value.bias"})
        for name in self.readouts:
            self.axes |= {f"readouts.{name}.weight": (None, own), f"readouts.{name}.bias": ()}
        for parameter in self.parameters():
            bound = spread if parameter.ndim > 1 else 0
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        gate = context.gates.get(_LAYER, 1)
        bias = self.bias + context.inputs.get(_LAYER, 0)
        # Scaling the recurrent weights' columns gates h inside the fused kernel.
        weights = [self.input_weight @ self.encoder.T, self.recurrent_weight * gate]
        weights += [bias, torch.zeros_like(bias)]
        x = x.transpose(0, 1)
        h = _unroll(x, weights, _shared_steps(x) if context.backend.eager else 0)
        readouts = cast(list[nn.Linear], list(self.readouts.values()))
        weight = torch.cat([layer.weight for layer in readouts])
        bias = torch.cat([layer.bias for layer in readouts])
        return torch.cat([_read(part, weight * gate, bias, x.shape[1]) for part in h]).transpose(
            0, 1
        )


def _read(h: Tensor, weight: Tensor, bias: Tensor, examples: int) -> Tensor:
    return nn.functional.linear(h, weight, bias).expand(-1, examples, -1)


def _unroll(x: Tensor, weights: list[Tensor], shared: int) -> list[Tensor]:
    """Return h over time, in pieces. The `shared` opening steps are computed once."""
    state = [x.new_zeros(1, 1, weights[1].shape[1])] * 2
    pieces = []
    for part in (x[:shared, :1], x[shared:]) if shared else (x,):
        state = [s.expand(-1, part.shape[1], -1).contiguous() for s in state]
        training = torch.is_grad_enabled()
        h, *state = torch.lstm(part, state, weights, True, 1, 0.0, training, False, False)
        pieces.append(h)
    return pieces


def _shared_steps(x: Tensor) -> int:
    if not x.is_cpu or x.shape[1] == 1:  # On a GPU, counting them would make the host wait.
        return 0
    return int((x == x[:, :1]).flatten(1).all(1).cumprod(0)[:-1].sum())
