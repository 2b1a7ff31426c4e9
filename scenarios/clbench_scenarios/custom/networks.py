"""The networks that a user can choose for their own data."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from clbench import (
    MLP,
    Classification,
    ClbenchError,
    ConvNet,
    Model,
    Scenario,
    Task,
    inference,
    option,
)
from clbench_scenarios.split.classes import outputs_for

_CHANNELS = (32, 64, 64)


@dataclass(frozen=True, kw_only=True)
class ChosenNetwork(Scenario):
    """A classification scenario whose network is a setting."""

    network: Literal["mlp", "conv", "resnet18"] | nn.Module = option(
        "mlp", "mlp, conv or resnet18; from Python, any module."
    )
    hidden: int = option(400, "Units in each of the MLP's two hidden layers.", ge=1)

    def build_network(self, tasks: Sequence[Task]) -> nn.Module:
        first = tasks[0]
        assert isinstance(first, Classification)
        with torch.device("cpu"):
            sample, outputs = next(first.batches(first.train, 2)).x, outputs_for(tasks)
        shape = sample.shape[1:]
        if isinstance(self.network, nn.Module):
            return _copy_of(self.network, sample, outputs)
        if self.network == "mlp":
            return MLP(shape.numel(), [self.hidden] * 2, outputs)
        if len(shape) != 3 or min(shape[1:]) < 2:
            raise ClbenchError(
                f"network={self.network} needs images, not inputs of {tuple(shape)}."
            )
        if self.network == "conv":
            return ConvNet(shape, _CHANNELS[: min(shape[1:]).bit_length() - 1], outputs)
        return _resnet18(shape, outputs)


def _resnet18(shape: torch.Size, outputs: int) -> nn.Module:
    from torchvision.models import resnet18  # Slow to import, and most runs don't need it.

    network = resnet18(num_classes=outputs)
    if max(shape[1:]) <= 64:  # The usual stem would leave a small image only a few pixels.
        network.conv1 = nn.Conv2d(shape[0], 64, 3, padding=1, bias=False)
        network.maxpool = nn.Identity()
    else:
        network.conv1 = nn.Conv2d(shape[0], 64, 7, stride=2, padding=3, bias=False)
    return network


def _copy_of(module: nn.Module, sample: torch.Tensor, outputs: int) -> nn.Module:
    """Parts that the user put in evaluation mode stay so, unless the whole module was."""
    with torch.device("cpu"), torch.no_grad():
        network = copy.deepcopy(module).to(sample.device)
        with inference(network):
            found = Model(network, [None])(sample, 0).shape[-1]
    if found < outputs:
        raise ClbenchError(f"The network has {found} outputs, and this setting needs {outputs}.")
    return network if network.training else network.train()
