"""List the images in `<class>/` folders."""

import mimetypes
import sys
from collections import Counter
from pathlib import Path

from clbench import ClbenchError
from clbench_scenarios.datasets.images import is_image

_UNLISTED_IMAGE_SUFFIXES = (".avif", ".dcm", ".heic", ".heif", ".jfif", ".webp")
_CLUTTER = ("thumbs.db", "desktop.ini")


def visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _shown(path.name))


def list_images(folder: Path) -> tuple[list[Path], list[str]]:
    """Return the files and their classes. One that claims to be an image must later read as one."""
    files: list[Path] = []
    classes: list[str] = []
    others = [path for path in visible(folder) if not path.is_dir()]
    for own in filter(Path.is_dir, visible(folder)):
        before = len(files)
        for path in sorted(own.rglob("*")):
            if not path.is_dir() and all(map(_shown, path.relative_to(own).parts)):
                (files if _named_as_image(path) or is_image(path) else others).append(path)
        if len(files) == before:
            raise ClbenchError(f"The class folder {own} holds no image of a known type.")
        classes += [own.name] * (len(files) - before)
    if not files:
        raise ClbenchError(f"{folder} holds no images in folders named after their classes.")
    if others:
        kinds = Counter(path.suffix for path in others).most_common(5)
        print(
            f"Passed over {len(others):,} of {len(others) + len(files):,} files in "
            f"{str(folder)!r}, as they aren't images in a class folder: {dict(kinds)}",
            file=sys.stderr,
        )
    return files, classes


def _shown(name: str) -> bool:
    return not name.startswith((".", "__MACOSX")) and name.lower() not in _CLUTTER


def _named_as_image(path: Path) -> bool:
    suffix = path.suffix.lower()
    listed = mimetypes.types_map.get(suffix, "").startswith("image/")
    return listed or suffix in _UNLISTED_IMAGE_SUFFIXES
