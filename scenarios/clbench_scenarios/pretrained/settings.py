"""The settings that put a pretrained backbone under a scenario's network."""

import hashlib
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn

from clbench import ClbenchError, Streams, cache_dir, fingerprint, is_dry_run, option
from clbench_scenarios.custom.networks import ChosenNetwork
from clbench_scenarios.datasets.features import FeatureCache
from clbench_scenarios.datasets.labelled import Labelled
from clbench_scenarios.pretrained.backbone import Preprocessing, load_backbone
from clbench_scenarios.pretrained.hub import ModelFiles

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

    def network_for(self, sample: Tensor, outputs: int) -> nn.Module:
        if self.backbone and self.network in ("conv", "resnet18"):  # It takes their body's place.
            return replace(self, network="linear").network_for(sample, outputs)
        return super().network_for(sample, outputs)

    def on_backbone(
        self, data: Labelled, files: ModelFiles, data_dir: Path, device: torch.device
    ) -> Labelled:
        """Return the data with the backbone's features in place of the images."""
        data = self._as_pixels(data)

        @cache
        def loaded() -> nn.Module:
            with Streams(0, torch.device("cpu")).globally("backbone"):
                return load_backbone(files, self.backbone_size, self.preprocessing).to(device)

        def compute(x: Tensor, numbers: Tensor) -> Tensor:
            parts = x[numbers].to(device).split(_IMAGES_AT_ONCE)
            return torch.cat([loaded()(data.prepare(part)) for part in parts])

        def features(x: Tensor) -> Tensor:
            recipe = _VERSION, self.backbone_size, self.preprocessing, data.divisor
            key = hashlib.sha256(f"{recipe} {fingerprint(x)}".encode()).hexdigest()[:16]
            folder = cache_dir(data_dir) / f"features-{files.digest}-{key}"
            return FeatureCache(folder, len(x), partial(compute, x)).read(torch.arange(len(x)))

        return data if is_dry_run() else data.with_inputs(features)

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
