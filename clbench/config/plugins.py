"""Find scenarios and strategies: by entry point, or as `module:Class`."""

import importlib
import inspect
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal

from clbench.core.scenario import Scenario
from clbench.core.settings import annotations_of
from clbench.core.strategy import Strategy
from clbench.errors import ClbenchError, unknown

Kind = Literal["scenario", "strategy"]

_GROUPS = {"scenario": "clbench.scenarios", "strategy": "clbench.strategies"}
_BASES: dict[Kind, type] = {"scenario": Scenario, "strategy": Strategy}


@cache
def registered(kind: Kind) -> dict[str, list[EntryPoint]]:
    """Return the entry points under each name. The first one holds it; clbench's own come first."""
    found: dict[str, list[EntryPoint]] = {}
    points = entry_points(group=_GROUPS[kind])
    for point in sorted(points, key=lambda p: (p.name, package(p) != "clbench", package(p))):
        found.setdefault(point.name, []).append(point)
    return found


def package(point: EntryPoint) -> str:
    return point.dist.name if point.dist else point.module


def load(kind: Kind, name: str) -> Any:
    """Return the class behind a name. Nothing else is imported, so nothing else can break it."""
    points = registered(kind)
    family, _, member = name.partition(":")
    if family in points and not (member and points[family][0].attr):
        point = points[family][0]
        try:
            plugin = point.load()
        except ClbenchError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise ClbenchError(
                f"The {kind} {name!r} from {package(point)} failed to load: {cause}"
            ) from error
        if inspect.ismodule(plugin):
            plugin = _member(plugin, family, member)
    elif ":" in name:
        plugin = import_named(name)
    else:
        raise unknown(kind, name, points)
    require_plugin(kind, plugin, name)
    return plugin


def is_family(kind: Kind, name: str) -> bool:
    """An entry point that is a module offers each class in its `__all__` as `name:Class`."""
    return name in registered(kind) and not registered(kind)[name][0].attr


def _member(module: Any, family: str, member: str) -> Any:
    if member not in module.__all__:
        raise unknown(f"member of {family}", member, module.__all__)
    return getattr(module, member)


def names(kind: Kind) -> Iterator[str]:
    """Yield every registered name, with families spelt out if they load."""
    for name, points in registered(kind).items():
        members: Sequence[str] = ()
        if is_family(kind, name):
            with suppress(Exception):  # `load` will say why.
                members = points[0].load().__all__
        yield from [f"{name}:{member}" for member in members] or [name]


def kinds_of(name: str) -> list[Kind]:
    """Tell whether a name is a scenario's, a strategy's, or both."""
    if found := [kind for kind in _BASES if name in names(kind)]:
        return found
    if is_family("strategy", name.partition(":")[0]):
        return ["strategy"]
    if ":" not in name:
        raise unknown("plugin", name, (known for kind in _BASES for known in names(kind)))
    plugin = import_named(name)
    return ["scenario" if isinstance(plugin, type) and issubclass(plugin, Scenario) else "strategy"]


def is_trusted(kind: Kind, name: str) -> bool:
    """Whether a name from a stored file may be loaded: it must not pick a module to import."""
    first = name.partition(":")[0]
    return name in registered(kind) or is_family(kind, first) or first in sys.modules


def require_plugin(kind: Kind, plugin: Any, name: str) -> None:
    base = _BASES[kind]
    if not (isinstance(plugin, type) and issubclass(plugin, base)):
        raise ClbenchError(f"{name} isn't a {kind}: subclass clbench.{base.__name__}.")
    if inspect.isabstract(plugin):
        missing = ", ".join(sorted(vars(plugin)["__abstractmethods__"]))
        raise ClbenchError(f"{name} must define {missing}.")
    own = vars(plugin)
    declared = annotations_of(plugin).values()
    if "__dataclass_fields__" not in own and any("ClassVar" not in str(h) for h in declared):
        raise ClbenchError(f"{name} has fields, but lacks the @dataclass decorator.")
    if "__dataclass_fields__" not in own and "__init__" in own:
        raise ClbenchError(f"{name} has its own __init__. Make its arguments dataclass fields.")


def name_of(kind: Kind, plugin: type) -> str:
    """Return a class's registered name, or else `module:Class`."""
    path = f"{plugin.__module__}:{plugin.__qualname__}"
    return next((name for name, ps in registered(kind).items() if ps[0].value == path), path)


def look_in_working_folder() -> None:
    """A console script, unlike `python -m`, doesn't look there for modules."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def import_module(module_name: str) -> Any:
    look_in_working_folder()
    if module_name.endswith(".py") or "/" in module_name or not module_name.strip("."):
        raise ClbenchError(f"{module_name!r} isn't a module name. For my.py, write my:Class.")
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise ClbenchError(
            f"There is no module {module_name!r} in this folder or on the Python path."
        ) from None


def import_named(name: str) -> Any:
    """Return what `module:name` names. The module may be a file in the working folder."""
    module_name, _, member = name.partition(":")
    module = import_module(module_name)
    if not hasattr(module, member):
        known = (name for name, thing in vars(module).items() if callable(thing))
        raise unknown(f"class or function in {module_name}", member, known)
    return getattr(module, member)
