"""TF32, whose products keep 10 bits of each factor, add in float32, and run on tensor cores."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def tf32_is_allowed() -> bool:
    """This is the switch that NVIDIA's own libraries obey."""
    return os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


@contextmanager
def tf32_products() -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    matmul.allow_tf32 = True  # This sets both of PyTorch's switches, which must agree.
    try:
        yield
    finally:
        matmul.allow_tf32 = before == "tf32"
        matmul.fp32_precision = before
