from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import clbench
from clbench import Classification, Curriculum, Examples, Streams, Task, option


@dataclass(frozen=True, kw_only=True)
class ShiftedDigits(clbench.Scenario):
    """Small digits, which each task wraps around by its own number of pixels."""

    n_tasks: int = option(8, "The number of shifts.", ge=1, le=64)
    steps: int = 200

    def curriculum(self, streams: Streams, data_dir: Path) -> Curriculum:
        x, y = map(torch.from_numpy, load_digits(return_X_y=True))
        train, scored = Examples.of(x, y).to(streams.device).hold_out(0.2)
        if self.score_on == "validation":
            train, scored = train.hold_out(0.2)
        shifts = torch.randperm(64, generator=streams.host("shifts"))[: self.n_tasks].tolist()
        tasks = [Classification(f"shift {n}", train, scored, partial(shift, n)) for n in shifts]
        return Curriculum(tasks, clbench.fingerprint(x, y))

    def build_network(self, tasks: Sequence[Task]) -> nn.Module:
        return clbench.MLP(64, [200, 200], 10)


def shift(pixels: int, images: Tensor) -> Tensor:
    return images.roll(pixels, 1).float() / 16
