"""MNIST (LeCun, Cortes and Burges), in torchvision's layout."""

import gzip
import math
import zlib
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from clbench import ClbenchError, Examples, MissingData, download

MIRRORS = [
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    "https://storage.googleapis.com/cvdf-datasets/mnist/",
]
ARCHIVE_MD5 = {
    "train-images-idx3-ubyte": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte": "ec29112dd5afa0611ce80d1b7f02629c",
}
VALIDATION_SHARE = 1 / 6


def mnist(data_dir: Path, score_on: Literal["test", "validation"]) -> tuple[Examples, Examples]:
    """Return the examples to train on and to score on. Images are 28 x 28 bytes."""
    train = _split(data_dir / "MNIST" / "raw", "train")
    if score_on == "validation":
        return train.hold_out(VALIDATION_SHARE)
    return train, _split(data_dir / "MNIST" / "raw", "t10k")


def _split(folder: Path, split: str) -> Examples:
    image_file = _find(folder, f"{split}-images-idx3-ubyte")
    label_file = _find(folder, f"{split}-labels-idx1-ubyte")
    images, labels = _read_idx(image_file, rank=3), _read_idx(label_file, rank=1)
    if images.shape != (len(labels), 28, 28) or not len(labels) or labels.max() > 9:
        raise ClbenchError(f"{image_file} and {label_file.name} aren't matching MNIST files.")
    return Examples.of(images, labels)


def _find(folder: Path, name: str) -> Path:
    archive = folder / f"{name}.gz"
    if (folder / name).is_file():
        return folder / name
    if not archive.is_file():
        try:
            download([mirror + archive.name for mirror in MIRRORS], ARCHIVE_MD5[name], archive)
        except MissingData as problem:
            raise MissingData(
                f"MNIST is missing and can't be downloaded ({problem}). Put "
                f"{', '.join(ARCHIVE_MD5)}, gzipped or not, in {folder}, or give --data-dir."
            ) from None
    return archive


def _read_idx(path: Path, rank: int) -> Tensor:
    """An IDX file of bytes is 0x0000_08 and its rank, a 32-bit size per axis, then the data."""
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = np.frombuffer(content, ">u4", count=1 + rank).tolist()
        data = np.frombuffer(content, np.uint8, offset=4 * (1 + rank))
        if magic != 0x800 + rank:
            raise ValueError("it isn't an IDX file of bytes")
        if len(data) != math.prod(shape):
            raise ValueError(f"it has {len(data):,} bytes of data, not {math.prod(shape):,}")
    except (OSError, EOFError, ValueError, zlib.error) as problem:
        raise ClbenchError(
            f"{path} is truncated or damaged: {problem}. Replace it, or delete it to download it."
        ) from None
    return torch.from_numpy(data.reshape(shape).copy())
