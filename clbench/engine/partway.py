"""Save and restore the middle of a phase."""

import torch
from torch import Tensor

from clbench.engine.update import Update
from clbench.engine.work import Work


class Partway:
    def __init__(self, work: Work, update: Update) -> None:
        self.work, self.update, device = work, update, work.streams.device
        self.generators = {"batches": work.batches, "global": torch.default_generator}
        if device.type == "cuda":
            index = torch.cuda.current_device() if device.index is None else device.index
            self.generators["gpu"] = torch.cuda.default_generators[index]

    def _tensors(self) -> dict[str, Tensor]:
        return self.update.view.model.state_dict() | self.update.running_sums()

    def resume(self) -> tuple[int, float]:
        """Return how many steps are already done, and the rate that they left."""
        if not (saved := self.work.shelf and self.work.shelf.get()):
            return 0, 1.0
        tensors = self._tensors()
        if any(name not in saved or saved[name].shape != t.shape for name, t in tensors.items()):
            return 0, 1.0  # Another engine saved it, so the phase starts again.
        for name, tensor in tensors.items():
            tensor.copy_(saved[name])
        for name, generator in self.generators.items():
            # A generator of another device has another size, and starts afresh.
            if name in saved and saved[name].shape == generator.get_state().shape:
                generator.set_state(saved[name])
        steps, rate = saved["progress"].tolist()
        self.update.state.steps += int(steps)
        return int(steps), rate

    def save_if_due(self, steps: int, rate: float) -> None:
        shelf = self.work.shelf
        if shelf and (steps % shelf.every == 0 or steps == self.work.phase.steps > shelf.every):
            states = {name: generator.get_state() for name, generator in self.generators.items()}
            progress = torch.tensor([steps, rate], dtype=torch.float64)
            shelf.put(self._tensors() | states | {"progress": progress})
