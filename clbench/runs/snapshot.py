"""Turn a strategy's attributes into JSON and tensors, and back, without pickle."""

import copy
import dataclasses
import zlib
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clbench.core.run import Run
from clbench.errors import ClbenchError
from clbench.runs import classes

_SEQUENCES: dict[str, type] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


@dataclass
class Snapshot:
    tree: Any
    """Plain JSON values, and [kind, ...] lists for everything else."""
    tensors: dict[str, Tensor]
    """They still share memory with what they were taken from."""


def take(state: Any, run: Run) -> Snapshot:
    packer = _Packer(run)
    return Snapshot(packer.pack(state, ""), packer.tensors)


def size(state: Any, run: Run) -> int | None:
    """Return the bytes of the tensors and arrays in `state`, or None if part of it is opaque."""
    try:
        return sum(tensor.nbytes for tensor in take(state, run).tensors.values())
    except ClbenchError:
        return None


def revive(saved: Snapshot, fresh: dict[str, Any], run: Run) -> dict[str, Any]:
    """Rebuild a state. Objects that `setup` made, found in `fresh`, are loaded in place."""
    return dict(_Unpacker(run, saved.tensors).unpack(saved.tree, fresh))


def flags_of(module: nn.Module) -> list[Any]:
    """Return what a state_dict leaves out: each part's mode, and which parameters train."""
    return [[p.training, [w.requires_grad for w in p.parameters(False)]] for p in module.modules()]


def set_flags(module: nn.Module, flags: list[Any]) -> None:
    for part, (training, trainable) in zip(module.modules(), flags, strict=True):
        part.training = training
        for parameter, flag in zip(part.parameters(False), trainable, strict=True):
            parameter.requires_grad_(flag)


def _shared(run: Run) -> dict[str, Any]:
    """Return the objects that every run rebuilds, so that a reference to one is only a name."""
    found: dict[str, Any] = {"run": run, "scenario": run.scenario, "device": run.device}
    found |= {f"task {task.index}": task for task in run.tasks}
    found |= {f"module {name}": module for name, module in run.model.named_modules()}
    return found | {f"parameter {name}": p for name, p in run.model.named_parameters()}


class _Packer:
    def __init__(self, run: Run) -> None:
        self.device = run.device
        self.names = {id(thing): name for name, thing in _shared(run).items()}
        self.tensors: dict[str, Tensor] = {}

    def store(self, tensor: Tensor) -> str:
        self.tensors[key := str(len(self.tensors))] = tensor.detach()
        return key

    def pack(self, value: Any, path: str) -> Any:
        if id(value) in self.names:
            return ["shared", self.names[id(value)]]
        if type(value) in (type(None), bool, int, float, str):
            return value
        if isinstance(value, Tensor):
            return [
                "tensor",
                self.store(value),
                value.device.type != self.device.type,
                value.requires_grad,
            ]
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            return ["array", self.store(torch.from_numpy(np.array(value))), np.isscalar(value)]
        if isinstance(value, torch.Generator):
            return [
                "generator",
                self.store(value.get_state()),
                value.device.type != self.device.type,
            ]
        if isinstance(value, np.random.Generator) and type(value.bit_generator) is np.random.PCG64:
            return ["numpy generator", value.bit_generator.state]
        if isinstance(value, dict):
            items = [[self.pack(k, path), self.pack(v, f"{path}.{k}")] for k, v in value.items()]
            return ["dict", items, type(value).__name__]
        if isinstance(value, deque):
            return ["deque", self.pack(list(value), path), value.maxlen]
        if type(value) in _SEQUENCES.values():
            return ["sequence", [self.pack(item, path) for item in value], type(value).__name__]
        if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
            flags = flags_of(value) if isinstance(value, nn.Module) else []
            return [
                "loadable",
                self.pack(value.state_dict(), path),
                classes.name_of(value),
                flags,
                path,
            ]
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
            return ["dataclass", self.pack(fields, path), classes.name_of(value), path]
        raise _unsavable(path, f"is a {type(value).__name__}")


class _Unpacker:
    def __init__(self, run: Run, tensors: dict[str, Tensor]) -> None:
        self.run, self.tensors, self.shared = run, tensors, _shared(run)

    def unpack(self, tree: Any, fresh: Any) -> Any:
        match tree:
            case ["shared", name]:
                return self.shared[name]
            case ["tensor", key, on_host, requires_grad]:
                tensor = self.tensors[key].to("cpu" if on_host else self.run.device, copy=True)
                if isinstance(fresh, Tensor) and fresh.is_leaf and fresh.requires_grad:
                    fresh.data = tensor  # The strategy's own optimiser may refer to it.
                    return fresh
                return tensor.requires_grad_(requires_grad)
            case ["array", key, scalar]:
                return self.tensors[key].numpy().copy()[() if scalar else ...]
            case ["generator", key, on_host]:
                return self._generator(self.tensors[key], on_host, fresh)
            case ["numpy generator", state]:
                generator = np.random.default_rng()
                generator.bit_generator.state = state
                return generator
            case ["dict", items, kind]:
                return self._dict(items, kind, fresh if isinstance(fresh, dict) else {})
            case ["deque", items, maxlen]:
                return deque(self.unpack(items, None), maxlen)
            case ["sequence", items, kind]:
                known = dict(enumerate(fresh)) if isinstance(fresh, list | tuple) else {}
                return _SEQUENCES[kind](self.unpack(v, known.get(i)) for i, v in enumerate(items))
            case ["loadable", state, kind, flags, path]:
                return self._loadable(self.unpack(state, None), kind, flags, path, fresh)
            case ["dataclass", fields, kind, path]:
                return self._dataclass(fields, kind, path, fresh)
        return tree

    def _generator(self, state: Tensor, on_host: bool, fresh: Any) -> torch.Generator:
        generator = torch.Generator(getattr(fresh, "device", "cpu" if on_host else self.run.device))
        if state.shape == generator.get_state().shape:
            return generator.set_state(state)
        return generator.manual_seed(zlib.crc32(state.numpy().data))  # It is another device's.

    def _dict(self, items: Any, kind: str, fresh: dict[Any, Any]) -> dict[Any, Any]:
        result = copy.copy(fresh) if type(fresh).__name__ == kind else {}
        if kind == Counter.__name__:
            result = Counter()
        elif kind == defaultdict.__name__ and not isinstance(result, defaultdict):
            raise _unsavable("", "holds a defaultdict that setup doesn't make")
        result.clear()
        for packed_key, value in items:
            key = self.unpack(packed_key, None)
            result[key] = self.unpack(value, fresh.get(key))
        return result

    def _loadable(self, state: Any, kind: str, flags: Any, path: str, fresh: Any) -> Any:
        if not classes.is_a(fresh, kind) or any(fresh is thing for thing in self.shared.values()):
            # A module made after `setup`, such as a teacher, must be a copy of part of the model.
            shapes = {name: getattr(tensor, "shape", None) for name, tensor in state.items()}
            twins = (
                module
                for module in self.run.model.modules()
                if classes.is_a(module, kind)
                and shapes == {name: t.shape for name, t in module.state_dict().items()}
            )
            if (fresh := copy.deepcopy(next(twins, None))) is None:
                raise _unsavable(path, "is neither made in setup nor a copy of the model")
        fresh.load_state_dict(state)
        if flags:
            set_flags(fresh, flags)
        return fresh

    def _dataclass(self, fields: Any, kind: str, path: str, fresh: Any) -> Any:
        found = type(fresh) if classes.is_a(fresh, kind) else classes.find(kind)
        if not (found and dataclasses.is_dataclass(found)):
            name = kind.partition(":")[2]
            raise _unsavable(path, f"is a {name}, which isn't defined at the top of a module")
        result = object.__new__(found)
        for field, value in self.unpack(fields, getattr(fresh, "__dict__", None)).items():
            object.__setattr__(result, field, value)
        return result


def _unsavable(path: str, problem: str) -> ClbenchError:
    return ClbenchError(
        f"Can't checkpoint {path.removeprefix('.strategies.') or 'a strategy'}: it {problem}. "
        "Keep state in tensors, arrays, numbers, text, modules, and containers or dataclasses of "
        "those, or declare `resumable = False`."
    )
