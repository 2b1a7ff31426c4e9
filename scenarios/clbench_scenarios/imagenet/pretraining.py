"""Pretrain the trunk once, resumably, and keep its weights."""

import pickle
import re
from collections.abc import Callable
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn
from tqdm import tqdm

from clbench import Adam, ClbenchError, Context, Examples, Streams, locked, write_atomically
from clbench_scenarios.imagenet.trunk import DROPOUT, OnTrunk, new_trunk

_HIDDEN = 2000
# The textbook's, as the authors have it here. A frozen clock's long first steps kill the trunk.
_OPTIMIZER = Adam(0.001)
_STEPS_BETWEEN_SAVES = 100


def load_trunk(path: Path) -> nn.Sequential:
    """Read a safetensors or PyTorch file with each convolution's weight and bias."""
    trunk = new_trunk()
    try:
        if path.suffix == ".safetensors":
            weights = safetensors.torch.load_file(path)
        else:
            weights = torch.load(path, "cpu", weights_only=True)
        own = {name: tensor.ndim for name, tensor in trunk.state_dict().items()}
        # Under any names, the numbers in them give the layers' order.
        given = sorted(weights, key=lambda name: [int(n) for n in re.findall(r"\d+", name)])
        ours, theirs = (
            sorted(own, key=own.__getitem__),
            sorted(given, key=lambda n: weights[n].ndim),
        )
        trunk.load_state_dict({a: weights[b] for a, b in zip(ours, theirs, strict=True)})
    except OSError as problem:
        raise ClbenchError(f"Can't read {path}: {problem}") from None
    except (
        TypeError,
        EOFError,
        RuntimeError,
        ValueError,
        AttributeError,
        pickle.UnpicklingError,
        safetensors.SafetensorError,
    ):
        shapes = ", ".join(f"{k} {tuple(v.shape)}" for k, v in trunk.state_dict().items())
        raise ClbenchError(f"{path} doesn't hold just the trunk's tensors: {shapes}.") from None
    return trunk.requires_grad_(False)


def pretrained_trunk(
    path: Path, examples: Callable[[], Examples], steps: int, batch_size: int, device: torch.device
) -> nn.Sequential:
    """Return the trunk stored at `path`, after training it if it isn't there."""
    with locked(path.with_suffix(".lock")):
        if not path.exists():
            progress = path.with_suffix(".resume")
            trunk = _train(examples(), steps, batch_size, Streams(0, device), progress)
            write_atomically(path, _serialised(trunk.state_dict()))
            progress.unlink(missing_ok=True)
    return load_trunk(path)


def _train(data: Examples, steps: int, batch_size: int, streams: Streams, saved: Path) -> nn.Module:
    with streams.globally("trunk"):
        first, second = new_trunk()
        top = OnTrunk([second], _HIDDEN, int(data.labels.max()) + 1, DROPOUT)
    parameters = list(nn.ModuleList([first, top]).to(streams.device).parameters())
    moments = [[torch.zeros_like(p), torch.zeros_like(p)] for p in parameters]
    done = torch.tensor(0)
    tensors = [done, *parameters, *(moment for pair in moments for moment in pair)]
    state = {str(number): tensor.detach() for number, tensor in enumerate(tensors)}
    for name, tensor in safetensors.torch.load_file(saved).items() if saved.exists() else ():
        state[name].copy_(tensor)

    for step in tqdm(
        range(int(done), steps), "Pretraining the trunk", steps, initial=int(done), mininterval=2
    ):
        with streams.globally("trunk steps", step):
            drawn = torch.randint(len(data), (batch_size,))
            x = data.x[data.rows[drawn]].to(streams.device, memory_format=torch.channels_last) / 255
            outputs = top(first(x), Context())
        loss = nn.functional.cross_entropy(outputs, data.labels[drawn].to(streams.device))
        for p, g, own in zip(
            parameters, torch.autograd.grad(loss, parameters), moments, strict=True
        ):
            p.detach().add_(_OPTIMIZER.change(p, g, own, step + 1))
        if done.add_(1) % _STEPS_BETWEEN_SAVES == 0:
            write_atomically(saved, _serialised(state))
    trunk = nn.Sequential(first, top.trunk[1])
    if not (trunk(data.x[data.rows[:256]].to(streams.device) / 255) > 0).any():
        raise ClbenchError("Pretraining left no unit of the trunk active. Try a larger batch.")
    return trunk


def _serialised(tensors: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save({name: t.cpu().contiguous() for name, t in tensors.items()})
