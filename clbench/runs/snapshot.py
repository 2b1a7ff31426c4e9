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
from clbench.runs import classes, structure

_SEQUENCES: dict[str, type] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


@dataclass
class Snapshot:
    tree: Any
    """Plain JSON values, and [kind, ...] lists for everything else."""
    tensors: dict[str, Tensor]
    """They still share memory with what they were taken from."""


def take(state: Any, run: Run, as_built: structure.Outline | None = None) -> Snapshot:
    """With the model's outline `as_built`, how its structure has changed since is saved too."""
    packer = _Packer(run)
    changes = {} if as_built is None else packer.outline(run.model, as_built)
    return Snapshot(["with model", changes, packer.pack(state, "")], packer.tensors)


def size(state: Any, run: Run) -> int | None:
    """Return the bytes of the tensors and arrays in `state`, or None if part of it is opaque."""
    packer = _Packer(run, outlines=False)
    try:
        packer.pack(state, "")
    except ClbenchError:
        return None
    return sum(tensor.nbytes for tensor in packer.tensors.values())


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
    return found | _parts(run.model)


def _parts(root: nn.Module, prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {f"{prefix}module {name}": part for name, part in root.named_modules()}
    return found | {f"{prefix}parameter {name}": p for name, p in root.named_parameters()}


class _Packer:
    def __init__(self, run: Run, *, outlines: bool = True) -> None:
        self.device, self.outlines = run.device, outlines
        self.names = {id(thing): name for name, thing in _shared(run).items()}
        self.tensors: dict[str, Tensor] = {}

    def store(self, tensor: Tensor) -> str:
        self.tensors[key := str(len(self.tensors))] = tensor.detach()
        return key

    def outline(self, root: nn.Module, since: structure.Outline) -> structure.Outline:
        return structure.changes(root, since, self._attribute)

    def _attribute(self, value: Any) -> Any:
        """Return None for what can't be saved."""
        names, tensors = len(self.names), len(self.tensors)
        try:
            return [self.pack(value, "")]
        except (ClbenchError, RecursionError):
            for table, length in (self.names, names), (self.tensors, tensors):
                while len(table) > length:
                    table.popitem()
            return None

    def _loadable(self, value: Any, path: str) -> list[Any]:
        flags = flags_of(value) if isinstance(value, nn.Module) else []
        return [
            "loadable",
            self.pack(value.state_dict(), path),
            classes.name_of(value),
            flags,
            path,
        ]

    def _module(self, module: nn.Module, path: str) -> list[Any]:
        saved, prefix = self._loadable(module, path), f"{len(self.names)} "
        for name, part in _parts(module, prefix).items():
            self.names.setdefault(id(part), name)
        return [*saved, prefix, self.outline(module, {}) if self.outlines else None]

    def pack(self, value: Any, path: str) -> Any:
        if id(value) in self.names:
            return ["shared", self.names[id(value)]]
        if type(value) in (type(None), bool, int, float, str):
            return value
        if isinstance(value, Tensor) and value.layout == torch.strided:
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
        if isinstance(value, range):
            return ["range", value.start, value.stop, value.step]
        if isinstance(value, torch.Size):
            return ["size", list(value)]
        if isinstance(value, nn.Module):
            return self._module(value, path)
        if isinstance(value, torch.optim.Optimizer):
            groups = [[self.names.get(id(p)) for p in own["params"]] for own in value.param_groups]
            return ["optimizer", self._loadable(value, path), groups]
        if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
            return self._loadable(value, path)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
            return ["dataclass", self.pack(fields, path), classes.name_of(value), path]
        raise _unsavable(path, f"is a {type(value).__name__}")


class _Unpacker:
    def __init__(self, run: Run, tensors: dict[str, Tensor]) -> None:
        self.run, self.tensors, self.shared = run, tensors, _shared(run)

    def unpack(self, tree: Any, fresh: Any) -> Any:
        match tree:
            case ["with model", changes, state]:
                self._rebuild(self.run.model, changes, "", "the model")
                return self.unpack(state, fresh)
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
            case ["range", *bounds]:
                return range(*bounds)
            case ["size", sides]:
                return torch.Size(sides)
            case ["optimizer", state, groups]:
                if isinstance(fresh, torch.optim.Optimizer) and all(map(all, groups)):
                    # It may have been given more parameters since `setup`.
                    fresh.param_groups = [{"params": [self.shared[n] for n in g]} for g in groups]
                return self.unpack(state, fresh)
            case ["loadable", state, kind, flags, path, *built]:
                return self._loadable(self.unpack(state, None), kind, flags, path, fresh, *built)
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

    def _loadable(
        self,
        state: Any,
        kind: str,
        flags: Any,
        path: str,
        fresh: Any,
        prefix: str = "",
        outline: structure.Outline | None = None,
    ) -> Any:
        if not classes.is_a(fresh, kind) or any(fresh is thing for thing in self.shared.values()):
            # A module made after `setup`, such as a teacher, is most often a copy of the model.
            shapes = {name: getattr(tensor, "shape", None) for name, tensor in state.items()}
            twins = (
                module
                for module in self.run.model.modules()
                if classes.is_a(module, kind)
                and shapes == {name: t.shape for name, t in module.state_dict().items()}
            )
            fresh = copy.deepcopy(next(twins, None))
        if outline:
            fresh = self._rebuild(fresh, outline, prefix, path)
        if fresh is None:
            raise _unsavable(path, "isn't made in setup")
        fresh.load_state_dict(state)
        if flags:
            set_flags(fresh, flags)
        return fresh

    def _rebuild(
        self, root: nn.Module | None, outline: structure.Outline, prefix: str, path: str
    ) -> nn.Module:
        try:
            builder = structure.Builder(root, outline, self.run.model, self.run.device)
            self.shared |= _parts(builder.root, prefix)
            builder.set_attributes(self.unpack)
        except structure.Unbuildable as problem:
            raise _unsavable(path, str(problem)) from None
        return builder.root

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
