"""Run a recording's operations again, on new inputs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from clbench.engine.recorder import is_pure
from clbench.engine.recording import Operation, Recording, Slot, flattened

Replay = Callable[[Sequence[Tensor]], list[Tensor]]
"""Takes one step, from its inputs to its outputs."""


def replay_of(recording: Recording, state: Mapping[int, Any]) -> Replay:
    """Return the step as it acts on `state`, which may be the recording's own or a copy."""
    values: list[Any] = [state.get(number) for number in range(recording.slots)]
    lasting, operations = set(state), []
    for operation in recording.operations:
        if getattr(operation.function, "is_view", False) and _reads(operation) <= lasting:
            _compiled(operation, ())(values)  # A view of what lasts is made only once.
            lasting.update(number for _, number, _ in operation.results)
        else:
            operations.append(operation)
    needed, calls = lasting | set(recording.outputs), []
    for operation in reversed(operations):
        made = {number for _, number, _ in operation.results}
        if made and made.isdisjoint(needed) and is_pure(operation.function):
            continue
        touched = _reads(operation) | made
        calls.append(_compiled(operation, tuple(touched - needed)))
        needed |= touched
    calls.reverse()

    def step(inputs: Sequence[Tensor]) -> list[Tensor]:
        values[: len(inputs)] = inputs
        # No tensor here requires a gradient, but an LSTM keeps its workspace only in this mode.
        with torch.enable_grad():
            for call in calls:
                call(values)
        return [values[number] for number in recording.outputs]

    return step


def _reads(operation: Operation) -> set[int]:
    operands = flattened([operation.args, *operation.kwargs.values()])
    return {operand.number for operand in operands if isinstance(operand, Slot)}


def _compiled(operation: Operation, freed: tuple[int, ...]) -> Callable[[list[Any]], None]:
    """Return a function that does one operation among the slots' values. It is the hot path."""
    function, args, kwargs, results = operation
    function = getattr(function, "op", function)
    direct = [(place, arg.number) for place, arg in enumerate(args) if isinstance(arg, Slot)]
    nested = [(place, arg) for place, arg in enumerate(args) if _holds_slots(arg)]
    named = any(isinstance(value, Slot) for value in flattened(list(kwargs.values())))
    first = results[0][1] if results else None

    def call(values: list[Any]) -> None:
        given = list(args)
        for place, number in direct:
            given[place] = values[number]
        for place, arg in nested:
            given[place] = _filled(arg, values)
        keywords = {key: _filled(v, values) for key, v in kwargs.items()} if named else kwargs
        returned = function(*given, **keywords)
        if first is not None and type(returned) is Tensor:
            values[first] = returned
        elif results:
            returned = list(flattened(returned))
            for place, number, _ in results:
                values[number] = returned[place]
        for number in freed:
            values[number] = None

    return call


def _holds_slots(operand: Any) -> bool:
    return isinstance(operand, tuple) and any(isinstance(part, Slot) for part in operand)


def _filled(operand: Any, values: list[Any]) -> Any:
    if type(operand) is tuple:
        return [values[part.number] if type(part) is Slot else part for part in operand]
    return values[operand.number] if type(operand) is Slot else operand
