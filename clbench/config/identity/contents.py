"""Digests of the files that settings and code name."""

import hashlib
import os
import time
from functools import lru_cache
from pathlib import Path

# A file's times are coarse, so they vouch for it only once it has been left alone for a while.
_SETTLED_SECONDS = 3


def is_named(value: str | Path) -> bool:
    """A bare word, such as "adam", is no path even if a file has that name."""
    looks_like_one = isinstance(value, Path) or "/" in value or bool(os.path.splitext(value)[1])
    return looks_like_one and os.path.exists(os.path.expanduser(value))


def content_digest(path: Path) -> str:
    """Digest a file, or the names and contents of all that a folder holds but hidden files."""
    if not path.is_dir():
        if not path.is_file():
            return ""  # A device or a pipe, which reading would block on.
        stat = path.stat()
        settled = time.time() - stat.st_ctime > _SETTLED_SECONDS
        read = _file_digest if settled else _file_digest.__wrapped__
        return read(path.resolve(), (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    inside = sorted(own for own in path.iterdir() if not own.name.startswith((".", "__pycache__")))
    entries = [(own.name, content_digest(own)) for own in inside]
    return hashlib.sha256(repr(entries).encode()).hexdigest()


def harness_digest() -> str:
    return content_digest(Path(__file__).parents[2])[:12]


@lru_cache(100_000)
def _file_digest(path: Path, version: object) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
