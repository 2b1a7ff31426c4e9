import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, cast

import numpy as np
import torch
from torch import nn

from clbench import (
    Classification,
    ClassificationScenario,
    ClbenchError,
    Curriculum,
    Examples,
    OptimizerName,
    Streams,
    Task,
    cache_dir,
    fingerprint,
    option,
)
from clbench_scenarios.datasets.cifar import cifar
from clbench_scenarios.datasets.imagenet32 import OFFICIAL_SIZES, imagenet32
from clbench_scenarios.datasets.images import Sizing
from clbench_scenarios.datasets.labelled import Split, labelled
from clbench_scenarios.datasets.sources import Source
from clbench_scenarios.imagenet.features import Features
from clbench_scenarios.imagenet.pretraining import load_trunk, pretrained_trunk
from clbench_scenarios.imagenet.trunk import DROPOUT, OnTrunk
from clbench_scenarios.split.classes import outputs_for, tasks_of_classes

CLASSES_PER_TASK = 10
VALIDATION_SHARE = 0.04


@dataclass(frozen=True, kw_only=True)
class ImageNet32Split(ClassificationScenario):
    """ImageNet32 as 100 tasks of ten classes, on a frozen trunk, as in Masse et al. 2018."""

    setting: Literal["task", "domain"] = "task"
    steps: int = 1954
    batch_size: int = 256
    optimizer: OptimizerName = "masse-adam"
    heads: Literal["shared", "per-task"] = option("shared", "Whether tasks share their outputs.")
    hidden: int = option(2000, "Units in each of the two hidden layers.", ge=1)
    output_bias: bool = option(False, "Train the output biases, or leave them zero.", neutral=True)
    trunk_dropout: float = option(DROPOUT, "At 0, all of the trunk's work is cached.", ge=0, lt=1)
    pretrain_steps: int = option(20_000, "Steps of the trunk's pretraining.", ge=1)
    pretrain_batch_size: int = option(1024, "Images per step of pretraining.", ge=1)
    root: Path | None = option(None, "The files' folder, if not imagenet32/.", identity=False)
    pretrain_data: Path | None = option(None, "An npz or a folder, if not CIFAR.", identity=False)
    trunk_weights: Path | None = option(None, "A file of your own weights.", identity=False)

    card = Path(__file__).with_name("imagenet32-split.toml")
    has_images = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pretrain_data and self.trunk_weights:
            raise ClbenchError("Give pretrain_data or trunk_weights, not both.")

    def curriculum(self, streams: Streams, data_dir: Path) -> Curriculum:
        root = (self.root or data_dir / "imagenet32").expanduser()
        train = imagenet32(root, "train", data_dir)
        held_out = imagenet32(root, "val", data_dir) if self.score_on == "test" else None
        sources = [train, held_out] if held_out else [train]
        labels = torch.cat([source.labels for source in sources])
        numbered = Examples.of(torch.arange(len(labels)), labels).to(streams.device)
        if held_out:
            is_train = numbered.rows < len(train.labels)
            examples = numbered.subset(is_train), numbered.subset(~is_train)
        else:
            examples = numbered.hold_out(VALIDATION_SHARE)
        classes = int(labels.max()) + 1
        for part in examples:
            if classes % CLASSES_PER_TASK or len(part.labels.unique()) != classes:
                raise ClbenchError(
                    f"Labels in {root} must run from 1 to a multiple of ten, in both splits."
                )

        trunk, recipe, departures = self._trunk(data_dir, streams.device)
        stages = 1 if self.trunk_dropout else 2
        features = Features(train, held_out, trunk, stages, data_dir, streams.device)
        groups = torch.arange(classes).view(-1, CLASSES_PER_TASK).tolist()
        layout: Literal["task", "domain"] = "task" if self.heads == "per-task" else "domain"
        tasks = tasks_of_classes(
            *examples, groups, layout, torch.Tensor.float, (), lambda n: str(n + 1)
        )
        for index, task in enumerate(tasks):
            task.transform, task.static = partial(features, index, task.train.rows), False
        if any(len(s.labels) != n for s, n in zip(sources, OFFICIAL_SIZES.values(), strict=False)):
            departures.append(f"{len(train.labels):,} other images stand in for ImageNet32")
        digest = "-".join([*(source.digest for source in sources), recipe])
        return Curriculum(tasks, digest, departures=departures)

    def _trunk(
        self, data_dir: Path, device: torch.device
    ) -> tuple[Callable[[], nn.Sequential], str, list[str]]:
        """Return how to get the trunk, a digest of what it depends on, and its departures."""
        if self.trunk_weights:
            own = load_trunk(self.trunk_weights.expanduser())
            return lambda: own, fingerprint(*own.parameters()), ["the trunk has a user's weights"]
        origin, departures = "cifar", []
        read: Callable[[], Examples] = partial(_both_cifars, data_dir)
        if self.pretrain_data:
            (split,), _ = Source(self.pretrain_data, Sizing(32)).read("validation")
            given = _examples(split)
            origin, read = fingerprint(given.x, given.labels), lambda: given
            departures = ["the trunk was pretrained on other data than CIFAR-10 and CIFAR-100"]
        budget = self.pretrain_steps, self.pretrain_batch_size
        recipe = hashlib.sha256(f"{origin} {budget}".encode()).hexdigest()[:12]
        path = cache_dir(data_dir) / f"trunk-{recipe}.safetensors"
        return partial(pretrained_trunk, path, read, *budget, device), recipe, departures

    def build_network(self, tasks: Sequence[Task]) -> nn.Module:
        first = tasks[0]
        assert isinstance(first, Classification)
        features = cast(Features, cast(partial[torch.Tensor], first.transform).func)
        stages = list(features.trunk[features.fixed_stages :])
        network = OnTrunk(stages, self.hidden, outputs_for(tasks), self.trunk_dropout)
        network.get_parameter("layers.output.bias").requires_grad_(self.output_bias)
        return network


def _both_cifars(data_dir: Path) -> Examples:
    (x10, y10), (x100, y100) = (
        cifar(data_dir, 10, "validation")[0],
        cifar(data_dir, 100, "validation")[0],
    )
    return _examples((np.concatenate([x10, x100]), [*y10, *y100]))


def _examples(split: Split) -> Examples:
    examples = labelled([split, split]).train
    if examples.x.shape[1:] != (3, 32, 32) or examples.x.dtype != torch.uint8:
        raise ClbenchError("Pretraining needs 32 x 32 colour images, stored as bytes.")
    return examples
