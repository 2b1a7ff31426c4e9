"""Help for scenarios that read data: checked downloads, and fingerprints."""

import hashlib
import http.client
import shutil
import sys
import tempfile
import urllib.request
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from clbench.errors import MissingData

_TIMEOUT_SECONDS = 20


def fingerprint(*tensors: Tensor) -> str:
    """Return a digest of the tensors' shapes and contents."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(str(tuple(tensor.shape)).encode())
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def download(urls: Sequence[str], md5: str, target: Path) -> None:
    """Fetch a file from the first mirror whose copy has the checksum. Leave nothing partial."""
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
