from dataclasses import dataclass

import torch
from torch import Tensor, nn

from clbench import Refused, Run, Strategy, option
from clbench_strategies.vit import NEEDS_IMAGES, frozen_transformers


@dataclass
class LoRA(Strategy):
    """Low-rank adapters (Hu et al. 2022) on a frozen transformer's queries and values.

    Each becomes W x + (alpha / rank) B A x, where only A and B train, and B starts at zero. One
    set serves all tasks, so alone it forgets: combine it with a regulariser or with replay.
    """

    rank: int = option(4, "The adapters' rank.", ge=1, le=1024)
    alpha: float = option(4.0, "Scales the adapters by alpha / rank.", gt=0)

    scenario_settings = NEEDS_IMAGES

    def setup(self, run: Run) -> None:
        for transformer in frozen_transformers(run):
            for part in list(transformer.modules()):
                if isinstance(qkv := getattr(part, "qkv", None), nn.Linear):
                    part.qkv = Adapted(qkv, self.rank, self.alpha / self.rank).to(qkv.weight)
        if not any(isinstance(part, Adapted) for part in run.model.modules()):
            raise Refused("this transformer's attention has no layer named qkv")


class Adapted(nn.Module):
    static = True

    def __init__(self, qkv: nn.Linear, rank: int, scale: float) -> None:
        super().__init__()
        self.frozen, self.scale, self.size = qkv, scale, qkv.out_features // 3
        self.query, self.value = (_low_rank(qkv.in_features, rank, self.size) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.frozen(x).split(self.size, -1)
        return torch.cat([q + self.scale * self.query(x), k, v + self.scale * self.value(x)], -1)


def _low_rank(inputs: int, rank: int, outputs: int) -> nn.Module:
    a, b = nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs, bias=False)
    nn.init.zeros_(b.weight)
    return nn.Sequential(a, b)
