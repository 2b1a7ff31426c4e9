"""The settings that put a pretrained backbone under a scenario's network."""

import copy
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn

from clbench import ClbenchError, OnBackbone, Task, cache_dir, fingerprint, is_dry_run, option
from clbench_scenarios.custom.networks import ChosenNetwork, first_inputs
from clbench_scenarios.datasets.features import FeatureCache
from clbench_scenarios.datasets.labelled import Labelled
from clbench_scenarios.pretrained.backbone import Preprocessing, load_backbone
from clbench_scenarios.pretrained.hub import ModelFiles
from clbench_scenarios.split.classes import outputs_for

# Raise it when the same weights and images would give other features.
_VERSION = 1
_IMAGES_AT_ONCE = 32


@dataclass(frozen=True, kw_only=True)
class WithBackbone(ChosenNetwork):
    """With a backbone, `network` is what stands on its features."""

    backbone: str | None = option(
        None, "A pretrained timm model: its name, or a folder.", identity=False, neutral=None
    )
    backbone_size: int = option(
        0, "The side of the backbone's inputs; 0 is the model's own.", ge=0, le=4096, neutral=0
    )
    preprocessing: Preprocessing = option(
        "model", "The model's own, only a resize, or none.", neutral="model"
    )
    cache_features: bool = option(
        True,
        "Run a frozen backbone once per image, outside the network.",
        protocol=False,
        neutral=True,
    )
    train_backbone: bool = option(False, "Train the backbone's weights too.", neutral=False)

    @property
    def backbone_in_network(self) -> bool:
        return bool(self.backbone) and (self.train_backbone or not self.cache_features)

    def build_network(self, tasks: Sequence[Task]) -> nn.Module:
        if not self.backbone_in_network:
            return super().build_network(tasks)
        with torch.device("cpu"), torch.no_grad():
            sample, backbone = first_inputs(tasks), self._loaded(vars(tasks[0])["backbone_files"])
            features = backbone.to(sample.device)(sample)
        head = self.network_for(features, outputs_for(tasks))
        return OnBackbone(backbone, head, frozen=not self.train_backbone)

    def network_for(self, sample: Tensor, outputs: int) -> nn.Module:
        if self.backbone and self.network in ("conv", "resnet18"):  # It takes their body's place.
            return replace(self, network="linear").network_for(sample, outputs)
        return super().network_for(sample, outputs)

    def for_backbone(
        self, data: Labelled, files: ModelFiles, data_dir: Path, device: torch.device
    ) -> Labelled:
        """Return the backbone's features; or, if it is in the network, the pixels that it takes."""
        data = self._as_pixels(data)
        if self.backbone_in_network or is_dry_run():
            return data
        loaded = cache(lambda: self._loaded(files).to(device))

        def compute(x: Tensor, numbers: Tensor) -> Tensor:
            parts = x[numbers].to(device).split(_IMAGES_AT_ONCE)
            return torch.cat([loaded()(data.prepare(part)) for part in parts])

        def features(x: Tensor) -> Tensor:
            recipe = _VERSION, self.backbone_size, self.preprocessing, data.divisor
            key = hashlib.sha256(f"{recipe} {fingerprint(x)}".encode()).hexdigest()[:16]
            folder = cache_dir(data_dir) / f"features-{files.digest}-{key}"
            return FeatureCache(folder, len(x), partial(compute, x)).read(torch.arange(len(x)))

        return data.with_inputs(features)

    def _loaded(self, files: ModelFiles) -> nn.Module:
        return copy.deepcopy(load_backbone(files, self.backbone_size, self.preprocessing))

    def _as_pixels(self, data: Labelled) -> Labelled:
        x = data.train.x
        if x.ndim != 4 or x.shape[1] not in (1, 3):
            raise ClbenchError(
                f"A backbone needs grey or colour images, not inputs of {tuple(x.shape[1:])}."
            )
        is_bytes = x.dtype == torch.uint8
        if is_bytes or self.preprocessing == "none":
            return replace(data, as_given=False, divisor=255 if is_bytes else 1)
        if x.min() < 0 or x.max() > 255:
            raise ClbenchError(
                f"A backbone needs pixels from 0 to 1 or to 255, and these run from {x.min():.3g} "
                f"to {x.max():.3g}. If they are prepared for it, give --set preprocessing=none."
            )
        return replace(data, as_given=False, divisor=255 if x.max() > 1 else 1)
