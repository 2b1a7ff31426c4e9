"""What a run asks of the machine. It is counted, never timed, so that choices are repeatable."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from clbench.core.model import inference
from clbench.limits import require_memory
from clbench.runs.learner import Learner
from clbench.runs.memory import capacity, training_bytes
from clbench.runs.shared_data import bytes_of

_SMALL_STEP = 2**19
"""Below so many weights and activations, waking other threads costs more than they save."""
_SMALL_STATE_BYTES = 2**26


@dataclass(frozen=True)
class Demand:
    small: bool = False
    """Whether it is fastest on one thread."""
    own_bytes: int = 0
    """For the network, its training and the strategies."""
    data_bytes: int = 0
    """For the data, which a stack holds once."""
    stackable: bool = False


def demand_of(learner: Learner) -> Demand:
    """Measure a learner that has only been set up. Refuse a batch that can't fit."""
    run, label = learner.run, learner.spec.label
    size = run.scenario.batch_size
    try:
        # A line through two tiny batches: what doesn't grow with the batch is counted once.
        two, four = _forward(learner, 2), _forward(learner, 4)
        activations, saved = (a + (b - a) * (size - 2) // 2 for a, b in zip(two, four, strict=True))
    except Exception:  # It needs its full batch, or has a fault that training will show.
        activations, saved = _SMALL_STEP, 0
    require_memory(saved, f"{label}, with batches of {size:,},", capacity(run.device))
    weights = sum(tensor.numel() for tensor in (*run.model.parameters(), *run.model.buffers()))
    trained = sum(tensor.numel() for tensor in run.model.parameters() if tensor.requires_grad)
    state = learner.kept_bytes() or 0
    return Demand(
        small=weights + activations < _SMALL_STEP and state < _SMALL_STATE_BYTES,
        own_bytes=training_bytes(weights, trained) + 2 * (saved + state),
        data_bytes=bytes_of(run.tasks),
    )


def _forward(learner: Learner, size: int) -> tuple[int, int]:
    """Return the numbers that a batch computes, and the bytes that it keeps for the gradient."""
    run, saved = learner.run, {}
    task = run.tasks[run.order[0]]

    def predict(x: Tensor) -> Tensor:
        return run.model(x, task.index)

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.nbytes
        return tensor.detach()

    with run.streams.globally("demand"), inference(run.model), torch.enable_grad():
        batch = task.sample(size, run.generator("demand"), predict)
        with torch.autograd.graph.saved_tensors_hooks(note, Tensor.detach), _Tally() as tally:
            predict(note(batch.x))
    return tally.numbers, sum(saved.values())


class _Tally(TorchFunctionMode):
    numbers = 0

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        for part in result if isinstance(result, tuple) else [result]:
            if isinstance(part, Tensor) and part._base is None and all(part is not a for a in args):
                self.numbers += part.numel()
        return result
