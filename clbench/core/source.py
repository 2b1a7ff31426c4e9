"""A digest of a plugin's code, so that an edited method never returns its old result."""

import ast
import hashlib
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any, ClassVar

from torch import nn

from clbench.core.data import fingerprint


class Plugin:
    """The base of scenarios and strategies."""

    _files_digest: ClassVar[str | None] = None

    def __init_subclass__(cls) -> None:
        # Read at import: a file that is edited later no longer holds the code that runs.
        cls._files_digest = _digest_of_files(cls.__module__)


def source_digest(plugin: type) -> str:
    """Digest the files behind a class and its bases or, for a notebook's class, its bytecode."""
    parts = [plugin.__qualname__]
    for base in plugin.__mro__:
        file = getattr(sys.modules.get(base.__module__), "__file__", None)
        if base is object or base.__module__.split(".")[0] == "clbench":
            continue
        if issubclass(base, Plugin) or not (file and _is_library(file)):
            files = vars(base).get("_files_digest") or _digest_of_files(base.__module__)
            parts.append(files or "".join(_describe(base, base.__module__, set())))
            if "<locals>" in base.__qualname__:
                parts.append(repr(_made_with(base)))
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:16]


def _made_with(made: type) -> list[Any]:
    """Return the plain values that a function built into a class: its file doesn't show them."""
    members = [member for name, member in vars(made).items() if not name.startswith("_")]
    for function in filter(inspect.isfunction, vars(made).values()):
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # An empty cell.
                members.append(cell.cell_contents)
    plain = [member for member in members if isinstance(member, int | float | str | None)]
    return plain + [
        list(_describe(m.__code__, "", set())) for m in members if inspect.isfunction(m)
    ]


def module_digest(module: nn.Module) -> str:
    """Name a PyTorch module by its code, its structure and its weights."""
    code = sorted({source_digest(type(part)) for part in module.modules()})
    plain = [
        sorted((k, repr(v)) for k, v in vars(part).items() if isinstance(v, int | float | str))
        for part in module.modules()
    ]
    text = repr([code, plain, str(module), fingerprint(*module.state_dict().values())])
    return f"<{type(module).__name__} {hashlib.sha256(text.encode()).hexdigest()[:16]}>"


def harness_digest() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def _digest_of_files(root: str) -> str | None:
    """Digest a module, and what it imports from its own package or from the user's files."""
    texts: dict[str, bytes] = {}
    waiting = [(root, getattr(sys.modules.get(root), "__file__", None))]
    while waiting:
        name, file = waiting.pop()
        if name in texts or not file or not Path(file).is_file():
            continue
        package = name.split(".")[0]
        if package == "clbench" or (package != root.split(".")[0] and _is_library(file)):
            continue
        texts[name] = Path(file).read_bytes()
        if file.endswith(".py"):
            parent = name if Path(file).stem == "__init__" else name.rpartition(".")[0]
            waiting += [(found, _locate(found)) for found in _imports(texts[name], parent)]
    return hashlib.sha256(b"".join(sorted(texts.values()))).hexdigest() if texts else None


def _is_library(file: str) -> bool:
    """Tell Python's own and installed files from ones that a user edits."""
    in_stdlib = Path(file).is_relative_to(sysconfig.get_path("stdlib"))
    return in_stdlib or any(map(_holds_installs, Path(file).parents))


@cache
def _holds_installs(folder: Path) -> bool:
    return any(folder.glob("*.dist-info"))


def _imports(text: bytes, parent: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (parent or not node.level):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), parent)
            yield module
            yield from (f"{module}.{alias.name}" for alias in node.names)


def _locate(module: str) -> str | None:
    """Find a module's file without importing it, as it may be imported late or not at all."""
    top, *rest = module.split(".")
    if top in sys.modules:
        folders = getattr(sys.modules[top], "__path__", ())
        file = getattr(sys.modules[top], "__file__", None)
    elif spec := importlib.util.find_spec(top):
        folders, file = spec.submodule_search_locations or (), spec.origin
    else:
        return None
    if not rest:
        return file
    stems = [Path(folder, *rest) for folder in folders]
    files = [path for stem in stems for path in (stem / "__init__.py", stem.with_suffix(".py"))]
    return next((str(path) for path in files if path.is_file()), None)


def _describe(thing: Any, module: str, seen: set[int]) -> Iterator[str]:
    """Spell out code that has no file, with the functions and constants that it refers to."""
    if isinstance(thing, int | float | str | bytes | None):
        yield repr(thing)
        return
    if id(thing) in seen:
        return
    seen.add(id(thing))
    parts: list[Any] = []
    if isinstance(thing, CodeType):
        parts = [thing.co_code, *thing.co_names, *thing.co_consts]
    elif isinstance(thing, tuple | list):
        parts = list(thing)
    elif isinstance(thing, set | frozenset):
        parts = sorted(map(repr, thing))
    elif isinstance(thing, dict):
        parts = [*thing, *thing.values()]
    elif isinstance(thing, staticmethod | classmethod | property):
        parts = [thing.fget if isinstance(thing, property) else thing.__func__]
    elif inspect.ismodule(thing):
        parts = [] if thing.__name__ in sys.stdlib_module_names else [_outside(thing.__name__)]
    elif not (inspect.isclass(thing) or inspect.isfunction(thing)):
        return
    elif thing.__module__ != module:
        parts = [_outside(thing.__module__)]
    elif inspect.isclass(thing):
        skipped = ("__doc__", "__firstlineno__", "__slotnames__")
        parts = [member for name, member in vars(thing).items() if name not in skipped]
    else:
        parts = [thing.__code__, thing.__defaults__, thing.__kwdefaults__]
        parts += [cell.cell_contents for cell in thing.__closure__ or ()]
        parts += [thing.__globals__.get(name) for name in _names(thing.__code__)]
    for part in parts:
        yield from _describe(part, module, seen)


def _outside(module: str) -> str | None:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return None if _is_library(file) else _digest_of_files(module)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
