"""Save and restore the middle of a phase."""

import torch
from torch import Tensor

from clbench.engine.recording import Recording, State
from clbench.engine.update import Update

_RECORDED = "recorded"


def global_generators(device: torch.device) -> dict[str, torch.Generator]:
    if device.type != "cuda":
        return {"global": torch.default_generator}
    index = torch.cuda.current_device() if device.index is None else device.index
    return {"global": torch.default_generator, "gpu": torch.cuda.default_generators[index]}


def state_of(
    update: Update, batches: torch.Generator, recording: Recording | None, *, frozen_too: bool
) -> dict[str, State]:
    """Return all that steps change. What a strategy's code changes, only its recording knows."""
    named: dict[str, State] = {**update.view.model.state_dict(), **update.running_sums()}
    for name, parameter in () if frozen_too else update.view.model.named_parameters():
        if not parameter.requires_grad:
            named.pop(name, None)
    held = {
        part.untyped_storage().data_ptr() for part in named.values() if isinstance(part, Tensor)
    }
    written = [p for n, p in recording.state.items() if n in recording.written] if recording else []
    others = [
        p
        for p in written
        if not isinstance(p, Tensor) or p.untyped_storage().data_ptr() not in held
    ]
    # Each engine numbers its slots otherwise, but meets these in the same order.
    named |= {f"{_RECORDED} {place}": part for place, part in enumerate(others)}
    return named | {"batches": batches} | global_generators(batches.device)


def saved(state: dict[str, State], steps: int, rate: float) -> dict[str, Tensor]:
    tensors = {name: p if isinstance(p, Tensor) else p.get_state() for name, p in state.items()}
    return tensors | {"progress": torch.tensor([steps, rate], dtype=torch.float64)}


def restore(state: dict[str, State], tensors: dict[str, Tensor]) -> tuple[int, float] | None:
    """Return the steps done and the rate that they left, unless another engine saved it."""
    if any(name.startswith(_RECORDED) for name in state.keys() ^ tensors.keys()):
        return None
    for name, part in state.items():
        if isinstance(part, Tensor) and (name not in tensors or tensors[name].shape != part.shape):
            return None
    for name, part in state.items():
        if isinstance(part, Tensor):
            part.copy_(tensors[name])
        # A generator of another device has another size, and starts afresh.
        elif name in tensors and tensors[name].shape == part.get_state().shape:
            part.set_state(tensors[name])
    steps, rate = tensors["progress"].tolist()
    return int(steps), rate
