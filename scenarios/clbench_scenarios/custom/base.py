from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from clbench import Classification, ClbenchError, Curriculum, Streams, option
from clbench_scenarios.custom.networks import ChosenNetwork
from clbench_scenarios.datasets.common import on_device
from clbench_scenarios.datasets.labelled import Channels, Labelled, labelled, read_splits
from clbench_scenarios.permuted.base import permute
from clbench_scenarios.split.classes import tasks_of_classes

_NAMED_CLASSES = 5


@dataclass(frozen=True, kw_only=True)
class OnLabelledData(ChosenNetwork):
    """Combine one subclass that reads data with one that makes tasks of it."""

    steps: int = 500
    n_tasks: int = option(5, "The number of tasks.", ge=1, le=100_000)

    @abstractmethod
    def read(self, data_dir: Path) -> Labelled: ...

    @abstractmethod
    def tasks(self, data: Labelled, streams: Streams) -> list[Classification]: ...

    def curriculum(self, streams: Streams, data_dir: Path) -> Curriculum:
        data = self.read(data_dir)
        train, scored, fingerprint = on_device(data.train, data.scored, streams.device)
        return Curriculum(
            self.tasks(replace(data, train=train, scored=scored), streams), fingerprint
        )


@dataclass(frozen=True, kw_only=True)
class OwnData(OnLabelledData):
    data: Path | tuple[Any, Any] | None = option(
        None, "An npz file or a folder; from Python, (train, test) datasets.", identity=False
    )
    image_size: int = option(0, "Resize a folder's images to this side; 0 keeps it.", ge=0)
    channels: Channels = option("auto", "Where the channels of an array's images are.")

    def read(self, data_dir: Path) -> Labelled:
        if self.data is None:
            raise ClbenchError("Give your data with --set data=PATH: an npz file, or a folder.")
        with Streams(0, torch.device("cpu")).globally("reading"):  # The same data under any seed.
            splits = read_splits(self.data, self.score_on, self.image_size)
        # A user's datasets are already what the user's module takes, unless they are raw images.
        own_pair = isinstance(self.data, tuple) and isinstance(self.network, torch.nn.Module)
        return labelled(splits, self.channels, as_given=own_pair and splits[0][0].dtype != "uint8")


@dataclass(frozen=True, kw_only=True)
class ByClass(OnLabelledData):
    shuffle: bool = option(True, "Deal the classes to tasks by seed, instead of in sorted order.")

    def tasks(self, data: Labelled, streams: Streams) -> list[Classification]:
        count, least = len(data.classes), 1 if self.setting == "class" else 2
        if count < least * self.n_tasks:
            raise ClbenchError(
                f"{count} classes are too few for n_tasks={self.n_tasks} of {least} or more."
            )
        order = torch.randperm(count, generator=streams.host("classes"))
        order = order if self.shuffle else order.sort().values
        groups = [group.tolist() for group in order.tensor_split(self.n_tasks)]
        names = [
            " | ".join(data.classes[c] for c in group[:_NAMED_CLASSES])
            + (" | ..." if len(group) > _NAMED_CLASSES else "")
            for group in groups
        ]
        scale = Tensor.detach if data.as_given else partial(scaled, data.largest)
        return tasks_of_classes(data.train, data.scored, groups, self.setting, scale, names)


@dataclass(frozen=True, kw_only=True)
class ByTransform(OnLabelledData):
    """Each task has all the classes, and its own way of changing the inputs."""

    @abstractmethod
    def transform(
        self, shape: torch.Size, largest: float, generator: torch.Generator, device: torch.device
    ) -> Callable[[Tensor], Tensor]: ...

    def tasks(self, data: Labelled, streams: Streams) -> list[Classification]:
        groups = [list(range(len(data.classes)))] * self.n_tasks
        tasks = tasks_of_classes(data.train, data.scored, groups, self.setting, Tensor.float)
        shape, largest = data.train.x.shape[1:], data.largest
        for index, task in enumerate(tasks):
            generator = streams.host("transform", index)
            task.transform = self.transform(shape, largest, generator, streams.device)
        return tasks


@dataclass(frozen=True, kw_only=True)
class Split(OwnData, ByClass):
    """Your own data, cut into tasks by class."""


@dataclass(frozen=True, kw_only=True)
class Permuted(OwnData, ByTransform):
    """Your own data, with its pixels or features in another order for each task."""

    def transform(
        self, shape: torch.Size, largest: float, generator: torch.Generator, device: torch.device
    ) -> Callable[[Tensor], Tensor]:
        order = torch.randperm(shape[-2:].numel(), generator=generator)
        return partial(permute, order.to(device), 0.0, largest)


def scaled(largest: float, inputs: Tensor) -> Tensor:
    return inputs.float() / largest
