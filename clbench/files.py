"""Writes that leave either the old file or the new one."""

import os
import re
from pathlib import Path

from clbench.errors import ClbenchError

_LONGEST_NAME = 60


def path_safe(name: str) -> str:
    return re.sub(r"[^\w+-]+", "-", name, flags=re.ASCII)[:_LONGEST_NAME]


def write_atomically(path: Path, content: bytes | str) -> None:
    """Replace a file. Writers of the same path must hold a lock."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise unwritable(path, error) from None


def unwritable(path: Path, error: OSError) -> ClbenchError:
    return ClbenchError(
        f"Can't write {path}: {error.strerror}. Mend that, and the same command continues."
    )
