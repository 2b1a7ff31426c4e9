"""Find the training and test splits of a user's data, in whichever form it comes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from clbench import ClbenchError, Examples, MissingData
from clbench_scenarios.datasets.arrays import names_in_npz, read_arrays
from clbench_scenarios.datasets.image_folders import list_images, visible
from clbench_scenarios.datasets.images import Sizing, stack_images
from clbench_scenarios.datasets.items import as_tensor, drain
from clbench_scenarios.datasets.labelled import Split, class_numbers, require_two_of_each

TEST_SHARE = 0.2

_TRAIN = ("train", "training")
_TEST = ("test", "testing", "val", "valid", "validation", "dev")
_TABLES = (".csv", ".tsv", ".txt")
_FORMS = "an npz file, a CSV table, or a folder of images"


@dataclass(frozen=True)
class Source:
    """A path, a dataset, or a pair of datasets, with how to read it."""

    data: Any
    sizing: Sizing = field(default_factory=Sizing)
    label: str | None = None
    ignore: Sequence[str] = ()

    def read(self, score_on: str) -> tuple[list[Split], str]:
        """Return the training split, the test split if it is scored on, and the inputs' form.

        The form is "images", "table", "npz" or "datasets".
        """
        try:
            splits, form, has_test = self._found(1 + (score_on == "test"))
        except OSError as problem:
            raise ClbenchError(f"Can't read {problem.filename}: {problem.strerror}.") from None
        return splits if has_test else _divided(*splits[0])[: 1 + (score_on == "test")], form

    def _found(self, wanted: int) -> tuple[list[Split], str, bool]:
        if not isinstance(self.data, Path | str):
            datasets = self.data if isinstance(self.data, tuple) else (self.data,)
            splits: list[Split] = [drain(dataset) for dataset in datasets[:wanted]]
            if all(isinstance(x, list) for x, _ in splits):
                return self._stacked(splits), "images", len(datasets) > 1
            return splits, "datasets", len(datasets) > 1
        path = Path(self.data).expanduser()
        if not path.exists():
            raise MissingData(f"There is no {path}. Give {_FORMS}.")
        if path.suffix.lower() == ".npz" and path.is_file():
            pairs = _array_names(path)
            arrays = (read_arrays(path, pair) for pair in pairs[:wanted])
            return [(x, y) for x, y in arrays], "npz", len(pairs) > 1
        parts = _parts(path) if path.is_dir() else [path]
        if parts[0].is_dir():
            listed = [list_images(folder) for folder in parts[:wanted]]
            return self._stacked(listed), "images", len(parts) > 1
        if parts[0].suffix.lower() not in _TABLES:
            raise ClbenchError(f"{path} isn't {_FORMS}. From a spreadsheet, save it as CSV.")
        splits = self._tables(parts[:wanted])
        return splits[:wanted], "table", len(parts) > 1 or len(splits) > 1

    def _stacked(self, splits: Sequence[Split]) -> list[Split]:
        images = stack_images([x for x, _ in splits], self.sizing)
        return [(x, y) for x, (_, y) in zip(images, splits, strict=True)]

    def _tables(self, paths: list[Path]) -> list[Split]:
        from clbench_scenarios.datasets.tables import read_table  # pandas is slow to import.

        first, *others = (read_table(path, self.label, self.ignore) for path in paths)
        for other in others:
            if odd := set(first.columns) ^ set(other.columns):
                raise ClbenchError(f"Only one of {paths[0]} and {paths[1]} has {min(odd)!r}.")
            aligned = other.x[:, [other.columns.index(name) for name in first.columns]]
            return [(first.x, first.labels), (aligned, other.labels)]
        if first.splits is None:
            return [(first.x, first.labels)]
        held = set(first.splits)
        if strangers := held - {*_TRAIN, *_TEST}:
            raise ClbenchError(f"{paths[0]} has the split {min(strangers)!r}: use train or test.")
        if not held & set(_TRAIN):
            raise ClbenchError(f"No row of {paths[0]} has the split 'train'.")
        chosen = [first.splits == name for name in _chosen(held)]
        return [(first.x[rows], first.labels[rows]) for rows in chosen]


def _chosen(held: set[str]) -> list[str]:
    """Return the training split's name and, if one is held, the best to test on."""
    return [name for names in (_TRAIN, _TEST) for name in [n for n in names if n in held][:1]]


def _parts(folder: Path) -> list[Path]:
    """Return a folder's splits, which are folders or tables. Without any, it is one itself."""
    entries = visible(folder)
    tables = {p.stem.strip().lower(): p for p in entries if p.suffix.lower() in _TABLES[:2]}
    folders = {p.name.strip().lower(): p for p in entries if p.is_dir()}
    for held in folders, tables:
        # "train" is also a name of a class, but then among others and with no folders inside.
        if held.keys() & set(_TRAIN):
            parts = [held[name] for name in _chosen(set(held))]
            if held is tables or parts[1:] or any(map(Path.is_dir, visible(parts[0]))):
                return parts
    if len(folders) == 1:  # As an archive unpacks.
        return _parts(*folders.values())
    inner = {frozenset(p.name for p in visible(own) if p.is_dir()) for own in folders.values()}
    if len(inner) == 1 and len(inner.pop()) > 1:
        raise ClbenchError(
            f"The folders in {folder} all hold the same folders, so which are the classes? "
            "Lay it out as train/<class>/ and test/<class>/, or as <class>/."
        )
    return [folder]


def _array_names(path: Path) -> list[tuple[str, str]]:
    held = {name.lower(): name for name in names_in_npz(path)}
    if {"x", "y"} <= held.keys() and "x_train" not in held:
        return [(held["x"], held["y"])]
    found = _chosen({name[2:] for name in held if name.startswith(("x_", "y_"))} | {"train"})
    if len(found) == 1 and any(word in name for name in held for word in _TEST):
        found.append("test")  # It is there under some other name, which the reader then lists.
    return [(held.get(f"x_{s}", f"x_{s}"), held.get(f"y_{s}", f"y_{s}")) for s in found]


def _divided(inputs: Any, labels: Any) -> list[Split]:
    """Set a share of each class aside for testing. It is the same under every seed."""
    x, (classes, numbers) = as_tensor(inputs), class_numbers(labels)
    if len(x) != len(numbers):
        raise ClbenchError(f"The data has {len(x)} inputs, but {len(numbers)} labels.")
    require_two_of_each(classes, numbers)
    parts = Examples.of(torch.empty(len(x)), numbers).hold_out(TEST_SHARE)
    return [(x[part.rows], np.array(classes)[part.labels.numpy()]) for part in parts]
