"""The 8 x 8 digits that scikit-learn bundles (Alpaydin and Kaynak, UCI)."""

from typing import Literal

import torch

from clbench import Examples

HELD_OUT_SHARE = 0.2


def digits(score_on: Literal["test", "validation"]) -> tuple[Examples, Examples]:
    """Return the examples to train on and to score on. Pixels run from 0 to 16."""
    from sklearn.datasets import load_digits  # Slow to import, and other scenarios don't need it.

    x, y = map(torch.from_numpy, load_digits(return_X_y=True))
    train, test = Examples.of(x.byte(), y).hold_out(HELD_OUT_SHARE)
    return train.hold_out(HELD_OUT_SHARE) if score_on == "validation" else (train, test)
