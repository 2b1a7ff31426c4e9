"""Images in `<split>/<class>/` folders, in whatever modes and sizes they come."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from clbench import ClbenchError

LONGEST_DEFAULT_SIDE = 128

_GREY_MODES = ("1", "L", "I", "F")
_SUFFIXES = {
    ".avif",
    ".bmp",
    ".gif",
    ".jpeg",
    ".jpg",
    ".jfif",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}


def read_folders(root: Path, splits: list[str], side: int) -> list[tuple[np.ndarray, list[str]]]:
    """Return (images, class names) for each split. The first split sets the size and colour."""
    listed = [_list(root, split) for split in splits]
    sizes, grey = Counter[tuple[int, int]](), True
    unbounded: dict[bool, Path] = {}
    for path, _ in listed[0]:
        with _opened(path) as image:
            sizes[image.size] += 1
            grey &= image.mode.startswith(_GREY_MODES)
            unbounded.setdefault(image.mode in ("I", "F"), path)
    if len(unbounded) > 1:
        raise ClbenchError(f"{unbounded[True]} has 32-bit pixels, and {unbounded[False]} doesn't.")
    width, height = sizes.most_common(1)[0][0]
    shrink = min(1, LONGEST_DEFAULT_SIDE / max(width, height))
    size = (side, side) if side else (max(1, round(width * shrink)), max(1, round(height * shrink)))
    return [
        (np.stack([_pixels(path, size, grey) for path, _ in files]), [name for _, name in files])
        for files in listed
    ]


def _visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


def _list(root: Path, split: str) -> list[tuple[Path, str]]:
    folder = next((p for p in root.iterdir() if p.is_dir() and p.name.lower() == split), None)
    if folder is None:
        raise ClbenchError(
            f"{root} has no {split} folder. It needs train/<class>/ and test/<class>/."
        )
    files = [
        (path, own.name)
        for own in sorted(folder.iterdir())
        if own.is_dir() and _visible(own.name)
        for path in sorted(own.rglob("*"))
        if path.suffix.lower() in _SUFFIXES and all(map(_visible, path.relative_to(own).parts))
    ]
    for own in sorted(folder.iterdir()):
        if own.is_dir() and _visible(own.name) and own.name not in {name for _, name in files}:
            raise ClbenchError(f"The class folder {own} holds no image of a known type.")
    if not files:
        raise ClbenchError(f"{folder} holds no images in folders named after their classes.")
    return files


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as problem:
        raise ClbenchError(f"Can't read the image {path}: {problem}.") from None


def _pixels(path: Path, size: tuple[int, int], grey: bool) -> np.ndarray:
    """Return (channels, height, width) pixels: upright, and on white where transparent."""
    with _opened(path) as stored:
        image = ImageOps.exif_transpose(stored) or stored
        if image.mode.startswith(("I", "F")):  # Converting to bytes would clip or flatten these.
            deep = np.asarray(image, np.float32) / (257 if "16" in image.mode else 1)
            pixels = np.asarray(Image.fromarray(deep).resize(size))
            return np.stack([pixels] * (1 if grey else 3))
        flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        pixels = np.asarray(flat.convert("L" if grey else "RGB").resize(size))
    return pixels[None] if grey else pixels.transpose(2, 0, 1)
