"""Leave out of checkpoints the frozen weights that a network comes with, such as a backbone's."""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor, nn

from clbench.core.data import fingerprint
from clbench.errors import ClbenchError
from clbench.runs.snapshot import Snapshot

_FEWEST_VALUES = 1024
_SAME_AS = " is "
# Resampled position embeddings may round differently on another machine.
_TOLERANCE = 1e-5


def frozen_in(network: nn.Module) -> set[nn.Parameter]:
    return {p for p in network.parameters() if not p.requires_grad and p.numel() >= _FEWEST_VALUES}


class FrozenWeights:
    """They are known by content: a teacher's copy is left out too, and a changed weight is kept."""

    def __init__(self, model: nn.Module, frozen: Collection[nn.Parameter]) -> None:
        self.model = model
        self.names = {fingerprint(p): name for name, p in model.named_parameters() if p in frozen}
        self.kinds = {(p.shape, p.dtype) for p in frozen}

    def left_out(self, saved: Snapshot) -> Snapshot:
        """Put a name and a checksum in the place of each."""
        tensors: dict[str, Tensor] = {}
        for key, tensor in saved.tensors.items():
            name = (tensor.shape, tensor.dtype) in self.kinds and self.names.get(
                fingerprint(tensor)
            )
            tensors |= {f"{key}{_SAME_AS}{name}": _checksum(tensor)} if name else {key: tensor}
        return replace(saved, tensors=tensors)

    def put_back(self, saved: Snapshot) -> Snapshot:
        """Take them from the model, which must only have been set up."""
        tensors, own = {}, dict(self.model.named_parameters())
        for entry, tensor in saved.tensors.items():
            key, _, name = entry.partition(_SAME_AS)
            if name and not (
                name in own and torch.allclose(_checksum(own[name]), tensor, _TOLERANCE, 0)
            ):
                raise ClbenchError(
                    f"The frozen weights {name} aren't those that this run was trained on, and it "
                    "didn't store them. Give it the network that it had."
                )
            tensors[key] = own[name].detach() if name else tensor
        return replace(saved, tensors=tensors)


def _checksum(weights: Tensor) -> Tensor:
    return torch.stack(
        [part.abs().sum() for part in weights.detach().double().flatten().chunk(8)]
    ).cpu()
