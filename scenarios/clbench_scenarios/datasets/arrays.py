"""Read NumPy arrays from an npz file or a pickle, without running code from either."""

import math
import pickle
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from clbench import ClbenchError, require_memory

# All that pickled arrays ask for, across NumPy's versions and pickle's protocols.
_ALLOWED = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
    ("_codecs", "encode"),
}
_DAMAGE = (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error, pickle.UnpicklingError)


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.")
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(
                f"it asks for {module}.{name}, and only arrays are allowed"
            )
        return super().find_class(module, name)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as problem:
        raise ClbenchError(f"Can't read {path}: {problem}.") from None


def names_in_npz(path: Path) -> list[str]:
    with _reading(path), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


def read_arrays(path: Path, names: Sequence[str]) -> list[np.ndarray]:
    """Return the named arrays, and read no others from an npz."""
    with _reading(path):
        if path.suffix.lower() == ".npz":
            _require(path, names, names_in_npz(path))
            with zipfile.ZipFile(path) as archive:
                return [_read_npy(archive.open(f"{n}.npy"), f"{path}'s array {n}") for n in names]
        with path.open("rb") as file:
            found = _ArraysOnly(file, encoding="latin1").load()
    _require(path, names, list(found) if isinstance(found, dict) else [])
    return [np.asarray(found[name]) for name in names]


def _require(path: Path, names: Sequence[str], held: list[Any]) -> None:
    if missing := [name for name in names if name not in held]:
        raise ClbenchError(f"{path} has no {missing[0]}. It holds: {', '.join(map(str, held))}.")


def _read_npy(file: IO[bytes], what: str) -> np.ndarray:
    npy = np.lib.format
    old = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    require_memory(math.prod(shape) * dtype.itemsize, what)
    if dtype.hasobject:  # pandas gives text labels as objects, which NumPy pickles.
        return np.asarray(_ArraysOnly(file).load())
    file.seek(0)
    return npy.read_array(file)
