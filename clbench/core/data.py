"""Help for scenarios that read data: checked downloads, and fingerprints."""

import hashlib
import http.client
import os
import shutil
import sys
import tempfile
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import platformdirs
import torch
from torch import Tensor

from clbench.errors import MissingData
from clbench.files import unwritable

_TIMEOUT_SECONDS = 20
_may_download = ContextVar("may_download", default=True)


def fingerprint(*tensors: Tensor) -> str:
    """Return a digest of the tensors' shapes and contents."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(str(tuple(tensor.shape)).encode())
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def cache_dir(data_dir: Path) -> Path:
    """Return a folder for files derived from data: beside it, unless that is read-only."""
    read_only = data_dir.exists() and not os.access(data_dir, os.W_OK)
    folder = (Path(platformdirs.user_cache_dir("clbench")) if read_only else data_dir) / "derived"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unwritable(folder, error) from None
    return folder


@contextmanager
def without_downloads() -> Iterator[None]:
    token = _may_download.set(False)
    try:
        yield
    finally:
        _may_download.reset(token)


def is_dry_run() -> bool:
    """Whether the tasks being built are only to be counted. Then fetch and compute nothing."""
    return not _may_download.get()


def download(urls: Sequence[str], md5: str, target: Path) -> None:
    """Fetch a file from the first mirror whose copy has the checksum. Leave nothing partial.

    CLBENCH_MIRROR, a list of base addresses separated by spaces, replaces `urls`.
    """
    if is_dry_run():
        raise MissingData("a dry run downloads nothing")
    if mirrors := os.environ.get("CLBENCH_MIRROR", "").split():
        urls = [f"{mirror.rstrip('/')}/{target.name}" for mirror in mirrors]
    problem = "there is no mirror"
    for url in urls:
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=target.parent, prefix=".download") as folder:
                partial = Path(folder, target.name)
                with (
                    urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
                    partial.open("w+b") as file,
                ):
                    print(f"Downloading {url}", file=sys.stderr)
                    shutil.copyfileobj(response, file)
                    file.seek(0)
                    intact = hashlib.file_digest(file, "md5").hexdigest() == md5
                if intact:
                    partial.replace(target)
                    return
                problem = f"{url} sent a file with the wrong checksum"
        except (OSError, http.client.HTTPException) as error:
            problem = str(error)
    raise MissingData(problem)
