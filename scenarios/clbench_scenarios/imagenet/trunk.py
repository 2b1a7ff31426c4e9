"""The four-layer trunk, and the network that stands on it."""

import copy
from collections.abc import Sequence

from torch import Tensor, nn

from clbench import MLP, Context

FEATURES = 4096
DROPOUT = 0.25


def new_trunk() -> nn.Sequential:
    """Two stages, each of two convolutions and a pooling. Dropout follows each stage."""

    def stage(inputs: int, channels: int) -> nn.Sequential:
        first, second = (nn.Conv2d(size, channels, 3, padding=1) for size in (inputs, channels))
        # TensorFlow's start. From PyTorch's, biases drown the image, and whole layers can die.
        for layer in (first, second):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.get_parameter("bias"))
        return nn.Sequential(first, nn.ReLU(), second, nn.MaxPool2d(2), nn.ReLU())

    return nn.Sequential(stage(3, 32), stage(32, 64))


class OnTrunk(MLP):
    """An MLP behind those stages of the trunk whose input changes from step to step."""

    def __init__(
        self, stages: Sequence[nn.Module], hidden: int, outputs: int, trunk_dropout: float
    ) -> None:
        super().__init__(FEATURES, [hidden] * 2, outputs, input_dropout=trunk_dropout, dropout=0.5)
        layers = [part for stage in stages for part in (nn.Dropout(trunk_dropout), stage)]
        self.trunk = copy.deepcopy(nn.Sequential(*layers))
        self.axes = {**self.axes, **{name: () for name, _ in self.trunk.named_parameters("trunk")}}

    @property
    def backbone(self) -> nn.Module:
        return self.trunk

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return super().forward(self.trunk(x), context)
