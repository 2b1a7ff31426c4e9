"""What `l2p` and `lora` share: finding the frozen vision transformer that they work through."""

from typing import Any

from clbench import Refused, Run

NEEDS_IMAGES = {"cache_features": False}


def frozen_transformers(run: Run) -> list[Any]:
    """Return the parts of the network that are laid out as timm's `VisionTransformer`."""
    found = [
        part
        for part in run.model.network.modules()
        if all(getattr(part, name, None) is not None for name in ("cls_token", "blocks", "norm"))
    ]
    if not found or any(part.get_parameter("cls_token").requires_grad for part in found):
        raise Refused(
            "it needs a frozen vision transformer with a class token in the network, such as "
            "--set backbone=timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
        )
    return found
