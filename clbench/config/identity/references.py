"""Find the values that a function refers to: in its module, its closure and its own imports."""

import importlib
import importlib.util
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from clbench.config.identity.origin import location, package_of, place_of
from clbench.config.identity.syntax import Chain, Syntax

IsOwn = Callable[[str, str | None], bool]

_ABSENT: Any = object()
_INPUTS_OF_LIBRARIES = ("environ", "getenv", "argv", "import_module")
# These change when a killed job starts again, and only say where it runs.
_OF_THE_JOB = {
    "CUDA_VISIBLE_DEVICES",
    "HOSTNAME",
    "PBS_JOBID",
    "SLURM_JOB_ID",
    "SLURM_JOBID",
    "TMPDIR",
}
_READ_ANY_NAME: dict[str, Any] = {"globals": globals, "eval": eval, "exec": exec}


class References:
    def __init__(self, function: FunctionType, syntax: Syntax, is_own: IsOwn) -> None:
        self.syntax, self.is_own, self.module = syntax, is_own, function.__globals__
        # `__file__` and `__name__` tell where the code is, and not what it does.
        outer = [name for name in syntax.outer if not name.startswith("__")]
        self.names = {n: _READ_ANY_NAME[n] for n in outer if n in _READ_ANY_NAME}
        self.names |= {name: self.module[name] for name in outer if name in self.module}
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            with suppress(ValueError):  # An empty cell.
                self.names[name] = cell.cell_contents
        for bound, module, member in syntax.imports:
            with suppress(Exception):  # If the run gets this far, it fails with the reason.
                self._import(bound, module, member)

    def _import(self, bound: str, name: str, member: str) -> None:
        name = importlib.util.resolve_name(name, self.module.get("__package__"))
        if not (place := location(name)) or not self.is_own(name, place):
            return
        module = importlib.import_module(name)
        if member and not hasattr(module, member):
            importlib.import_module(f"{name}.{member}")
        if bound:
            self.names[bound] = getattr(module, member) if member else module
        else:
            self.names[package_of(name)] = importlib.import_module(package_of(name))

    def values(self) -> Iterator[tuple[str, Any]]:
        """Yield each value with its name. Of `args.rate` or `config["rate"]`, only that part."""
        chains = dict.fromkeys(chain for chain in self.syntax.chains if chain[0] in self.names)
        found = {chain: self._follow(chain) for chain in chains}
        for chain, value in found.items():
            if value is os.environ or value is os.getenv:
                keys = [key for own in chains for key in _keys(own)] + self.syntax.strings
                keys += [other for other in found.values() if isinstance(other, str)]
                value = {
                    key: os.environ[key] for key in sorted({*keys} & {*os.environ} - _OF_THE_JOB)
                }
            elif any(value is reader for reader in _READ_ANY_NAME.values()):
                value = members(self.module)
            yield chain[0], value

    def _follow(self, chain: Chain) -> Any:
        value = self.names[chain[0]]
        for step in chain[1:]:
            if isinstance(step, tuple):
                part = value.get(step[0], _ABSENT) if type(value) is dict else _ABSENT
            elif self._is_library(value) and step not in _INPUTS_OF_LIBRARIES:
                break
            else:
                part = inspect.getattr_static(value, step, _ABSENT)
            is_method = hasattr(type(part), "__get__") and not isinstance(value, ModuleType)
            if part is _ABSENT or is_method or str(step).startswith("__"):
                break
            value = part
        return value

    def _is_library(self, value: Any) -> bool:
        if not isinstance(value, type | ModuleType):
            return False
        name = value.__module__ if isinstance(value, type) else value.__name__
        return not self.is_own(name, place_of(name))

    def files(self) -> Iterator[Path]:
        """Yield the files that it plainly reads, as in `torch.load("weights.pt")`."""
        beside = os.path.dirname(self.module.get("__file__") or "")
        for part in self.syntax.read:
            if isinstance(part, tuple) and part[0] not in self.names:
                continue
            name = self._follow(part) if isinstance(part, tuple) else part
            if isinstance(name, str | Path):
                places = (os.path.join(own, os.path.expanduser(name)) for own in ("", beside))
                yield from [Path(place) for place in places if os.path.isfile(place)][:1]


def _keys(chain: Chain) -> list[str]:
    return [step[0] for step in chain if isinstance(step, tuple) and isinstance(step[0], str)]


def members(namespace: dict[str, Any]) -> dict[str, Any]:
    return {name: namespace[name] for name in sorted(namespace) if not name.startswith("__")}
