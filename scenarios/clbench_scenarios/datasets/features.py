"""A frozen network's features, computed once and kept on disk for every seed and method."""

import io
import shutil
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from clbench import fingerprint, locked, write_atomically

_BLOCK = 256
_SHARE_OF_FREE_DISK = 0.1


@dataclass(frozen=True)
class FeatureCache:
    """Each block of images is a file, so a stopped pass resumes and a damaged one is redone."""

    folder: Path
    """Its name must digest the weights, the preprocessing and the images."""
    images: int
    compute: Callable[[Tensor], Tensor]
    """From images' numbers to their features."""

    def read(self, numbers: Tensor) -> Tensor:
        """Return these images' features, on the CPU."""
        blocks = numbers.cpu().split(_BLOCK)
        with locked(self.folder.with_suffix(".lock")):
            found = [self._stored(block) for block in blocks]
            done = sum(len(features) for features in found if features is not None)
            if done < len(numbers):
                with tqdm(
                    desc="Computing features",
                    total=len(numbers),
                    initial=done,
                    delay=1,
                    mininterval=2,
                ) as bar:
                    for place, block in enumerate(blocks):
                        if found[place] is None:
                            found[place] = self._computed(block)
                            bar.update(len(block))
        return torch.cat([features for features in found if features is not None])

    def _path(self, block: Tensor) -> Path:
        return self.folder / f"{fingerprint(block)}.npz"

    def _stored(self, block: Tensor) -> Tensor | None:
        try:  # A zip file checks its content as it is read.
            with zipfile.ZipFile(self._path(block)) as archive:
                return torch.from_numpy(np.load(io.BytesIO(archive.read("features.npy"))))
        except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile):
            return None

    def _computed(self, block: Tensor) -> Tensor:
        with torch.no_grad():
            features = self.compute(block).cpu().contiguous()
        room = _SHARE_OF_FREE_DISK * shutil.disk_usage(self.folder.parent).free
        if self.images * features[0].nbytes < room:
            np.savez(file := io.BytesIO(), features=features.numpy())
            write_atomically(self._path(block), file.getvalue())
        return features
