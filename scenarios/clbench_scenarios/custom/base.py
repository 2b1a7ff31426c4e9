from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from clbench import (
    Classification,
    ClbenchError,
    Curriculum,
    Rearranged,
    Streams,
    fingerprint,
    option,
)
from clbench_scenarios.datasets.images import Sizing
from clbench_scenarios.datasets.items import as_tensor
from clbench_scenarios.datasets.labelled import Channels, Labelled, labelled, require_fair_test
from clbench_scenarios.datasets.sources import Source
from clbench_scenarios.permuted.base import reordered
from clbench_scenarios.pretrained.hub import model_files
from clbench_scenarios.pretrained.settings import WithBackbone
from clbench_scenarios.split.order import ClassSplit

_NAMED_CLASSES = 5
_LONGEST_SIDE_FOR_A_BACKBONE = 256


@dataclass(frozen=True, kw_only=True)
class OnLabelledData(WithBackbone):
    """Combine one subclass that reads data with one that makes tasks of it."""

    steps: int = 500
    n_tasks: int = option(5, "The number of tasks.", ge=1, le=10_000)

    @abstractmethod
    def read(self, data_dir: Path) -> Labelled: ...

    @abstractmethod
    def tasks(self, data: Labelled, streams: Streams) -> list[Classification]: ...

    def curriculum(self, streams: Streams, data_dir: Path) -> Curriculum:
        files = model_files(self.backbone, data_dir) if self.backbone else None
        data = self.read(data_dir)
        digest = fingerprint(data.train.x, data.train.labels, data.scored.x, data.scored.labels)
        if files:
            digest += f"-{files.digest}"
            data = self.for_backbone(data, files, data_dir, streams.device)
        train, scored = data.train.to(streams.device), data.scored.to(streams.device)
        tasks = self.tasks(replace(data, train=train, scored=scored), streams)
        if self.backbone_in_network:
            vars(tasks[0])["backbone_files"] = files  # `build_network` isn't told the data folder.
        return Curriculum(tasks, digest)


@dataclass(frozen=True, kw_only=True)
class OwnData(OnLabelledData):
    data: Path | Dataset | DataLoader | tuple[Any, Any] | None = option(  # type: ignore[type-arg]
        None, "An npz, a CSV table or a folder; from Python, (train, test).", identity=False
    )
    image_size: int = option(0, "Resize a folder's images to this side; 0 keeps it.", ge=0)
    channels: Channels = option("auto", "Where the channels of an array's images are.")
    label: str | None = option(None, "A table's column of classes.", identity=False, neutral=None)
    ignore: str = option("", "A table's unused columns, with commas.", identity=False, neutral="")
    scale_files: bool = option(
        False, "Prepare a file's inputs for your own network as for ours.", neutral=True
    )

    def read(self, data_dir: Path) -> Labelled:
        if self.data is None:
            raise ClbenchError("Give your data with --set data=PATH: an npz, a table or a folder.")
        sizing = Sizing(self.image_size)
        if self.backbone:
            sizing = replace(sizing, longest=_LONGEST_SIDE_FOR_A_BACKBONE)
        ignored = [name.strip() for name in self.ignore.split(",") if name.strip()]
        with Streams(0, torch.device("cpu")).globally("reading"):  # The same data under any seed.
            splits, form = Source(self.data, sizing, self.label, ignored).read(self.score_on)
        are_pixels = form == "images" or as_tensor(splits[0][0]).dtype == torch.uint8
        as_given = self.has_own_network and not (are_pixels or self.backbone)
        if form != "datasets" and (self.scale_files or self.channels != "auto"):
            as_given = False
        data = labelled(splits, "first" if form == "images" else self.channels, as_given=as_given)
        if self.score_on == "test":
            require_fair_test(data.train.x, data.scored.x)
        return data.standardised() if form == "table" and not as_given else data


@dataclass(frozen=True, kw_only=True)
class ByClass(OnLabelledData, ClassSplit):
    def tasks(self, data: Labelled, streams: Streams) -> list[Classification]:
        groups = self.groups(data.classes, streams)
        names = [
            " | ".join(data.classes[c] for c in group[:_NAMED_CLASSES])
            + (" | ..." if len(group) > _NAMED_CLASSES else "")
            for group in groups
        ]
        return self.split(data.train, data.scored, groups, data.prepare, data.classes, names)


@dataclass(frozen=True, kw_only=True)
class ByTransform(OnLabelledData):
    """Each task has all the classes, and its own way of changing the inputs."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.backbone_in_network:
            raise ClbenchError("These tasks change a backbone's features, so those must be cached.")

    @abstractmethod
    def transform(self, data: Labelled, generator: torch.Generator) -> Callable[[Tensor], Tensor]:
        """Return one task's way from stored rows to the network's inputs."""

    def tasks(self, data: Labelled, streams: Streams) -> list[Classification]:
        count, tasks = len(data.classes), []
        task = Classification(
            "", data.train, data.scored, static=True, classes=dict(enumerate(data.classes))
        )
        for index in range(self.n_tasks):
            transform = self.transform(data, streams.host("transform", index))
            own = replace(task, name=f"task_{index + 1}", transform=transform)
            if self.setting == "task":
                own.head = range(index * count, (index + 1) * count)
            if self.setting == "class":
                own.classes = dict(enumerate(data.classes, index * count))
                own.train, own.scored = (
                    replace(part, labels=part.labels + index * count)
                    for part in (own.train, own.scored)
                )
            tasks.append(own)
        return tasks


@dataclass(frozen=True, kw_only=True)
class Split(OwnData, ByClass):
    """Your own data, cut into tasks by class."""


@dataclass(frozen=True, kw_only=True)
class Permuted(OwnData, ByTransform):
    """Your own data, with its pixels or features in another order for each task."""

    has_images = False

    def transform(self, data: Labelled, generator: torch.Generator) -> Callable[[Tensor], Tensor]:
        order = torch.randperm(data.train.x.shape[1:][-2:].numel(), generator=generator)
        return Rearranged(partial(reordered, order.to(data.train.x.device)), data.prepare)
