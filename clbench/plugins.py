"""Find scenarios and strategies: by entry point, or as `module:Class`."""

import importlib
import inspect
import os
import sys
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal

from clbench.errors import ClbenchError, unknown
from clbench.scenario import Scenario
from clbench.strategy import Strategy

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
    if name in points:
        point = points[name][0]
        try:
            plugin = point.load()
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise ClbenchError(
                f"The {kind} {name!r} from {package(point)} failed to load: {cause}"
            ) from error
    elif ":" in name:
        plugin = import_class(name)
    else:
        raise unknown(kind, name, points)
    require_plugin(kind, plugin, name)
    return plugin


def is_trusted(kind: Kind, name: str) -> bool:
    """Whether a name from a stored file may be loaded: it must not pick a module to import."""
    first = name.partition(":")[0]
    return first in registered(kind) or (":" in name and first in sys.modules)


def require_plugin(kind: Kind, plugin: Any, name: str) -> None:
    base = _BASES[kind]
    if not (isinstance(plugin, type) and issubclass(plugin, base)):
        raise ClbenchError(f"{name} isn't a {kind}: subclass clbench.{base.__name__}.")
    if inspect.isabstract(plugin):
        missing = ", ".join(sorted(vars(plugin)["__abstractmethods__"]))
        raise ClbenchError(f"{name} must define {missing}.")
    own = vars(plugin)
    declared = inspect.get_annotations(plugin).values()
    if "__dataclass_fields__" not in own and any("ClassVar" not in str(h) for h in declared):
        raise ClbenchError(f"{name} has fields, but lacks the @dataclass decorator.")


def name_of(kind: Kind, plugin: type) -> str:
    """Return a class's registered name, or else `module:Class`."""
    path = f"{plugin.__module__}:{plugin.__qualname__}"
    return next((name for name, ps in registered(kind).items() if ps[0].value == path), path)


def import_class(name: str) -> Any:
    module_name, _, class_name = name.partition(":")
    # A console script, unlike `python -m`, doesn't look in the working folder.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if module_name.endswith(".py") or "/" in module_name or not module_name.strip("."):
        raise ClbenchError(f"{module_name!r} isn't a module name. For my.py, write my:Class.")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise ClbenchError(
            f"There is no module {module_name!r} in this folder or on the Python path."
        ) from None
    if not hasattr(module, class_name):
        classes = (name for name, thing in vars(module).items() if isinstance(thing, type))
        raise unknown(f"class in {module_name}", class_name, classes)
    return getattr(module, class_name)
