"""The checkpoint file: safetensors, with everything that isn't a tensor as JSON in its header."""

import json
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from clbench.errors import ClbenchError
from clbench.files import write_atomically
from clbench.runs.snapshot import Snapshot

NAME = "checkpoint.safetensors"
FORMAT = 1

_PHASE = "checkpoint-task"


def model_name(visits: int) -> str:
    """A kept model is a last checkpoint that also holds the last phase's displacement."""
    return f"model-{visits}.safetensors"


def write(path: Path, learner: Snapshot, history: dict[str, Any]) -> None:
    tensors = {
        key: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, tensor in learner.tensors.items()
    }
    header = json.dumps({"format": FORMAT, "learner": learner.tree, "history": history})
    write_atomically(path, safetensors.torch.save(tensors, {"clbench": header}))


def read(path: Path) -> tuple[Snapshot, dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["clbench"])
        tensors = safetensors.torch.load_file(path)
    except (safetensors.SafetensorError, OSError, KeyError, ValueError) as error:
        raise ClbenchError(
            f"The checkpoint {path} is damaged ({error}). Delete it to start this run again."
        ) from None
    if header["format"] > FORMAT:
        raise ClbenchError(f"{path} is from a newer clbench. Upgrade to resume it.")
    return Snapshot(header["learner"], tensors), header["history"]


class PhaseFile:
    """The middle of a phase. A resume repeats the visit's hooks, and skips the steps saved here."""

    def __init__(
        self, folder: Path, visit: int, phase: int, every: int, curves: list[dict[str, Any]]
    ) -> None:
        self.path = folder / f"{_PHASE}{visit + 1}-{phase + 1}.safetensors"
        self.every, self.curves = every, curves

    def get(self) -> dict[str, Tensor] | None:
        if not self.path.exists():
            return None
        saved, history = read(self.path)
        self.curves[:] = history["curves"]
        return saved.tensors

    def put(self, state: dict[str, Tensor]) -> None:
        write(self.path, Snapshot(None, state), {"curves": self.curves})


def remove_phase_files(folder: Path) -> None:
    for path in folder.glob(f"{_PHASE}*"):
        path.unlink()
