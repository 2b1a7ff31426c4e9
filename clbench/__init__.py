"""A continual-learning benchmark harness. These names are its public interface.

They load on first use, so that `clbench --help` and `clbench.load` need no PyTorch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
