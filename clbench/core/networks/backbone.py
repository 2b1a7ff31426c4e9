"""A network on a pretrained backbone."""

from typing import Self

from torch import Tensor, nn

from clbench.core.network import Context, Network


class OnBackbone(Network):
    """`head(backbone(x))`. Gates act on the head. A frozen backbone stays in evaluation mode."""

    static = True

    def __init__(self, backbone: nn.Module, head: nn.Module, *, frozen: bool) -> None:
        super().__init__()
        self.backbone, self.head = backbone.requires_grad_(not frozen).train(not frozen), head
        self.frozen = frozen
        if isinstance(head, Network):
            self.hidden, self.mixes_tasks = head.hidden, head.mixes_tasks
            self.axes = {f"head.{name}": axes for name, axes in head.axes.items()}

    def train(self, mode: bool = True) -> Self:
        super().train(mode).backbone.train(mode and not self.frozen)
        return self

    def forward(self, x: Tensor, context: Context) -> Tensor:
        features = self.backbone(x)
        return (
            self.head(features, context) if isinstance(self.head, Network) else self.head(features)
        )
