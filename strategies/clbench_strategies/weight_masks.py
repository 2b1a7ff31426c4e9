"""What the methods that protect single weights share: bits, heads and batch statistics."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from clbench import Model, Modulator, Task


class BitTables(Modulator):
    """For each of some parameters, a table of bytes whose rows hold one bit for each weight."""

    spelled: Tensor

    def __init__(self, model: Model, names: Sequence[str], rows: int, byte: int = 0) -> None:
        super().__init__()
        self.shapes = {name: model.get_parameter(name).shape for name in names}
        for name, shape in self.shapes.items():
            table = torch.full((rows, math.ceil(shape.numel() / 8)), byte, dtype=torch.uint8)
            self.register_buffer(name.replace(".", "/"), table)
        spelled = torch.arange(256)[:, None] >> torch.arange(8) & 1
        self.register_buffer("spelled", spelled.float(), persistent=False)

    def table(self, name: str) -> Tensor:
        return self.get_buffer(name.replace(".", "/"))

    def unpacked(self, name: str, row: Tensor) -> Tensor:
        """Return a row's bits as zeros and ones, shaped like the parameter."""
        shape = self.shapes[name]
        return self.spelled.index_select(0, row.int()).flatten()[: shape.numel()].view(shape)


def packed(mask: Tensor) -> Tensor:
    """Return a boolean tensor as a row of bytes."""
    bits = functional.pad(mask.flatten().to(torch.uint8), (0, -mask.numel() % 8)).view(-1, 8)
    return (bits << torch.arange(8, dtype=torch.uint8, device=mask.device)).sum(
        1, dtype=torch.uint8
    )


def trainable(model: Model) -> dict[str, nn.Parameter]:
    """Return the network's parameters that train, by their full names."""
    return {name: p for name, p in model.network.named_parameters("network") if p.requires_grad}


def own_head(model: Model, task: Task) -> dict[str, Tensor]:
    """With a head per task, mark this task's rows in the parameters of the output layer."""
    if len(set(model.heads)) == 1 or not task.head:
        return {}
    outputs, masks = max(head.stop for head in model.heads if head), {}
    layers = [
        (name, layer)
        for name, layer in model.network.named_modules(prefix="network")
        if isinstance(layer, nn.Linear) and layer.out_features == outputs
    ]
    for name, parameter in layers[-1][1].named_parameters(layers[-1][0]) if layers else ():
        masks[name] = torch.zeros_like(parameter, dtype=torch.bool)
        masks[name][task.head.start : task.head.stop] = True
    return masks


def hold_statistics(model: Model) -> None:
    """Stop batch norm's running statistics, which all tasks read, where they are."""
    for layer in model.modules():
        if getattr(layer, "track_running_stats", False):
            layer.eval()
