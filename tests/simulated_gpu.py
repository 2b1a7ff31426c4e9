"""The engine's GPU paths, on a CPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from clbench.engine import plain
from clbench.engine.cuda.proven import Proven
from clbench.engine.hardware import Hardware

aten = torch.ops.aten
NEEDS_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def waits(operation, args):
    if operation is aten.index.Tensor:  # Only a mask gives a shape that depends on values.
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool(NEEDS_THE_HOST & set(operation.tags))


class Graph(TorchDispatchMode):
    """Like a CUDA graph: the same operations again, on the same memory, and none of the Python."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if waits(operation, args) or operation is aten.lift_fresh.default:
            raise RuntimeError(f"{operation} needs the host, so the step can't be captured")
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view:
            self.operations.append((operation, args, kwargs or {}, result))
        return result

    def replay(self):
        for operation, args, kwargs, result in self.operations:
            again = operation(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


def captured(function, generators):
    with torch.random.fork_rng([]):
        function()
        with Graph() as graph:
            result = function()
    return lambda: graph.replay() or result


def simulated_gpu(update=plain.update, drop=plain.drop, graph=captured):
    kernels = Proven(update, plain.update, plain.UPDATED), Proven(drop, plain.drop)
    return Hardware(*kernels, 2**24, graph)
