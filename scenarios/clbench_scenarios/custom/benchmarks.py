import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.nn import functional

from clbench import Augment, ClbenchError, OptimizerName, Setting
from clbench_scenarios.custom.base import ByClass, ByTransform
from clbench_scenarios.custom.networks import NetworkChoice
from clbench_scenarios.datasets.cifar import cifar
from clbench_scenarios.datasets.labelled import Labelled, labelled
from clbench_scenarios.datasets.mnist import mnist


@dataclass(frozen=True, kw_only=True)
class SplitCIFAR10(ByClass):
    """CIFAR-10 as five tasks of two classes."""

    steps: int = 2000
    network: NetworkChoice = "conv"

    classes: ClassVar[Literal[10, 100]] = 10

    def read(self, data_dir: Path) -> Labelled:
        return labelled(cifar(data_dir, self.classes, self.score_on))


@dataclass(frozen=True, kw_only=True)
class SplitCIFAR100(SplitCIFAR10):
    """CIFAR-100 as ten tasks of ten classes."""

    n_tasks: int = 10

    classes = 100


@dataclass(frozen=True, kw_only=True)
class SeqCIFAR10(SplitCIFAR10):
    """Five pairs of CIFAR-10's classes in order, on a ResNet-18, as in Buzzega et al. 2020."""

    setting: Setting = "class"
    steps: int = 0
    epochs: int = 50
    batch_size: int = 32
    optimizer: OptimizerName = "sgd"
    learning_rate: float = 0.1
    augment: Augment = "crop-flip"
    network: NetworkChoice = "resnet18"
    shuffle: bool = False

    card = Path(__file__).with_name("seq-cifar10.toml")

    def read(self, data_dir: Path) -> Labelled:
        return replace(super().read(data_dir), normalised=not self.backbone)


@dataclass(frozen=True, kw_only=True)
class SeqCIFAR100(SeqCIFAR10):
    """CIFAR-100 as ten tasks of ten classes in order, and otherwise as `seq-cifar10`."""

    n_tasks: int = 10

    classes = 100


@dataclass(frozen=True, kw_only=True)
class RotatedMNIST(ByTransform):
    """MNIST, turned for each task by an angle that the seed draws from 0 to 180 degrees."""

    setting: Setting = "domain"
    n_tasks: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.backbone:
            raise ClbenchError("Rotation needs images, and a backbone would leave only features.")

    def read(self, data_dir: Path) -> Labelled:
        return Labelled(*mnist(data_dir, self.score_on), [str(digit) for digit in range(10)])

    def transform(self, data: Labelled, generator: torch.Generator) -> Callable[[Tensor], Tensor]:
        shape, device, prepare = data.train.x.shape[1:], data.train.x.device, data.prepare
        angle = math.pi * float(torch.rand((), generator=generator))
        cos, sin = math.cos(angle), math.sin(angle)
        turn = torch.tensor([[[cos, -sin, 0], [sin, cos, 0]]], device=device)
        grid = functional.affine_grid(turn, [1, 1, *shape], align_corners=False)

        def rotate(images: Tensor) -> Tensor:
            # The batch stands in for channels, which share one grid.
            turned = functional.grid_sample(prepare(images)[None], grid, align_corners=False)
            return turned[0, :, None]

        return rotate
