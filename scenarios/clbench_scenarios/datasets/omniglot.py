"""Omniglot (Lake, Salakhutdinov and Tenenbaum), in torchvision's layout, unzipped or not."""

import io
import random
import zipfile
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from clbench import ClbenchError, MissingData, download

MIRRORS = ["https://raw.githubusercontent.com/brendenlake/omniglot/master/python/"]
ARCHIVE_MD5 = {
    "images_background": "68d2efa1b9178cc56df9314c21c6e718",
    "images_evaluation": "6b91aef0f799c5bb55b94e3f2daec811",
}
SIZE = 28
DRAWINGS = 20
PARTS = {"train": slice(0, 12), "validation": slice(12, 16), "test": slice(16, 20)}

File = Path | zipfile.Path


@dataclass(frozen=True)
class Alphabet:
    name: str
    images: Tensor
    """Bytes, as (characters, drawings, 28, 28). Ink is bright."""


@lru_cache(maxsize=3)
def alphabets(data_dir: Path, part: Literal["train", "validation", "test"]) -> list[Alphabet]:
    """Read one part of each character's drawings. The parts are the same under every seed."""
    found = []
    for half in ARCHIVE_MD5:
        files = _files(data_dir / "omniglot-py", half)
        for name, characters in sorted(files.items()):
            images = [_read(name, c, drawings, part) for c, drawings in sorted(characters.items())]
            found.append(Alphabet(name, torch.from_numpy(np.array(images))))
    return found


def _files(folder: Path, half: str) -> dict[str, dict[str, list[File]]]:
    """Return the drawings by alphabet and character."""
    paths: dict[str, File]
    if (folder / half).is_dir():
        paths = {p.relative_to(folder).as_posix(): p for p in (folder / half).glob("*/*/*.png")}
    else:
        archive = _open(folder / f"{half}.zip")
        paths = {n: zipfile.Path(archive, n) for n in archive.namelist() if n.endswith(".png")}
    files: dict[str, dict[str, list[File]]] = {}
    for name, path in sorted(paths.items()):
        if name.startswith(half) and "/." not in name:
            alphabet, character = name.split("/")[-3:-1]
            files.setdefault(alphabet, {}).setdefault(character, []).append(path)
    if not files:
        raise ClbenchError(f"{folder / half} holds no drawings. Delete it to download them.")
    return files


def _open(archive: Path) -> zipfile.ZipFile:
    if not archive.is_file():
        try:
            download([url + archive.name for url in MIRRORS], ARCHIVE_MD5[archive.stem], archive)
        except MissingData as problem:
            raise MissingData(
                f"Omniglot is missing and can't be downloaded ({problem}). Put images_background "
                f"and images_evaluation, zipped or not, in {archive.parent}, or give --data-dir."
            ) from None
    try:
        return zipfile.ZipFile(io.BytesIO(archive.read_bytes()))
    except (OSError, zipfile.BadZipFile) as problem:
        raise ClbenchError(f"{archive} is damaged: {problem}. Delete it to download it.") from None


def _read(alphabet: str, character: str, drawings: list[File], part: str) -> list[np.ndarray]:
    if len(drawings) != DRAWINGS:
        raise ClbenchError(f"{drawings[0].parent} has {len(drawings)} drawings, not {DRAWINGS}.")
    dealer = random.Random(f"{alphabet}/{character}")
    images = []
    for path in sorted(drawings, key=lambda _: dealer.random())[PARTS[part]]:
        try:
            image = Image.open(io.BytesIO(path.read_bytes())).convert("L")
        except (OSError, zipfile.BadZipFile) as problem:
            raise ClbenchError(f"Can't read the image {path}: {problem}") from None
        images.append(255 - np.asarray(image.resize((SIZE, SIZE), Image.Resampling.BOX)))
    return images
