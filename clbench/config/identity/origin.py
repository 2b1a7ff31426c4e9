"""Tell code that a user or a plugin owns, which is digested, from libraries, which are named."""

import importlib.util
import re
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from clbench.config import plugins

_MEMBER = re.compile(r"([^\W\d][\w.]*):([^\W\d][\w./-]*)")
_MADE_BY_EXTENSIONS = ("_cython_", "pybind11_")
_STDLIB = Path(sysconfig.get_path("stdlib"))


def package_of(module: str) -> str:
    return module.partition(".")[0]


def place_of(module: str) -> str | None:
    """Return the file or folder of an imported module, or else of its package."""
    for name in module, package_of(module):
        found = getattr(sys.modules.get(name), "__dict__", {})
        if place := found.get("__file__") or next(iter(found.get("__path__") or ()), None):
            return str(place)
    return None


def location(module: str) -> str | None:
    """Return where a module's package is, without importing it."""
    if package_of(module) in sys.modules:
        return place_of(module)
    if not (spec := importlib.util.find_spec(package_of(module))):
        return None
    folders = spec.submodule_search_locations or ()
    return spec.origin if spec.has_location else next(iter(folders), None)


def modules_named(text: str) -> Iterator[tuple[str, str]]:
    """Yield each `module:member` in a setting's text, if there is such a module."""
    for part in text.split(","):
        if found := _MEMBER.fullmatch(part.strip()):
            plugins.look_in_working_folder()
            if package_of(found[1]) in sys.modules or location(found[1]):
                yield found[1], found[2]


def is_own(module: str, place: str | None, packages: frozenset[str] = frozenset()) -> bool:
    """A package with plugins is its own code, even if installed. So is a notebook."""
    package = package_of(module)
    if package == "clbench" or package.startswith(_MADE_BY_EXTENSIONS):
        return False
    if package in packages or package in _with_plugins():
        return True
    return not is_installed(place) if place else package not in sys.stdlib_module_names


@cache
def is_installed(place: str) -> bool:
    path = Path(place)
    return path.is_relative_to(_STDLIB) or any(map(_holds_installs, path.parents))


@cache
def _holds_installs(folder: Path) -> bool:
    return any(folder.glob("*.dist-info"))


@cache
def _with_plugins() -> frozenset[str]:
    points = [*plugins.registered("scenario").values(), *plugins.registered("strategy").values()]
    return frozenset(package_of(point.module) for own in points for point in own)
