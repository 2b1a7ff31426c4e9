from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from clbench import (
    MLP,
    Classification,
    ClassificationScenario,
    Curriculum,
    Examples,
    Rearranged,
    Streams,
    Task,
    option,
)
from clbench_scenarios.datasets.common import on_device


@dataclass(frozen=True, kw_only=True)
class PermutedDigits(ClassificationScenario):
    """Ten digit classes on a two-layer perceptron. The first task is permuted too."""

    setting: Literal["task", "domain"] = "task"
    n_tasks: int = option(100, "The number of permutations.", ge=1, le=10_000)
    heads: Literal["shared", "per-task"] = option("shared", "Whether tasks share their outputs.")
    hidden: int = option(2000, "Units in each of the two hidden layers.", ge=1)
    dropout: float = option(0.5, "Dropout on the hidden units.", ge=0, lt=1)
    input_dropout: float = option(0.0, "Dropout on the pixels.", ge=0, lt=1)
    standardise: bool = option(False, "Give pixels zero mean and unit variance overall.")
    output_bias: bool = option(True, "Train the output biases, or leave them zero.", neutral=True)

    pixels: ClassVar[int]
    brightest: ClassVar[int]
    has_images = False

    @abstractmethod
    def examples(self, data_dir: Path) -> tuple[Examples, Examples]:
        """Return the examples to train on and to score on."""

    def rearrangement(self, streams: Streams, index: int) -> Callable[[Tensor], Tensor]:
        """Return how one task moves the stored images' pixels."""
        order = torch.randperm(self.pixels, generator=streams.host("permutation", index))
        return partial(reordered, order.to(streams.device))

    def curriculum(self, streams: Streams, data_dir: Path) -> Curriculum:
        train, scored, fingerprint = on_device(*self.examples(data_dir), streams.device)
        tasks, shift, scale = [], 0.0, float(self.brightest)
        if self.standardise:
            counts = train.x[train.rows].flatten().bincount().double()
            levels = torch.arange(len(counts), device=counts.device)
            shift = float((levels * counts).sum() / counts.sum())
            scale = float(((levels - shift) ** 2 * counts).sum() / counts.sum()) ** 0.5
        prepare = partial(_scaled, shift, scale)
        for index in range(self.n_tasks):
            transform = Rearranged(self.rearrangement(streams, index), prepare)
            head = range(10 * index, 10 * index + 10) if self.heads == "per-task" else None
            tasks.append(
                Classification(f"task_{index + 1}", train, scored, transform, head, static=True)
            )
        return Curriculum(tasks, fingerprint)

    def build_network(self, tasks: Sequence[Task]) -> nn.Module:
        outputs = 10 * len(tasks) if self.heads == "per-task" else 10
        dropouts = {"input_dropout": self.input_dropout, "dropout": self.dropout}
        network = MLP(self.pixels, [self.hidden] * 2, outputs, **dropouts)
        network.get_parameter("layers.output.bias").requires_grad_(self.output_bias)
        return network


def reordered(order: Tensor, images: Tensor) -> Tensor:
    """Reorder the last axes' pixels, alike in each channel."""
    pixels = images.reshape(-1, len(order))
    return pixels.gather(1, order.expand(len(pixels), -1)).view(images.shape)


def _scaled(shift: float, scale: float, images: Tensor) -> Tensor:
    pixels = images.to(torch.float32, copy=True)
    return (pixels.sub_(shift) if shift else pixels).div_(scale)
