"""What scenarios on stored examples share."""

import torch

from clbench import Examples, fingerprint


def on_device(
    train: Examples, scored: Examples, device: torch.device
) -> tuple[Examples, Examples, str]:
    """Return both splits on the device, and their fingerprint."""
    digest = fingerprint(*(t for split in (train, scored) for t in (split.x, split.labels)))
    return train.to(device), scored.to(device), digest
