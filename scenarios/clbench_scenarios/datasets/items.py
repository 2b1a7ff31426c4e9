"""Read a PyTorch dataset or loader once, so that a random transform is drawn once."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from clbench import ClbenchError, require_memory

LABEL_NAMES = ("label", "labels", "class", "target", "y")
_INPUT_NAMES = ("pixel_values", "image", "img", "input_ids", "input", "inputs", "features", "x")


def drain(source: Any) -> tuple[Tensor | list[Image.Image], np.ndarray]:
    """Return the inputs, stacked unless they are Pillow's images, and the labels."""
    inputs, labels = [], []
    for x, y in _pairs(source):
        inputs.append(x if isinstance(x, Image.Image) else as_tensor(x))
        labels.append(np.asarray(y.tolist() if isinstance(y, Tensor) else y))
        if len(inputs) == 1 and isinstance(x, Tensor) and _is_indexed(source):
            require_memory(2 * len(source) * x.nbytes, f"Reading {len(source):,} examples")
    if not inputs:
        raise ClbenchError("A dataset is empty.")
    if len({y.shape for y in labels}) > 1:
        raise ClbenchError("A dataset's labels must be one per example, or one-hot.")
    if images := [x for x in inputs if isinstance(x, Image.Image)]:
        return images, np.stack(labels)
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    if len(shapes := {tuple(x.shape) for x in tensors}) != 1:
        raise ClbenchError(f"A dataset's inputs must have one shape, not {sorted(shapes)[:3]}.")
    return torch.stack(tensors), np.stack(labels)


def as_tensor(values: Any) -> Tensor:
    """Keep the shape and the type of number."""
    if isinstance(values, Tensor):
        return values.detach().cpu()
    x = np.asarray(values)
    if x.dtype.kind not in "biuf":
        raise ClbenchError(f"Inputs must be rows or images of numbers, not {x.dtype} {x.shape}.")
    return torch.from_numpy(np.require(x, x.dtype.newbyteorder("="), ["C", "W"]))


def _is_indexed(source: Any) -> bool:
    indexed = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    return indexed and not isinstance(source, IterableDataset)


def _pairs(source: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(source, DataLoader):
        for item in _in_order(source):
            pair = _pair(item)
            yield from zip(*pair, strict=True) if source.batch_sampler is not None else [pair]
    elif isinstance(source, tuple) and len(source) == 2 and hasattr(source[0], "shape"):
        yield from zip(*map(np.asarray, source), strict=True)
    elif _is_indexed(source):
        yield from (_pair(source[position]) for position in range(len(source)))
    else:
        yield from map(_pair, source)


def _in_order(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A loader says which examples there are and how they collate. The run orders them itself."""
    if loader.batch_size is None:
        return loader
    chosen = None
    if _is_indexed(loader.dataset) and not getattr(loader.sampler, "replacement", False):
        chosen = sorted(set(map(int, loader.sampler)))
    return DataLoader(
        loader.dataset, loader.batch_size, sampler=chosen, collate_fn=loader.collate_fn
    )


def _pair(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Sequence) and len(item) >= 2:
        return item[0], item[1]
    if not isinstance(item, Mapping):
        kind = type(item).__name__
        raise ClbenchError(f"A dataset must yield (input, label) or a dict, not a lone {kind}.")
    label = next((name for name in LABEL_NAMES if name in item), None)
    others = [name for name in item if name != label]
    inputs = others if len(others) == 1 else [name for name in _INPUT_NAMES if name in item]
    if label is None or not inputs:
        raise ClbenchError(
            f"A dataset's items have the keys {list(item)}. Name the input 'input' and the "
            "label 'label', or yield (input, label)."
        )
    return item[inputs[0]], item[label]
