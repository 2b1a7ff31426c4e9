"""Find the data behind tasks, whoever built them, and keep one copy of it for a whole stack."""

import gc
from collections.abc import Iterator
from types import FunctionType, ModuleType

import torch
from torch import Tensor

from clbench.core.classification import Examples


class SharedData:
    """Only the rows of `Examples` are shared. A task may write to any other tensor."""

    def __init__(self) -> None:
        self.rows: list[Tensor] = []

    def adopt(self, tasks: object) -> int:
        """Point rows that are already held at that copy, and return the bytes now shared."""
        before, held = bytes_of(tasks), list(self.rows)
        for x in {id(found.x): found.x for found in _within(tasks, Examples)}.values():
            twin = next((other for other in held if _equal(x, other)), None)
            if twin is None:
                self.rows.append(x)
            else:
                x.data = twin
        return before - (bytes_of([tasks, held]) - bytes_of(held))


def bytes_of(tasks: object) -> int:
    storages = (t.untyped_storage() for t in _within(tasks, Tensor) if t.layout == torch.strided)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _equal(one: Tensor, other: Tensor) -> bool:
    layouts = [(x.shape, x.stride(), x.dtype, x.device) for x in (one, other)]
    return layouts[0] == layouts[1] and torch.equal(one, other)


def _within[T](root: object, kind: type[T]) -> Iterator[T]:
    """Yield the instances of `kind` that `root` holds, short of following it into modules."""
    seen, waiting = set(), [root]
    while waiting:
        item = waiting.pop()
        if id(item) in seen or isinstance(item, type | ModuleType):
            continue
        seen.add(id(item))
        if isinstance(item, kind):
            yield item
        elif isinstance(item, FunctionType):
            waiting += [*(item.__closure__ or ()), *(item.__defaults__ or ())]
        else:
            waiting += gc.get_referents(item)
