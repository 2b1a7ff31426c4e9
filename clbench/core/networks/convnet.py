"""A convolutional network, gated by channel."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from clbench.core.network import Context, Network, Units, aligned


class ConvBlock(nn.Module):
    """A 3 x 3 convolution that keeps the size, an additive input, ReLU and 2 x 2 max-pooling."""

    def __init__(self, inputs: int, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, channels, 3, padding=1)

    def forward(self, x: Tensor, drive: Tensor | None = None) -> Tensor:
        # PyTorch pools several times faster with channels last. Unlike `to`, this passes `vmap`.
        x = self.conv(x).movedim(1, -1).contiguous().movedim(-1, 1)
        # Pooling first gives the same result, and ReLU a quarter of the work.
        return functional.max_pool2d(x if drive is None else x + aligned(drive, x), 2).relu()


class ConvNet(Network):
    """Convolutional blocks and a linear output, for (channels, height, width) images.

    Weights start normal with variance 1 / fan-in, and biases at zero.
    """

    mixes_tasks = static = True

    def __init__(self, shape: Sequence[int], channels: Sequence[int], outputs: int) -> None:
        super().__init__()
        inputs, height, width = shape
        self.hidden = {f"block{number}": size for number, size in enumerate(channels, start=1)}
        self.blocks, self.axes, below = nn.ModuleDict(), {}, None
        for name, size in self.hidden.items():
            self.blocks[name], own = ConvBlock(inputs, size), Units(name)
            self.axes |= {f"blocks.{name}.conv.weight": (own, below)}
            self.axes |= {f"blocks.{name}.conv.bias": (own,)}
            inputs, height, width, below = size, height // 2, width // 2, own
        self.output = nn.Linear(inputs * height * width, outputs)
        self.axes |= {"output.weight": (None, Units(name, span=height * width)), "output.bias": ()}
        for parameter in self.parameters():
            spread = parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0
            nn.init.normal_(parameter, std=spread)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        for name, block in self.blocks.items():
            x = context.gate(name, block(x, context.inputs.get(name)))
        return context.drive("output", self.output(x.flatten(1)))
