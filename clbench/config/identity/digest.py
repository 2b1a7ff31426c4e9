"""Digest any value: data by its content, own code by what it does, and a library's by its name."""

import copyreg
import dataclasses
import enum
import functools
import hashlib
import importlib
import inspect
import io
import logging
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from clbench.config.identity import origin
from clbench.config.identity.neutral import Neutrals
from clbench.config.identity.references import References, members
from clbench.config.identity.syntax import syntax_of
from clbench.core import settings
from clbench.core.data import fingerprint

_SCALARS = {type(None), bool, int, float, complex, str, bytes, range, type(...)}
_WITHOUT_BEARING = (
    RemovableHandle,
    Console,
    logging.Logger,
    logging.Handler,
    io.TextIOWrapper,
    io.BufferedWriter,
    type(threading.Lock()),
    type(threading.RLock()),
)
OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_PICKLE_PROTOCOL = 4


class _Named(NamedTuple):
    value: Any
    name: str
    """The nearest name by which a user knows it."""


class Digest:
    """The settings of `plugin` are left out, and its methods read `neutrals` as constants."""

    def __init__(self, value: Any, plugin: type | None = None, neutrals: Neutrals = ()) -> None:
        self.files: list[Path] = []
        """What the code reads. Their contents aren't in `text`."""
        self.undigested: list[str] = []
        bases = plugin.__mro__ if plugin else ()
        self._bases = [base for base in bases if dataclasses.is_dataclass(base)]
        self._settings = {"card", *settings.options(plugin)} if plugin else set()
        self._packages = frozenset(origin.package_of(base.__module__) for base in self._bases)
        self._home = Path(origin.place_of(plugin.__module__) or "").parent if plugin else Path()
        self._methods = {id(m): m for base in self._bases for m in _methods(base)}
        if neutrals:
            trees = [syntax_of(m.__code__) for m in self._methods.values()]
            neutrals = tuple(n for n in neutrals if not any(n[0] in t.rebound for t in trees))
        self._neutrals = neutrals
        self._seen: dict[int, tuple[int, Any]] = {}
        self._hash = hashlib.sha256()
        self._add(value, "a value")
        self.text = self._hash.hexdigest()[:16]
        self._seen.clear()

    def _is_own(self, module: str, place: str | None) -> bool:
        return origin.is_own(module, place, self._packages)

    def _add(self, value: Any, name: str) -> None:
        kind = type(value)
        if kind in _SCALARS or (kind in (list, tuple) and set(map(type, value)) <= _SCALARS):
            self._hash.update(f"{value!r};".encode())
        elif id(value) in self._seen:
            self._hash.update(f"@{self._seen[id(value)][0]};".encode())
        else:
            if kind is not tuple:  # Whether equal tuples are one object is up to the compiler.
                self._seen[id(value)] = len(self._seen), value
            self._hash.update(b"(")
            try:
                for part in self._parts(value):
                    self._add(*(part if isinstance(part, _Named) else (part, name)))
            except Exception:  # Any object's own methods run here.
                self.undigested.append(f"{name} (a {kind.__name__})")
            self._hash.update(b")")

    def _parts(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        if kind in (list, tuple):
            yield from (kind.__name__, *value)
        elif kind in (dict, OrderedDict, MappingProxyType):
            yield "dict"
            for key, item in value.items():
                yield from (key, item)
        elif kind in (set, frozenset):
            yield "set"
            yield from sorted(value, key=lambda item: Digest(item).text)
        elif isinstance(value, type):
            yield from self._class(value)
        elif isinstance(value, FunctionType):
            yield from self._function(value)
        elif isinstance(value, ModuleType):
            yield from self._module(value)
        elif isinstance(value, Path):  # A project that is moved keeps its runs.
            at_home = value.is_relative_to(self._home)
            yield "path", str(value.relative_to(self._home) if at_home else value)
        else:
            yield kind
            yield from self._object(value)

    def _object(self, value: Any) -> Iterator[Any]:
        if isinstance(value, Tensor):
            yield str(value.dtype), value.requires_grad, vars(value)
            if not nn.parameter.is_lazy(value):
                yield fingerprint(value.detach().to_dense())
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            yield str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        elif isinstance(value, nn.Module):
            yield from _attributes(value._modules.get("_orig_mod") or value)
        elif isinstance(value, property):
            yield value.fget, value.fset
        elif isinstance(value, functools.cached_property):
            yield value.func
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, enum.Enum):
            yield value.name, value.value
        elif isinstance(value, weakref.ref):
            yield value()
        elif not isinstance(value, _WITHOUT_BEARING):
            state = getattr(value, "__dict__", {})
            own = self._is_own(type(value).__module__, origin.place_of(type(value).__module__))
            yield state["__wrapped__"] if "__wrapped__" in state and not own else _reduced(value)

    def _class(self, kind: type) -> Iterator[Any]:
        yield kind.__qualname__
        is_base = kind in self._bases and origin.package_of(kind.__module__) != "clbench"
        if not is_base and not self._is_own(kind.__module__, origin.place_of(kind.__module__)):
            yield origin.package_of(kind.__module__)
            return
        yield kind.__bases__, dict(kind.__members__) if isinstance(kind, enum.EnumType) else None
        fields = vars(kind).get("__dataclass_fields__", {})
        skipped = {"_abc_impl", *(self._settings if is_base else ())}
        for name, field in fields.items():
            if name not in skipped and name in settings.annotations_of(kind):
                yield (
                    name,
                    None if field.default_factory is dataclasses.MISSING else field.default_factory,
                )
        for name, member in sorted(vars(kind).items()):
            internal = name[0] == name[-1] == "_" and not _is_written(member)
            if name not in skipped and not internal:
                yield from (name, _Named(member, f"{kind.__name__}.{name}"))

    def _function(self, function: FunctionType) -> Iterator[Any]:
        code, module = function.__code__, function.__globals__
        if function is importlib.import_module:
            raise ValueError("the module that it will import isn't known")
        if not self._is_own(module.get("__name__", "?"), module.get("__file__")):
            yield origin.package_of(module["__name__"]), code.co_qualname
            if "__wrapped__" in vars(function):
                yield vars(function)["__wrapped__"], vars(function).get("registry")
            else:
                yield [cell.cell_contents for cell in function.__closure__ or ()]
            return
        neutrals = self._neutrals if id(function) in self._methods else ()
        syntax = syntax_of(code, neutrals)
        references = References(function, syntax, self._is_own)
        self.files += references.files()
        yield syntax.text, function.__defaults__, function.__kwdefaults__, members(vars(function))
        for name, value in references.values():
            yield _Named(value, name)

    def _module(self, module: ModuleType) -> Iterator[Any]:
        place = origin.place_of(module.__name__)
        if not self._is_own(module.__name__, place):
            yield module.__name__
            return
        if place and Path(place).is_file() and not place.endswith(".py"):
            self.files.append(Path(place))
        for name, value in members(vars(module)).items():
            yield from (name, _Named(value, f"{module.__name__}.{name}"))


def _methods(kind: type) -> Iterator[FunctionType]:
    for member in vars(kind).values():
        member = getattr(member, "fget", member)
        if _is_written(member):
            yield inspect.unwrap(member)


def _is_written(member: Any) -> bool:
    """Tell a method from data, and from those that Python makes for annotations or dataclasses."""
    is_method = isinstance(member, FunctionType | staticmethod | classmethod)
    if not is_method or not isinstance(function := inspect.unwrap(member), FunctionType):
        return False
    module, name = function.__globals__.get("__name__", ""), function.__code__.co_qualname
    generated = name.startswith("__create_fn__") or module.startswith("namedtuple_")
    generated |= function.__name__ == "__annotate__"
    return not generated and module not in sys.stdlib_module_names


def _attributes(module: nn.Module) -> Iterator[Any]:
    """PyTorch's empty attributes vary with its version, and its hooks' keys with the process."""
    for name, value in sorted(vars(module).items()):
        if name in OF_EVERY_MODULE and not value:
            continue
        hooks = name in OF_EVERY_MODULE and "hook" in name and isinstance(value, dict)
        yield name
        yield _Named(list(value.values()) if hooks else value, f"{type(module).__name__}.{name}")


def _reduced(value: Any) -> Any:
    """Return what pickle would save. Nothing is ever unpickled."""
    reducer: Any = copyreg.dispatch_table.get(type(value))
    parts = reducer(value) if reducer else value.__reduce_ex__(_PICKLE_PROTOCOL)
    if isinstance(parts, str):  # A built-in function, or another object with a name.
        return parts, sys.modules.get(getattr(value, "__module__", None) or "")
    return [list(part) if isinstance(part, Iterator) else part for part in parts]
