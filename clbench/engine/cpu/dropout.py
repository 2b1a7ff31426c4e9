"""Dropout whose mask is a hash of a counter. PyTorch's own costs as much as a matrix product."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clbench.engine.cpu.jit import Array, kernel
from clbench.engine.cpu.team import on_threads, share, threads_for


def cheap_dropout(layer: nn.Dropout, x: Tensor) -> Tensor:
    if not layer.training or layer.p in (0, 1):
        return nn.Dropout.forward(layer, x)
    mask = torch.empty_like(x)
    offset, key = torch.randint(2**32, (2,)).tolist()
    memory = mask.as_strided((mask.numel(),), (1,)).numpy()
    threshold, scale = np.uint32(layer.p * 2**32), memory.dtype.type(1 / (1 - layer.p))
    arguments = memory, np.uint32(offset), np.uint32(key), threshold, scale
    _fill_mask(threads_for(len(memory)), arguments)
    return x * mask


@kernel
def _fill_mask(threads: int, arguments: tuple[Any, ...]) -> None:
    on_threads(_fill_part, threads, arguments)


@kernel
def _fill_part(
    thread: int,
    threads: int,
    mask: Array,
    offset: np.uint32,
    key: np.uint32,
    threshold: np.uint32,
    scale: np.floating,
) -> None:
    # The constants are those of MurmurHash3's finaliser. The key enters between its two rounds,
    # so that masks with overlapping counters are unrelated.
    u32 = np.uint32
    first, last = share(thread, threads, len(mask))
    for i in range(first, last):
        bits = u32(u32(i) + offset)
        bits = u32(u32(bits ^ (bits >> u32(16))) * u32(0x85EBCA6B))
        bits = u32(bits ^ key)
        bits = u32(u32(bits ^ (bits >> u32(13))) * u32(0xC2B2AE35))
        bits = u32(bits ^ (bits >> u32(16)))
        mask[i] = scale if bits >= threshold else 0
