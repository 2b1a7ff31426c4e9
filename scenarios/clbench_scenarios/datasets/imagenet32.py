"""ImageNet at 32 x 32 (Chrabaszcz, Loshchilov and Hutter), converted once to a flat file."""

import hashlib
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from clbench import ClbenchError, MissingData, cache_dir, locked, write_atomically
from clbench_scenarios.datasets.arrays import read_arrays

OFFICIAL_SIZES = {"train": 1_281_167, "val": 50_000}

_SHAPE = (3, 32, 32)
_PIXELS = 3072
_FILES = {"train": [f"train_data_batch_{number}" for number in range(1, 11)], "val": ["val_data"]}


@dataclass(frozen=True)
class Images:
    path: Path
    labels: Tensor
    """From zero."""
    digest: str

    def read(self, rows: Tensor) -> Tensor:
        # Mapped anew each time, so that the pages read don't pile up in this process.
        stored = np.memmap(self.path, np.uint8, "r", shape=(len(self.labels), *_SHAPE))
        return torch.from_numpy(np.array(stored[rows.cpu().numpy()]))


def imagenet32(root: Path, split: Literal["train", "val"], data_dir: Path) -> Images:
    files = [_find(root, name) for name in _FILES[split]]
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    key = hashlib.sha256(json.dumps(stamps).encode()).hexdigest()[:12]
    pixels = cache_dir(data_dir) / f"imagenet32-{split}-{key}.bytes"
    index = pixels.with_suffix(".json")
    with locked(pixels.with_suffix(".lock")):
        if not (index.exists() and pixels.exists()):
            # The index is written last: without it, the pixels count as unfinished.
            index.unlink(missing_ok=True)
            write_atomically(index, json.dumps(_convert(files, pixels)))
    found = json.loads(index.read_bytes())
    if pixels.stat().st_size != len(found["labels"]) * _PIXELS:
        raise ClbenchError(f"{pixels} is damaged. Delete it, and it is made again.")
    return Images(pixels, torch.tensor(found["labels"]) - 1, found["digest"])


def _find(root: Path, name: str) -> Path:
    """Look in the folder itself, and in the folders that the official archives unpack to."""
    for pattern in (f"{name}.npz", f"*/{name}.npz", name, f"*/{name}"):
        if found := sorted(root.glob(pattern)):
            return found[0]
    raise MissingData(
        f"ImageNet32's {name} isn't in {root}. Download the 32x32 training and validation "
        "archives from https://image-net.org/download-images (an account is needed), and unzip "
        "them there, or give --set root=DIR."
    )


def _convert(files: list[Path], target: Path) -> dict[str, object]:
    labels, digest = [], hashlib.sha256()
    try:
        with target.open("wb") as output:
            for file in files:
                print(f"Converting {file}", file=sys.stderr)
                data, own = read_arrays(file, ["data", "labels"])
                fits = data.dtype == np.uint8 and data.shape == (own.size, _PIXELS)
                if not (fits and own.size and own.dtype.kind in "iu" and own.min() >= 1):
                    raise ClbenchError(
                        f"{file} must hold N x {_PIXELS} bytes, and N labels from 1."
                    )
                data = np.ascontiguousarray(data)
                output.write(data.data)
                digest.update(data.data)
                labels += own.ravel().tolist()
                del data
    except BaseException as error:
        target.unlink(missing_ok=True)
        if isinstance(error, OSError):
            raise ClbenchError(f"Can't write {target}: {error.strerror}.") from None
        raise
    digest.update(json.dumps(labels).encode())
    return {"labels": labels, "digest": digest.hexdigest()[:16]}
