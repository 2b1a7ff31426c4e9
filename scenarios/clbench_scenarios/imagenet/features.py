"""Run the trunk's fixed stages once per image, and hold one task's results in memory."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from clbench import cache_dir, fingerprint
from clbench_scenarios.datasets.features import FeatureCache
from clbench_scenarios.datasets.imagenet32 import Images


class Features:
    """Turns image numbers into network inputs. Held-out images follow the training ones."""

    def __init__(
        self,
        train: Images,
        held_out: Images | None,
        trunk: Callable[[], nn.Sequential],
        fixed_stages: int,
        data_dir: Path,
        device: torch.device,
    ) -> None:
        self.train, self.held_out, self.data_dir, self.device = train, held_out, data_dir, device
        self._build_trunk, self.fixed_stages = trunk, fixed_stages
        self._task, self._held = -1, torch.empty(0)

    @cached_property
    def trunk(self) -> nn.Sequential:
        """Made on first use, so that listing or checking runs starts no pretraining."""
        with torch.device("cpu"), torch.enable_grad():
            return self._build_trunk().to(self.device)

    def __call__(self, task: int, own: Tensor, numbers: Tensor) -> Tensor:
        """`own` has the sorted numbers of the task's training images."""
        places = torch.searchsorted(own, numbers).clamp(max=len(own) - 1)
        # A few replayed examples of an earlier task don't displace the current one.
        if task < self._task or not torch.equal(own[places], numbers):
            return self._compute(numbers)
        if task > self._task:
            self._task, self._held = -1, torch.empty(0)  # Let go of these before allocating.
            self._task, self._held = task, self._cache.read(own).to(self.device)
        return self._held.index_select(0, places)

    @cached_property
    def _cache(self) -> FeatureCache:
        weights = fingerprint(*self.trunk[: self.fixed_stages].parameters())
        folder = cache_dir(self.data_dir) / f"features-{weights}-{self.train.digest}"
        return FeatureCache(folder, len(self.train.labels), self._compute)

    @torch.no_grad()
    def _compute(self, numbers: Tensor) -> Tensor:
        source, first = self.train, len(self.train.labels)
        if self.held_out and numbers[0] >= first:
            source, numbers = self.held_out, numbers - first
        # A lone image would take another kernel, and round differently.
        images = source.read(numbers.expand(2) if len(numbers) == 1 else numbers)
        x = images.to(self.device, memory_format=torch.channels_last) / 255
        return self.trunk[: self.fixed_stages](x)[: len(numbers)].contiguous()
