"""The checkpoint file, and when to write it.

It is safetensors. One tensor holds the rest as JSON, since the header's size is limited; the header
has only the format, the run that the file belongs to, and a checksum.
"""

import json
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from clbench.errors import ClbenchError
from clbench.files import write_atomically
from clbench.runs.history import History
from clbench.runs.snapshot import Snapshot

NAME = "checkpoint.safetensors"
FORMAT = 2

_PHASE = "checkpoint-task"
_JSON, _CELLS = "clbench/json", "clbench/cells/"
_LONGEST_CAUSE = 300
_SHARE_OF_TIME = 0.02
_UNNOTICED_SECONDS = 0.2


def model_name(visits: int) -> str:
    """A kept model is a last checkpoint that also holds the last phase's displacement."""
    return f"model-{visits}.safetensors"


def write(path: Path, learner: Snapshot, history: History | None = None, run: str = "") -> None:
    """`run` is the hash of the run that it belongs to."""
    plain, cells = (history or History()).packed()
    text = json.dumps({"learner": learner.tree, "history": plain})
    tensors = {
        key: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, tensor in learner.tensors.items()
    }
    tensors |= {_CELLS + measure: table for measure, table in cells.items()}
    tensors[_JSON] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    header = json.dumps({"format": FORMAT, "run": run, "checksum": _checksum(tensors)})
    write_atomically(path, safetensors.torch.save(tensors, {"clbench": header}))


def read(path: Path, run: str = "", untrained: Sequence[float] = ()) -> tuple[Snapshot, History]:
    """Format 1 has no checksum and names no run, so only the run's `untrained` scores tell."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            content = header = json.loads((file.metadata() or {})["clbench"])
        if header["format"] > FORMAT:
            raise ClbenchError(f"{path} is from a newer clbench. Upgrade to resume it.")
        tensors = safetensors.torch.load_file(path)
        if header["format"] == 1:
            scores = header["history"].get("untrained", {})
            is_own = all(scores.get(str(task), own) == own for task, own in enumerate(untrained))
        elif header["checksum"] == _checksum(tensors):
            is_own = header["run"] == run
            content = json.loads(tensors.pop(_JSON).numpy().tobytes())
        else:
            raise ValueError("its checksum is wrong")
        if not is_own:
            raise unusable(path, "belongs to another run")
        keys = [key for key in tensors if key.startswith(_CELLS)]
        cells = {key.removeprefix(_CELLS): tensors.pop(key) for key in keys}
        return Snapshot(content["learner"], tensors), History.unpacked(content["history"], cells)
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise unusable(path, f"is damaged ({error})") from None


@contextmanager
def fitting(path: Path) -> Iterator[None]:
    """Loading fails when today's code builds another model or other state than was saved."""
    try:
        yield
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:_LONGEST_CAUSE]
        raise ClbenchError(f"{path} doesn't fit what today's code builds ({cause}).") from None


def unusable(path: Path, problem: str) -> ClbenchError:
    return ClbenchError(
        f"{path} {problem}. Restore it from a copy, or delete it to train that part again."
    )


def _checksum(tensors: dict[str, Tensor]) -> int:
    checksum = 0
    for key, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{key} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, checksum)
    return checksum


class Pace:
    """Says after which tasks to save: as often as keeps saving to a small share of the time.

    A kill then loses little more than the task under way, or fifty times what a save takes.
    """

    _runs_at_once = 0

    def __enter__(self) -> "Pace":
        Pace._runs_at_once += 1  # The runs of a stack share their time.
        self._saved_at, self._credit = time.perf_counter(), _UNNOTICED_SECONDS
        return self

    def __exit__(self, *_: object) -> None:
        Pace._runs_at_once -= 1

    def _earned(self) -> float:
        return (time.perf_counter() - self._saved_at) * _SHARE_OF_TIME / Pace._runs_at_once

    def due(self) -> bool:
        return self._credit + self._earned() > 0

    @contextmanager
    def saving(self) -> Iterator[None]:
        credit, start = min(self._credit + self._earned(), _UNNOTICED_SECONDS), time.perf_counter()
        yield
        self._saved_at = time.perf_counter()
        self._credit = credit - (self._saved_at - start)


class PhaseFile:
    """The middle of a phase. A resume repeats the visit's hooks, and skips the steps saved here."""

    def __init__(
        self,
        folder: Path,
        run: str,
        visit: int,
        phase: int,
        every: int,
        curves: list[dict[str, Any]],
    ) -> None:
        self.path = folder / f"{_PHASE}{visit + 1}-{phase + 1}.safetensors"
        self.every, self.curves, self.run = every, curves, f"{run} {self.path.stem}"

    def get(self) -> dict[str, Tensor] | None:
        if not self.path.exists():
            return None
        saved, history = read(self.path, self.run)
        self.curves[:] = history.curves
        return saved.tensors

    def put(self, state: dict[str, Tensor]) -> None:
        write(self.path, Snapshot(None, state), History(curves=self.curves), self.run)


def exists_in(folder: Path) -> bool:
    return (folder / NAME).exists() or any(folder.glob(f"{_PHASE}*"))


def remove_phase_files(folder: Path) -> None:
    for path in folder.glob(f"{_PHASE}*"):
        path.unlink()
