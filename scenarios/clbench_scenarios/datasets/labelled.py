"""Bring a user's data into one form: channels first, and classes numbered from zero."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from clbench import ClbenchError, Examples
from clbench_scenarios.datasets.items import as_tensor

Channels = Literal["auto", "first", "last"]
Split = tuple[Any, Any]
"""Inputs and labels, as arrays or lists."""

VALIDATION_SHARE = 0.15
_USUAL_CHANNELS = (1, 2, 3, 4)
_SAMPLED_ROWS = 500
# Far beyond any shift between domains, and far short of bytes against fractions.
_LARGEST_RATIO_OF_SCALES = 30


@dataclass(frozen=True)
class Labelled:
    train: Examples
    scored: Examples
    classes: Sequence[str]
    as_given: bool = False
    """Whether inputs reach the network untouched."""
    divisor: float | None = None
    """What they are otherwise divided by, if not the largest."""
    normalised: bool = False
    """Whether images of bytes instead get zero mean and unit variance in each channel."""

    @property
    def largest(self) -> float:
        """The training inputs' largest magnitude."""
        return max(float(self.train.x.max()), -float(self.train.x.min())) or 1.0

    @cached_property
    def prepare(self) -> Callable[[Tensor], Tensor]:
        """Turns stored rows into the network's inputs."""
        if self.normalised:
            return partial(_normalised, *_channel_moments(self.train))
        return Tensor.detach if self.as_given else partial(scaled, self.divisor or self.largest)

    def with_inputs(self, change: Callable[[Tensor], Tensor]) -> "Labelled":
        """Return the same examples with new inputs, which then reach the network untouched."""
        x = change(self.train.x)
        scored_x = x if self.scored.x is self.train.x else change(self.scored.x)
        train, scored = replace(self.train, x=x), replace(self.scored, x=scored_x)
        return replace(self, train=train, scored=scored, as_given=True)

    def standardised(self) -> "Labelled":
        """Give each feature zero mean and unit variance over the training examples."""
        rows = self.train.x[self.train.rows].double().numpy()  # NumPy's sums ignore the threads.
        mean, spread = torch.from_numpy(rows.mean(0)), torch.from_numpy(rows.std(0))
        return self.with_inputs(lambda x: ((x - mean) / spread.where(spread > 0, 1)).float())


def scaled(divisor: float, inputs: Tensor) -> Tensor:
    return inputs.float() / divisor


def _channel_moments(examples: Examples) -> tuple[Tensor, Tensor]:
    """Return the mean and the standard deviation of each channel's bytes."""
    channels = examples.x.unbind(1)
    counts = torch.stack([own[examples.rows].flatten().bincount(minlength=256) for own in channels])
    shares, levels = counts.double() / counts[0].sum(), torch.arange(256, device=counts.device)
    mean = (shares * levels).sum(1, keepdim=True)
    spread = (shares * (levels - mean) ** 2).sum(1, keepdim=True).sqrt()
    return mean[..., None].float(), spread.where(spread > 0, 1)[..., None].float()


def _normalised(mean: Tensor, spread: Tensor, images: Tensor) -> Tensor:
    return (images - mean).div_(spread)


def labelled(
    splits: Sequence[Split], channels: Channels = "auto", *, as_given: bool = False
) -> Labelled:
    """With one split, a share of it is held out to score on."""
    inputs = [_finite(as_tensor(x)) if as_given else as_inputs(x, channels) for x, _ in splits]
    classes, labels = zip(*(class_numbers(y) for _, y in splits), strict=True)
    for split, x, y in zip(("train", "test"), inputs, labels, strict=False):
        if len(x) != len(y):
            raise ClbenchError(f"The {split} split has {len(x)} inputs, but {len(y)} labels.")
    if inputs[-1].shape[1:] != inputs[0].shape[1:]:
        shapes = [tuple(x.shape[1:]) for x in inputs]
        raise ClbenchError(f"Training inputs have shape {shapes[0]}, but test inputs {shapes[1]}.")
    if odd := set(classes[0]) ^ set(classes[-1]):
        lacking = "test" if min(odd) in classes[0] else "train"
        raise ClbenchError(f"The class {min(odd)!r} is missing from the {lacking} split.")
    examples = list(map(Examples.of, inputs, labels))
    if len(examples) == 2:
        return Labelled(examples[0], examples[1], classes[0], as_given)
    require_two_of_each(classes[0], labels[0])
    return Labelled(*examples[0].hold_out(VALIDATION_SHARE), classes[0], as_given)


def require_two_of_each(classes: Sequence[str], labels: Tensor) -> None:
    if (counts := labels.bincount()).min() < 2:
        lonely = classes[int(counts.argmin())]
        raise ClbenchError(f"The class {lonely!r} has one example, too few to hold any out.")


def require_fair_test(train: Tensor, test: Tensor) -> None:
    """Refuse test inputs that are on another scale than the training inputs, or are those."""
    samples = [x[:: 1 + len(x) // _SAMPLED_ROWS] for x in (train, test)]
    sizes = [x.float().abs() for x in samples]
    low, high = sorted(typical := [float(size[size > 0].median()) for size in sizes])
    if high > _LARGEST_RATIO_OF_SCALES * low:
        raise ClbenchError(
            f"A training input's values are typically {typical[0]:.3g}, and a test input's "
            f"{typical[1]:.3g}. Put both on one scale."
        )
    seen, tested = (list(map(hash, _as_bytes(x))) for x in (train, samples[1].to(train.dtype)))
    known = set(seen)
    # Where inputs take few values, they recur within the training split too.
    if len(known) > 0.9 * len(seen) and sum(row in known for row in tested) > len(tested) / 2:
        raise ClbenchError(
            "Most test inputs are training inputs too. Give a separate test split, or give only "
            "the training data, and a fifth of it is set aside."
        )


def _as_bytes(x: Tensor) -> "map[bytes]":
    return map(np.ndarray.tobytes, x.reshape(len(x), -1).contiguous().view(torch.uint8).numpy())


def as_inputs(values: Any, channels: Channels) -> Tensor:
    """Return (examples, features), or (examples, channels, height, width)."""
    x = as_tensor(values)
    if not 2 <= x.ndim <= 4 or not x.numel():
        raise ClbenchError(f"Inputs must be rows or images, not of shape {tuple(x.shape)}.")
    x = x if x.dtype == torch.uint8 else _finite(x.float())
    if x.ndim == 4 and _channels_are_last(tuple(x.shape[1:]), channels):
        x = x.permute(0, 3, 1, 2)
    return (x[:, None] if x.ndim == 3 else x).contiguous()


def _finite(x: Tensor) -> Tensor:
    if x.is_floating_point() and not (finite := x.isfinite()).all():
        raise ClbenchError(f"Input {int((~finite).nonzero()[0, 0])} holds a NaN or an infinity.")
    return x


def _channels_are_last(shape: tuple[int, ...], channels: Channels) -> bool:
    first, middle, last = shape
    if channels != "auto":
        return channels == "last"
    if (first in _USUAL_CHANNELS) != (last in _USUAL_CHANNELS):
        return last in _USUAL_CHANNELS
    if (first == middle) != (middle == last):
        return first == middle
    raise ClbenchError(f"Images of shape {shape} are ambiguous. Give --set channels=first or last.")


def class_numbers(values: Any) -> tuple[list[str], Tensor]:
    """Return the classes' names in sorted order, and each example's place among them."""
    y = np.asarray(values)
    if y.ndim == 2 and min(y.shape) > 1 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1)
    if y.ndim > 1 and y.size not in y.shape:
        raise ClbenchError(f"Labels must be one per example, or one-hot, not of shape {y.shape}.")
    names = [_name(label, row) for row, label in enumerate(y.ravel().tolist())]
    classes = sorted(set(names), key=lambda name: (_number(name), name))
    numbers = {name: number for number, name in enumerate(classes)}
    return classes, torch.tensor([numbers[name] for name in names], dtype=torch.long)


def _name(label: Any, row: int) -> str:
    if label is None or (isinstance(label, float) and not label.is_integer()):
        raise ClbenchError(f"Label {row} is {label}, which isn't a class.")
    text = (
        label.decode(errors="replace")
        if isinstance(label, bytes)
        else str(int(label) if isinstance(label, float) else label)
    )
    # macOS spells accents in file names differently.
    return unicodedata.normalize("NFC", " ".join(text.split()))


def _number(name: str) -> float:
    return int(name) if name.removeprefix("-").isdecimal() else float("inf")
