"""Record a step as the tensor operations that it comes down to, backward pass and update included.

A recording needs no word from the code that it runs: whatever tensors and generators that code
uses are found on the way. Replaying it runs none of that code's Python, just as a CUDA graph.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from clbench.engine.memory_layout import addresses
from clbench.engine.recording import (
    Operation,
    Recording,
    Slot,
    State,
    flattened,
    name_of,
    place_of,
    slot,
)

_ON_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_EXPORTS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.cpu}
_SET_STORAGE = torch.ops.aten.set_.source_Storage
_ONES_LIKE = torch.ops.aten.ones_like.default
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# Batch norm's schemas don't admit that they write these.
_WRITTEN_UNDECLARED = ("running_mean", "running_var")


class Kernel:
    """A function that works on tensors' memory by itself, and is recorded as one operation.

    `writes` are the positions of the arguments that it changes. In a stack, each of its tensors
    has one more axis in front.
    """

    failure: str | None = None
    """Why it has fallen back on plain PyTorch, if it has."""

    def __init__(self, function: Callable[..., Any], writes: Sequence[int] = ()) -> None:
        self.function, self.writes, self.__name__ = function, writes, function.__name__

    def __call__(self, *args: Any) -> Any:
        if _recorders and not _recorders[-1].paused:
            return _recorders[-1].run(self, args, {})
        try:
            return self.function(*args)
        except SystemError as error:
            # Numba wraps what a signal handler raises while a kernel returns. A stop must stay one.
            cause: BaseException = error
            while isinstance(cause, SystemError) and cause.__cause__:
                cause = cause.__cause__
            if isinstance(cause, Exception):
                raise
            raise cause from None


def record(step: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor]) -> Recording:
    """Take a step, for real, and return its recording. `step` returns the outputs to keep."""
    recorder = _Recorder(inputs)
    _recorders.append(recorder)
    try:
        with _Exports(), recorder:
            outputs = step()
    finally:
        _recorders.pop()
    recorder.recording.outputs = [recorder.operand(output).number for output in outputs]
    return recorder.recording


def obstruct(reason: str) -> None:
    """Mark the step that is being recorded, if one is, as unfit to replay."""
    if _recorders and not _recorders[-1].paused:
        _recorders[-1].recording.obstacle = _recorders[-1].recording.obstacle or reason


class _Exports(TorchFunctionMode):
    """On a CPU these hand a tensor's values to Python without any operation."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _EXPORTS:
            obstruct(f"the step reads a tensor's values into Python, with {function.__name__}")
        return function(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.recording, self.paused, self.numbers = Recording(), False, count()
        # A tensor is known by where it lies. Each new one passes through here, and so takes over
        # the entry of a freed one.
        self.known: dict[object, Slot] = {}
        for tensor in inputs:
            self._new_slot(tensor)
            self.recording.inputs.append(place_of(tensor)[1:])
        self.spans: dict[int, range] = {}
        self.device = inputs[0].device.type

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Importing the compiler, only to keep it out, would take seconds.

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.paused:
            return function(*args, **kwargs)
        if function is _ONES_LIKE and not args[0].ndim:
            # A backward pass starts so. Without its link to the loss, a replay may skip that.
            like = {key: kwargs.get(key) or getattr(args[0], key) for key in ("dtype", "device")}
            return self.run(torch.ops.aten.ones.default, [()], like)
        return self.run(function, args, kwargs)

    def run(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with self._pausing():
            self.recording.obstacle = self.recording.obstacle or _obstacle(function, args, kwargs)
            # cuDNN's LSTM makes such a tensor only to look at its size.
            if self.recording.obstacle or function is _SET_STORAGE:
                return function(*args, **kwargs)
            operands = self.operand(args), {key: self.operand(v) for key, v in kwargs.items()}
            given = {
                place_of(t) for t in flattened([args, *kwargs.values()]) if isinstance(t, Tensor)
            }
            for tensor in _written(function, args, kwargs):
                at = tensor.data_ptr()
                self.recording.written.update(n for n, span in self.spans.items() if at in span)
            returned = function(*args, **kwargs)
            if not all(map(_is_plain, flattened(returned))):
                self.recording.obstacle = f"{name_of(function)} makes a tensor of a special kind"
                return returned
            self._require_device(next(flattened(returned), None))
            results = tuple(
                (place, self._new_slot(result).number, (result.shape, result.stride()))
                for place, result in enumerate(flattened(returned))
                if isinstance(result, Tensor) and place_of(result) not in given
            )
        if results or not getattr(function, "is_view", False):
            self.recording.operations.append(Operation(_out_of_place(function), *operands, results))
        return returned

    def _require_device(self, value: Any) -> None:
        """A GPU's graph would freeze the value of a tensor that lies on the host."""
        if isinstance(value, State) and value.device.type != self.device:
            self.recording.obstacle = "the step uses a tensor or a generator on another device"

    @contextmanager
    def _pausing(self) -> Iterator[None]:
        self.paused = True
        try:
            yield
        finally:
            self.paused = False

    def operand(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(self.operand, value))
        if not isinstance(value, State):
            return value
        if place_of(value) not in self.known:
            number = self._new_slot(value).number
            self._require_device(value)
            if isinstance(value, Tensor):
                self.recording.state[number], self.spans[number] = value.data, addresses(value)
            else:
                self.recording.state[number] = value
                self.recording.written.add(number)
        return self.known[place_of(value)]

    def _new_slot(self, value: State) -> Slot:
        self.known[place_of(value)] = new = slot(next(self.numbers))
        return new


_recorders: list[_Recorder] = []


def _is_plain(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return True
    return type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided


def _obstacle(function: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
    name = name_of(function)
    if not all(map(_is_plain, flattened([args, *kwargs.values()]))):
        return f"{name} gets a tensor of a special kind"
    if isinstance(function, Kernel) or function is _SET_STORAGE:
        return None
    if torch.is_inference_mode_enabled():  # There, operations that copy pass for views.
        return "the step uses torch.inference_mode, where static code needs torch.no_grad"
    if name == "lift_fresh":
        return "the step makes a tensor from Python's values"
    if name in _INDEXING:  # Only a mask gives a shape that depends on values.
        waits = any(index is not None and index.dtype == torch.bool for index in args[1])
    else:
        waits = not _ON_THE_HOST.isdisjoint(function.tags)
    if waits:
        return f"the step reads a tensor's values into Python, with {name}"
    if torch.Tag.inplace_view in function.tags and _out_of_place(function) is function:
        return f"the step reshapes a tensor in place, with {name}"
    return None


def _out_of_place(function: Any) -> Any:
    """A slot's tensor must keep its shape, so `squeeze_` and its like give a new one."""
    if name_of(function) in ("squeeze_", "unsqueeze_", "t_", "transpose_", "detach_"):
        return getattr(getattr(torch.ops.aten, name_of(function)[:-1]), function._overloadname)
    return function


def is_pure(function: Any) -> bool:
    """Return whether an operation only gives results: it writes nothing, and draws nothing."""
    if not isinstance(function, torch._ops.OpOverload):
        return getattr(function, "is_view", False)
    draws = torch.Tag.nondeterministic_seeded in function.tags
    return not draws and not any(map(_is_written, function._schema.arguments))


def _is_written(formal: Any) -> bool:
    return formal.is_write or formal.name in _WRITTEN_UNDECLARED


def _written(function: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    if isinstance(function, Kernel):
        found = [args[position] for position in function.writes]
    else:
        formals = function._schema.arguments
        values = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
        found = [values.get(formal.name) for formal in formals if _is_written(formal)]
    return [tensor for tensor in flattened(found) if isinstance(tensor, Tensor)]
