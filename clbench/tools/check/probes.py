"""Small stand-ins for the other side of a check."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from clbench.core.classification import Classification, Examples
from clbench.core.model import FixedGates
from clbench.core.networks.backbone import OnBackbone
from clbench.core.networks.mlp import MLP
from clbench.core.optimizers import Adam, Optimizer
from clbench.core.run import Run
from clbench.core.scenario import Curriculum, Scenario
from clbench.core.strategy import Strategy
from clbench.core.streams import Streams
from clbench.core.task import Task

_TASKS, _CLASSES, _FEATURES, _WIDTH, _EXAMPLES, _TOKEN = 3, 3, 64, 80, 48, 32


@dataclass(frozen=True, kw_only=True)
class ProbeScenario(Scenario):
    """Three tasks of noisy clusters, wide and sparse enough to reach every kernel."""

    learning_rate: float = 0.01

    def build_optimizer(self) -> Optimizer:
        # At its usual epsilon, Adam blows up a gradient that is only rounding error.
        usual = super().build_optimizer()
        return replace(usual, epsilon=1e-3) if isinstance(usual, Adam) else usual

    def curriculum(self, streams: Streams, data_dir: Path) -> Curriculum:
        tasks, labels = [], torch.arange(_EXAMPLES) % _CLASSES
        for index in range(_TASKS):
            generator, own = streams.host("clusters", index), _CLASSES * index
            centres = torch.randn(_CLASSES, _FEATURES, generator=generator)
            noise = torch.randn(2, _EXAMPLES, _FEATURES, generator=generator)
            y = labels + own if self.setting == "class" else labels
            train, scored = (Examples.of((x - 1).relu(), y) for x in centres[labels] + noise)
            head = range(own, own + _CLASSES) if self.setting == "task" else None
            tasks.append(Classification(f"task_{index + 1}", train, scored, head=head, static=True))
        return Curriculum(tasks, "generated")

    def build_network(self, tasks: Sequence[Task]) -> nn.Module:
        return MLP(_FEATURES, [_WIDTH] * 2, _TASKS * _CLASSES, dropout=0.2)


@dataclass(frozen=True, kw_only=True)
class ProbeOnTransformer(ProbeScenario):
    """The same tasks, through a frozen transformer that is laid out as timm's are."""

    def build_network(self, tasks: Sequence[Task]) -> nn.Module:
        head = MLP(_TOKEN, [_WIDTH], _TASKS * _CLASSES, dropout=0.2)
        return OnBackbone(_Transformer(), head, frozen=True)


PROBES = ProbeScenario, ProbeOnTransformer


class _Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cls_token = nn.Parameter(torch.randn(1, 1, _TOKEN))
        self.blocks, self.norm = nn.Sequential(_Attention(), _Attention()), nn.LayerNorm(_TOKEN)

    def forward(self, x: Tensor) -> Tensor:
        tokens = torch.cat([self.cls_token.expand(len(x), -1, -1), x.unflatten(1, (-1, _TOKEN))], 1)
        return self.norm(self.blocks(tokens))[:, 0]


class _Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(_TOKEN, 3 * _TOKEN)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, -1)
        return x + (q @ k.mT).softmax(-1) @ v


class Bare(Strategy):
    """Adds nothing."""


class ProbeGates(Strategy):
    """Overlapping gates, under which the engine compacts."""

    needs_task_ids = True

    def setup(self, run: Run) -> None:
        turns = torch.arange(len(run.tasks))[:, None]
        live = {name: (torch.arange(n) + turns) % 5 > 0 for name, n in run.model.hidden.items()}
        run.model.attach("probe", FixedGates(live))
