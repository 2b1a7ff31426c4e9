"""Triton's kernels, each tried against plain PyTorch before it is trusted."""

from collections import Counter
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from clbench.engine import plain
from clbench.engine.proof import agrees, clone, failure
from clbench.engine.recorder import Kernel
from clbench.engine.recording import flattened

_TRIALS = 3
_TOLERANCE = 1e-3


class Proven(Kernel):
    """The first calls with each form of arguments also run the reference, and compare.

    After any error or difference, which may be that Triton is missing, it is the reference.
    """

    def __init__(
        self, fast: Callable[..., Any], reference: Callable[..., Any], writes: Sequence[int] = ()
    ) -> None:
        super().__init__(self._run, writes)
        self.fast, self.reference, self.__name__ = fast, reference, reference.__name__
        self.trials: Counter[object] = Counter()

    def _run(self, *args: Any) -> Any:
        form = tuple((a.shape, a.dtype) if isinstance(a, Tensor) else a for a in flattened(args))
        if not self.failure and self.trials[form] < _TRIALS:
            self.trials[form] += 1
            self.failure = self._trial(tree_map_only(Tensor, Tensor.detach, args))
        return (self.reference if self.failure else self.fast)(*args)

    def _trial(self, args: tuple[Any, ...]) -> str | None:
        def outcome(function: Callable[..., Any]) -> list[Any]:
            given = [tree_map_only(Tensor, clone, a) for a in args]
            return _tensors([function(*given) or (), [given[place] for place in self.writes]])

        try:
            expected = outcome(self.reference)
            starts: list[Any] = _tensors([args[place] for place in self.writes])
            starts[:0] = [0] * (len(expected) - len(starts))
            triples = zip(outcome(self.fast), expected, starts, strict=True)
            if not all(agrees(*triple, _TOLERANCE) for triple in triples):
                raise RuntimeError(f"its {self.__name__} differs from the reference's")
        except Exception as error:
            return failure(error)
        return None


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in flattened(tree) if isinstance(leaf, Tensor)]


def proven_kernels() -> tuple[Kernel, Kernel]:
    """Return the update and dropout."""

    def in_triton(name: str) -> Callable[..., Any]:
        return lambda *args: getattr(import_module("clbench.engine.cuda.kernels"), name)(*args)

    return (
        Proven(in_triton("update"), plain.update, plain.UPDATED),
        Proven(in_triton("drop"), plain.drop),
    )
