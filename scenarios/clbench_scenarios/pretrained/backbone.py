"""A timm model without its classifier, behind the preprocessing that it was trained with."""

from functools import lru_cache
from typing import Any, Literal

import torch
from torch import Tensor, nn

from clbench import ClbenchError, Streams
from clbench_scenarios.pretrained.hub import ModelFiles

Preprocessing = Literal["model", "resize", "none"]


@lru_cache(maxsize=1)
def load_backbone(files: ModelFiles, size: int, preprocessing: Preprocessing) -> nn.Sequential:
    """It is shared, so change only a copy. A transformer's positions are resampled to `size`."""
    import timm  # Slow to import, and cached features don't need it.

    source = f"local-dir:{files.folder}"
    try:
        fixed = timm.get_pretrained_cfg_value(files.name.partition(".")[0], "fixed_input_size")
        sized: dict[str, Any] = {"img_size": size} if size and fixed else {}
        with Streams(0, torch.device("cpu")).globally("backbone"):  # Leave the run's draws alone.
            model = timm.create_model(source, pretrained=True, num_classes=0, **sized)
    except Exception as problem:
        cause = str(problem).strip().partition("\n")[0]
        raise ClbenchError(f"Can't load the backbone in {files.folder}: {cause}") from None
    vars(model)["static"] = "timm"
    first = nn.Identity() if preprocessing == "none" else Preprocess(model, size, preprocessing)
    return nn.Sequential(first, model).to(memory_format=torch.channels_last).eval()


class Preprocess(nn.Module):
    """From a batch of images with pixels in [0, 1] to a backbone's inputs."""

    static = True
    mean: Tensor
    std: Tensor

    def __init__(self, backbone: nn.Module, size: int, kind: Preprocessing) -> None:
        from timm.data.config import resolve_model_data_config
        from timm.data.transforms_factory import create_transform

        super().__init__()
        config = resolve_model_data_config(backbone)
        self.channels = config["input_size"][0]
        if size:
            config["input_size"] = (self.channels, size, size)
        if kind == "resize":
            config |= {"crop_pct": 1.0, "interpolation": "bicubic", "mean": [0.0], "std": [1.0]}
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(config[name]).view(-1, 1, 1), persistent=False)
        self.resize = create_transform(**config, normalize=False)

    def forward(self, x: Tensor) -> Tensor:
        # Bicubic interpolation overshoots, where an image's bytes would saturate.
        x = self.resize(x).clamp(0, 1).expand(-1, self.channels, -1, -1)
        return ((x - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
