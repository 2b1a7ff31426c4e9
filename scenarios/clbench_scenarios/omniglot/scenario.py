import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from clbench import (
    Classification,
    ClassificationScenario,
    ConvNet,
    Curriculum,
    Examples,
    OptimizerName,
    Streams,
    Task,
    fingerprint,
    option,
)
from clbench_scenarios.datasets.omniglot import SIZE, alphabets
from clbench_scenarios.split.classes import outputs_for

MAX_DEGREES = 10
MAX_SHIFT_PIXELS = 2
BLOCKS = 4


@dataclass(frozen=True, kw_only=True)
class Omniglot50(ClassificationScenario):
    """The 50 Omniglot alphabets, in an order drawn by seed, as in Schwarz et al. 2018."""

    setting: Literal["task"] = "task"
    steps: int = 2500
    batch_size: int = 32
    optimizer: OptimizerName = "sgd"
    learning_rate: float = 0.1
    passes: int = option(1, "How often the stream goes through the alphabets.", ge=1, le=1000)
    copies: int = option(20, "Rotated and shifted copies of each training drawing.", ge=0, le=1000)
    distortion: float = option(
        1.0, "Scales the copies' range of 10 degrees and 2 pixels.", ge=0, le=10, neutral=1
    )
    head_scale: float = option(1.0, "Scales the heads' initial weights.", ge=0, neutral=1)
    channels: int = option(64, "Filters in each of the four blocks.", ge=1)
    start: int = option(0, "Move this many alphabets from the stream's start to its end.", ge=0)

    card = Path(__file__).with_name("omniglot50.toml")

    def curriculum(self, streams: Streams, data_dir: Path) -> Curriculum:
        train, scored = alphabets(data_dir, "train"), alphabets(data_dir, self.score_on)
        order = torch.randperm(len(train), generator=streams.host("alphabets")).roll(-self.start)
        tasks, outputs = [], 0
        for index in order.tolist():
            generator = streams.host("copies", index)
            images = train[index].images, scored[index].images
            drawings = Drawings(*images, self.copies, self.distortion, generator)
            head = range(outputs, outputs := outputs + len(train[index].images))
            tasks.append(drawings.task(train[index].name, head, streams.device))
        digest = fingerprint(*(alphabet.images for alphabet in (*train, *scored)))
        return Curriculum(tasks, digest, [*range(len(tasks))] * self.passes)

    def build_network(self, tasks: Sequence[Task]) -> nn.Module:
        network = ConvNet((1, SIZE, SIZE), [self.channels] * BLOCKS, outputs_for(tasks))
        network.output.weight.data *= self.head_scale
        return network


class Drawings:
    """An alphabet's examples. Each is a drawing and a fixed warp, rendered when it is asked for.

    Training examples are each drawing and its copies. Scored ones are the drawings as they are.
    """

    def __init__(
        self,
        train: Tensor,
        scored: Tensor,
        copies: int,
        distortion: float,
        generator: torch.Generator,
    ) -> None:
        self.images = torch.cat([train.flatten(0, 1), scored.flatten(0, 1)])[:, None]
        characters = torch.arange(len(train))
        labels = torch.cat(
            [characters.repeat_interleave(part.shape[1]) for part in (train, scored)]
        )
        trained = len(train) * train.shape[1]
        self.sources = torch.cat([torch.arange(len(labels)), torch.arange(trained).repeat(copies)])
        self.labels, self.scored = labels[self.sources], slice(trained, len(labels))
        draws = distortion * torch.empty(3, len(self.sources)).uniform_(-1, 1, generator=generator)
        draws[:, : len(labels)] = 0
        # Sampling grids run from -1 to 1, so a pixel is 2 / SIZE.
        angle, (right, down) = (
            draws[0] * math.radians(MAX_DEGREES),
            draws[1:] * MAX_SHIFT_PIXELS * 2 / SIZE,
        )
        rows = angle.cos(), -angle.sin(), right, angle.sin(), angle.cos(), down
        self.warps = torch.stack(rows, 1).view(-1, 2, 3)

    def task(self, name: str, head: range, device: torch.device) -> Classification:
        self.images, self.sources = self.images.to(device), self.sources.to(device)
        self.warps = self.warps.to(device)
        everything = Examples.of(torch.arange(len(self.labels)), self.labels).to(device)
        is_scored = (everything.rows >= self.scored.start) & (everything.rows < self.scored.stop)
        train, scored = everything.subset(~is_scored), everything.subset(is_scored)
        return Classification(name, train, scored, self.render, head, static=True)

    def render(self, examples: Tensor) -> Tensor:
        images = self.images.index_select(0, self.sources[examples]).float().div_(255)
        grid = functional.affine_grid(self.warps[examples], list(images.shape), align_corners=False)
        return functional.grid_sample(images, grid, align_corners=False)
