"""Bring a user's data into one form: channels first, and classes numbered from zero."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from clbench import ClbenchError, Examples, MissingData
from clbench_scenarios.datasets.arrays import read_arrays
from clbench_scenarios.datasets.image_folders import read_folders

Channels = Literal["auto", "first", "last"]
Split = tuple[Any, Any]
"""Inputs and labels, as arrays or lists."""

VALIDATION_SHARE = 0.15
_USUAL_CHANNELS = (1, 2, 3, 4)


@dataclass(frozen=True)
class Labelled:
    train: Examples
    scored: Examples
    classes: Sequence[str]
    as_given: bool = False
    """Whether inputs reach the network untouched."""

    @property
    def largest(self) -> float:
        """The training inputs' largest magnitude, by which all inputs are divided."""
        if self.as_given:
            return 1.0
        return max(float(self.train.x.max()), -float(self.train.x.min())) or 1.0


def read_splits(source: Any, score_on: str, image_side: int = 0) -> list[Split]:
    """Read an npz, a folder or a pair of PyTorch datasets. For validation, leave the test part."""
    splits = ["train", "test"] if score_on == "test" else ["train"]
    if isinstance(source, tuple):
        return [drain(dataset) for dataset in source[: len(splits)]]
    path = Path(source).expanduser()
    if path.is_dir():
        return list(read_folders(path, splits, image_side))
    if not path.exists():
        raise MissingData(f"There is no {path}. Give an npz file, or a folder of images.")
    if path.suffix.lower() != ".npz":
        raise ClbenchError(f"{path} is neither an npz file nor a folder of images.")
    pairs = (read_arrays(path, [f"x_{split}", f"y_{split}"]) for split in splits)
    return [(x, y) for x, y in pairs]


def drain(dataset: Any) -> Split:
    """Read a dataset of (input, label, ...) items once, so a random transform is drawn once."""
    items = (
        dataset
        if isinstance(dataset, IterableDataset)
        else map(dataset.__getitem__, range(len(dataset)))
    )
    pairs = [(np.asarray(x), np.asarray(y)) for x, y, *_ in items]
    if len(shapes := {x.shape for x, _ in pairs}) != 1:
        raise ClbenchError(f"A dataset's inputs must have one shape, not {sorted(shapes)[:3]}.")
    return np.stack([x for x, _ in pairs]), np.stack([y for _, y in pairs])


def labelled(
    splits: Sequence[Split], channels: Channels = "auto", *, as_given: bool = False
) -> Labelled:
    """With one split, a share of it is held out to score on."""
    inputs, labels = (
        [torch.from_numpy(x) if as_given else as_inputs(x, channels) for x, _ in splits],
        [_labels(y) for _, y in splits],
    )
    classes = sorted(set(labels[0]), key=lambda name: (_number(name), name))
    numbers = {name: number for number, name in enumerate(classes)}
    examples = []
    for split, x, y in zip(("train", "test"), inputs, labels, strict=False):
        if len(x) != len(y):
            raise ClbenchError(f"The {split} split has {len(x)} inputs, but {len(y)} labels.")
        if x.shape[1:] != inputs[0].shape[1:]:
            shapes = tuple(inputs[0].shape[1:]), tuple(x.shape[1:])
            raise ClbenchError(
                f"Training inputs have shape {shapes[0]}, but test inputs {shapes[1]}."
            )
        if odd := set(y) ^ set(classes):
            lacking = "test" if min(odd) in numbers else "train"
            raise ClbenchError(f"The class {min(odd)!r} is missing from the {lacking} split.")
        examples.append(Examples.of(x, torch.tensor([numbers[name] for name in y])))
    if len(examples) == 2:
        return Labelled(examples[0], examples[1], classes, as_given)
    if (counts := examples[0].labels.bincount()).min() < 2:
        lonely = classes[int(counts.argmin())]
        raise ClbenchError(f"The class {lonely!r} has one example, too few to hold any out.")
    return Labelled(*examples[0].hold_out(VALIDATION_SHARE), classes, as_given)


def as_inputs(values: Any, channels: Channels) -> Tensor:
    """Return (examples, features), or (examples, channels, height, width)."""
    x = np.asarray(values)
    if x.dtype.kind not in "biuf" or not 2 <= x.ndim <= 4 or not x.size:
        raise ClbenchError(f"Inputs must be rows or images of numbers, not {x.dtype} {x.shape}.")
    x = x if x.dtype == np.uint8 else x.astype(np.float32)
    if x.dtype != np.uint8 and not (finite := np.isfinite(x.reshape(len(x), -1)).all(1)).all():
        raise ClbenchError(f"Input {finite.argmin()} holds a NaN or an infinity.")
    if x.ndim == 4 and _channels_are_last(x.shape[1:], channels):
        x = x.transpose(0, 3, 1, 2)
    return torch.from_numpy(np.require(x[:, None] if x.ndim == 3 else x, requirements=["C", "W"]))


def _channels_are_last(shape: tuple[int, ...], channels: Channels) -> bool:
    first, middle, last = shape
    if channels != "auto":
        return channels == "last"
    if (first in _USUAL_CHANNELS) != (last in _USUAL_CHANNELS):
        return last in _USUAL_CHANNELS
    if (first == middle) != (middle == last):
        return first == middle
    raise ClbenchError(f"Images of shape {shape} are ambiguous. Give --set channels=first or last.")


def _labels(values: Any) -> list[str]:
    y = np.asarray(values)
    if y.ndim == 2 and min(y.shape) > 1 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1)
    if y.ndim > 1 and y.size not in y.shape:
        raise ClbenchError(f"Labels must be one per example, or one-hot, not of shape {y.shape}.")
    return [_name(label, row) for row, label in enumerate(y.ravel().tolist())]


def _name(label: Any, row: int) -> str:
    if label is None or (isinstance(label, float) and not label.is_integer()):
        raise ClbenchError(f"Label {row} is {label}, which isn't a class.")
    text = (
        label.decode(errors="replace")
        if isinstance(label, bytes)
        else str(int(label) if isinstance(label, float) else label)
    )
    return unicodedata.normalize("NFC", text)  # macOS spells accents in file names differently.


def _number(name: str) -> float:
    return int(name) if name.removeprefix("-").isdecimal() else float("inf")
