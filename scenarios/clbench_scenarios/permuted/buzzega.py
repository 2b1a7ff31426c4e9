"""The domain-incremental MNIST streams of Buzzega et al. 2020."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from clbench import Examples, OptimizerName, Streams, Task
from clbench_scenarios.datasets.mnist import mnist
from clbench_scenarios.permuted.base import PermutedDigits, reordered
from clbench_scenarios.split.mnist import xavier

_SIDE = 28


@dataclass(frozen=True, kw_only=True)
class PermMNIST(PermutedDigits):
    """20 permutations of MNIST, one epoch each and no task ids, as in Buzzega et al. 2020."""

    setting: Literal["task", "domain"] = "domain"
    n_tasks: int = 20
    steps: int = 0
    epochs: int = 1
    optimizer: OptimizerName = "sgd"
    learning_rate: float = 0.2
    hidden: int = 100
    dropout: float = 0.0

    card = Path(__file__).with_name("perm-mnist.toml")
    pixels = _SIDE**2
    brightest = 255

    def examples(self, data_dir: Path) -> tuple[Examples, Examples]:
        return mnist(data_dir, self.score_on)

    def build_network(self, tasks: Sequence[Task]) -> nn.Module:
        return xavier(super().build_network(tasks))


@dataclass(frozen=True, kw_only=True)
class RotMNIST(PermMNIST):
    """MNIST at 20 angles from 0 to 180 degrees, one epoch each, as in Buzzega et al. 2020."""

    card = Path(__file__).with_name("rot-mnist.toml")
    has_images = True

    def rearrangement(self, streams: Streams, index: int) -> Callable[[Tensor], Tensor]:
        """Each pixel takes the nearest one's value, as in Pillow, and so stays a byte."""
        angle = math.pi * float(torch.rand((), generator=streams.host("angle", index)))
        cos, sin = math.cos(angle), math.sin(angle)
        numbers = torch.arange(1.0, self.pixels + 1).view(1, 1, _SIDE, _SIDE)
        turn = torch.tensor([[[cos, -sin, 0], [sin, cos, 0]]])
        grid = functional.affine_grid(turn, list(numbers.shape), align_corners=False)
        sources = functional.grid_sample(numbers, grid, "nearest", align_corners=False)[0, 0]
        sources = sources.long().to(streams.device)
        return partial(_turned, (sources - 1).clamp(min=0).flatten(), (sources > 0).byte())


def _turned(sources: Tensor, inside: Tensor, images: Tensor) -> Tensor:
    return reordered(sources, images).mul_(inside)
