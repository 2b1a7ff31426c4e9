"""Random streams, each derived from (seed, purpose, index) and from nothing drawn before it."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch


@dataclass(frozen=True)
class Streams:
    """The source of all of a run's randomness."""

    seed: int
    device: torch.device

    def number(self, purpose: str, index: int = 0) -> int:
        """Return a 32-bit seed, for libraries that take one."""
        digest = hashlib.sha256(f"{self.seed}/{purpose}/{index}".encode()).digest()
        return int.from_bytes(digest[:4], "little")

    def host(self, purpose: str, index: int = 0) -> torch.Generator:
        """Return a CPU generator, for what must be equal on every device: tasks and gates."""
        return torch.Generator().manual_seed(self.number(purpose, index))

    def on_device(self, purpose: str, index: int = 0) -> torch.Generator:
        """Return a generator on the run's device, for batches."""
        return torch.Generator(self.device).manual_seed(self.number(purpose, index))

    @contextmanager
    def globally(self, purpose: str, index: int = 0) -> Iterator[None]:
        """Seed the global generators of PyTorch, NumPy and Python, and restore them afterwards."""
        seed = self.number(purpose, index)
        python_state, numpy_state = random.getstate(), np.random.get_state()
        gpus = [self.device] if self.device.type == "cuda" else []
        with torch.random.fork_rng(gpus):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                with torch.cuda.device(gpu):
                    torch.cuda.manual_seed(seed)
            try:
                yield
            finally:
                random.setstate(python_state)
                np.random.set_state(numpy_state)
