"""Run a recording's operations again, on new inputs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from operator import attrgetter
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from clbench.engine.recorder import is_pure
from clbench.engine.recording import Operation, Recording, Slot, flattened, name_of

Replay = Callable[[Sequence[Tensor]], list[Tensor]]
"""Takes one step, from its inputs to its outputs."""

_METHODS = """
add.Tensor add_.Tensor sub.Tensor sub_.Tensor mul.Tensor mul_.Tensor div.Tensor div_.Tensor
relu.default mm.default addmm.default bmm.default sum.dim_IntList topk.default t.default
view.default view.dtype split_with_sizes.default gather.default index_select.default
index_copy_.default scatter_reduce_.two clamp_.default remainder.Tensor
"""
METHODS = {attrgetter(name)(torch.ops.aten) for name in _METHODS.split()}
"""Common operations that a tensor has as methods with the same arguments, which start sooner."""


def replay_of(recording: Recording, state: Mapping[int, Any]) -> Replay:
    """Return the step as it acts on `state`, which may be the recording's own or a copy."""
    program, lasting = _Program(state), set(state)
    once, operations = [], []
    for operation in recording.operations:
        if getattr(operation.function, "is_view", False) and _reads(operation) <= lasting:
            once += program.lines(operation)  # A view of what lasts is made only once.
            lasting.update(number for _, number, _ in operation.results)
        else:
            operations.append(operation)
    inputs = range(len(recording.inputs))
    needed, body = lasting | set(recording.outputs), list[str]()
    for operation in reversed(operations):
        made = {number for _, number, _ in operation.results}
        if made and made.isdisjoint(needed) and is_pure(operation.function):
            continue
        touched = _reads(operation) | made
        body[:0] = [*program.lines(operation), f"del [{_names(touched - needed)}]"]
        needed |= touched
    body = [f"[{_names(inputs)}] = inputs", *body, f"return [{_names(recording.outputs)}]"]
    # No tensor here requires a gradient, but an LSTM keeps its workspace only in this mode.
    return torch.enable_grad()(program.function(once, body))


class _Program:
    """Python that spends nothing between operations. Slot 7 is `s7`, and all else has a name too.

    So the text holds no value or word of the step's own.
    """

    def __init__(self, state: Mapping[int, Any]) -> None:
        self.names = {f"s{number}": part for number, part in state.items()}
        self.names["flattened"] = flattened

    def lines(self, operation: Operation) -> list[str]:
        function, args, kwargs, results = operation
        named = ", ".join(f"{self._text(k)}: {self._text(v)}" for k, v in kwargs.items())
        given = [*map(self._text, args), *([f"**{{{named}}}"] if named else [])]
        call = f"{self._text(_quickest(function, args))}({', '.join(given)})"
        if not results:
            return [call]
        if _gives_one_tensor(function):
            return [f"s{results[0][1]} = {call}"]
        taken = (f"s{number} = returned[{place}]" for place, number, _ in results)
        return [f"returned = [*flattened({call})]", *taken, "del returned"]

    def _text(self, operand: Any) -> str:
        if isinstance(operand, Slot):
            return f"s{operand.number}"
        if isinstance(operand, tuple) and any(isinstance(part, Slot) for part in operand):
            return f"[{', '.join(map(self._text, operand))}]"
        self.names[name := f"c{len(self.names)}"] = operand
        return name

    def function(self, once: Sequence[str], body: Sequence[str]) -> Replay:
        lines = [*once, "def step(inputs):", *(f"    {line}" for line in body)]
        exec(_compiled("\n".join(lines)), self.names)
        return self.names.pop("step")  # Among its own globals, it would keep the tensors alive.


@lru_cache(maxsize=8)
def _compiled(text: str) -> CodeType:
    return compile(text, "<replayed step>", "exec")


def _names(slots: Iterable[int]) -> str:
    return ", ".join(f"s{number}" for number in slots)


def _reads(operation: Operation) -> set[int]:
    operands = flattened([operation.args, *operation.kwargs.values()])
    return {operand.number for operand in operands if isinstance(operand, Slot)}


def _gives_one_tensor(function: Any) -> bool:
    returns = function._schema.returns if isinstance(function, torch._ops.OpOverload) else ()
    return len(returns) == 1 and isinstance(returns[0].type, torch.TensorType)


def _quickest(function: Any, args: Sequence[Any]) -> Any:
    if function in METHODS and isinstance(args[0], Slot):
        return getattr(torch._C.TensorBase, name_of(function))
    return getattr(function, "op", function)
