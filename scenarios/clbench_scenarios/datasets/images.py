"""Bring images of any modes and sizes to one array, alike from files and from datasets."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from clbench import ClbenchError, require_memory

Source = Path | Image.Image

# Not all of Pillow's: it reads PostScript by running it.
_FORMATS = "JPEG PNG AVIF BMP GIF ICO JPEG2000 PCX PPM QOI TIFF WEBP TGA"
_GREY_MODES = ("1", "L", "I", "F")
_ON_ITS_SIDE = (5, 6, 7, 8)
_UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


@dataclass(frozen=True)
class Sizing:
    side: int = 0
    """Makes every image a square. At 0 they all take the most common size, up to `longest`."""
    longest: int = 128


def stack_images(splits: Sequence[Sequence[Source]], sizing: Sizing) -> list[np.ndarray]:
    """Return (images, channels, height, width) for each split. The first sets size and colour."""
    sizes, grey = Counter[tuple[int, int]](), True
    unbounded: dict[bool, Source] = {}
    for source in splits[0]:
        with _opened(source) as image:
            turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in _ON_ITS_SIDE
            sizes[(image.height, image.width) if turned else image.size] += 1
            grey &= image.mode.startswith(_GREY_MODES)
            unbounded.setdefault(image.mode in ("I", "F"), source)
    if len(unbounded) > 1:
        raise ClbenchError(f"{unbounded[True]} has 32-bit pixels, and {unbounded[False]} doesn't.")
    width, height = sizes.most_common(1)[0][0]
    shrink = min(1, sizing.longest / max(width, height))
    width, height = (sizing.side or max(1, round(side * shrink)) for side in (width, height))
    count = sum(map(len, splits))
    require_memory(2 * count * width * height * (1 if grey else 3), f"Reading {count:,} images")
    return [np.stack([_pixels(one, (width, height), grey) for one in split]) for split in splits]


def is_image(path: Path) -> bool:
    """Tell by the content, whatever the suffix."""
    try:
        with _opened(path):
            return True
    except ClbenchError:
        return False


@cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS.split() if name in Image.OPEN]


@contextmanager
def _opened(source: Source) -> Iterator[Image.Image]:
    try:
        if isinstance(source, Image.Image):
            yield source
        else:
            with Image.open(source, formats=_formats()) as image:
                yield image
    except _UNREADABLE as problem:
        raise ClbenchError(f"Can't read the image {source}: {problem}.") from None


def _pixels(source: Source, size: tuple[int, int], grey: bool) -> np.ndarray:
    """Return (channels, height, width) pixels: upright, and on white where transparent."""
    with _opened(source) as stored:
        image = ImageOps.exif_transpose(stored) or stored
        if image.mode.startswith(("I", "F")):  # Converting to bytes would clip or flatten these.
            deep = np.asarray(image, np.float32) / (257 if "16" in image.mode else 1)
            pixels = np.asarray(Image.fromarray(deep).resize(size))
            return np.stack([pixels] * (1 if grey else 3))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        pixels = np.asarray(image.convert("L" if grey else "RGB").resize(size))
    return pixels[None] if grey else pixels.transpose(2, 0, 1)
