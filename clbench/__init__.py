"""A continual-learning benchmark harness. These names are its public interface.

They load on first use, so that `clbench --help` and `clbench.load` need no PyTorch.
"""

import os

import lazy_loader

# By default an idle OpenMP thread spins for so long that two processes starve each other.
# OpenMP reads this once, when PyTorch is first imported.
os.environ.setdefault("GOMP_SPINCOUNT", "200")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
