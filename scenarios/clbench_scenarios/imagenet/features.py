"""Run the trunk's fixed stages once per image, and keep the results for one task at a time."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor, nn

from clbench_scenarios.datasets.imagenet32 import Images


class Features:
    """Turns image numbers into network inputs. Held-out images follow the training ones."""

    def __init__(
        self,
        train: Images,
        held_out: Images | None,
        trunk: Callable[[], nn.Sequential],
        fixed_stages: int,
        device: torch.device,
    ) -> None:
        self.train, self.held_out, self.device = train, held_out, device
        self._build_trunk, self.fixed_stages = trunk, fixed_stages
        self._owner: Tensor | None = None

    @cached_property
    def trunk(self) -> nn.Sequential:
        """Made on first use, so that listing or checking runs starts no pretraining."""
        with torch.device("cpu"), torch.enable_grad():
            return self._build_trunk().to(self.device)

    def __call__(self, own: Tensor, numbers: Tensor) -> Tensor:
        """`own` has the sorted numbers of the task's training images, which alone are kept."""
        places = torch.searchsorted(own, numbers).clamp(max=len(own) - 1)
        if not torch.equal(own[places], numbers):
            return self._compute(numbers)
        if self._owner is not own:
            shape = self._compute(numbers[:1]).shape[1:]
            self._owner, self._known = own, torch.zeros_like(own, dtype=torch.bool)
            self._kept = torch.empty(0)  # Let go of the last task's before allocating.
            self._kept = torch.empty(len(own), *shape, device=self.device)
        if len(new := places[~self._known[places]].unique()):
            self._kept[new], self._known[new] = self._compute(own[new]), True
        return self._kept.index_select(0, places)

    @torch.no_grad()
    def _compute(self, numbers: Tensor) -> Tensor:
        source, first = self.train, len(self.train.labels)
        if self.held_out and numbers[0] >= first:
            source, numbers = self.held_out, numbers - first
        # A lone image would take another kernel, and round differently.
        images = source.read(numbers.expand(2) if len(numbers) == 1 else numbers)
        x = images.to(self.device, memory_format=torch.channels_last) / 255
        return self.trunk[: self.fixed_stages](x)[: len(numbers)].contiguous()
