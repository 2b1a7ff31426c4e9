"""A function's code without its comments and layout, and what it refers to.

The tree comes from the source only if that still compiles to the code that runs. Otherwise, as
after an edit or `exec`, the bytecode stands in.
"""

import ast
import copy
import dis
import linecache
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from types import CodeType
from typing import Any

from clbench.config.identity.neutral import Neutrals, at_neutral_values, rebound

Chain = tuple[Any, ...]
"""A name with the attributes and (key,) items that follow it: `a.b["c"]` is ("a", "b", ("c",))."""

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_UNSPOKEN = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx", "simple"}
_READERS = re.compile(r"load|read|^open$|^from_?file$|^genfromtxt$")
_WRITE_MODE = re.compile(r"[bt+]*[wax][bt+]*")


@dataclass
class Syntax:
    text: str
    chains: list[Chain] = field(default_factory=list)
    """What it refers to, in order."""
    outer: set[str] = field(default_factory=set)
    """The names that it looks up in its module."""
    imports: list[tuple[str, str, str]] = field(default_factory=list)
    """For each import within it: the name that is bound, the module, and the member if any."""
    strings: list[str] = field(default_factory=list)
    read: list[str | Chain] = field(default_factory=list)
    """The texts and names that it passes to a call which reads a file."""
    rebound: set[str] = field(default_factory=set)
    """The attributes that it assigns to."""


def syntax_of(code: CodeType, neutrals: Neutrals = ()) -> Syntax:
    # Equal code objects may come from other files, or have other decorators and defaults.
    return _syntax(code, id(code), neutrals)


@cache
def _syntax(code: CodeType, key: int, neutrals: Neutrals) -> Syntax:
    if (tree := _tree(code, key)) is None:
        return _from_bytecode(code)
    assigned = rebound(tree)
    if neutrals:
        tree = at_neutral_values(copy.deepcopy(tree), neutrals)
    outer = {step.argval for step in _steps(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    decorators = getattr(tree, "decorator_list", [])
    outer |= {n.id for part in decorators for n in ast.walk(part) if isinstance(n, ast.Name)}
    found = Syntax(_spelt(tree), list(_chains(tree)), outer, rebound=assigned)
    for node in _nodes(tree):
        found.imports += _imports(node)
        found.strings += _strings([node])
        for part in _read_by(node) if isinstance(node, ast.Call) else ():
            found.read += [*_strings(_nodes(part)), *_chains(part)]
    return found


@cache
def _tree(code: CodeType, key: int) -> _Function | None:
    """This is cached, so a later edit of the file leaves the running code's identity alone."""
    linecache.checkcache(file := code.co_filename)
    for compiled, trees in _functions("".join(linecache.getlines(file))).get(code.co_name, ()):
        same = compiled.co_qualname == code.co_qualname and len(trees) == 1
        if same and (compiled == code or _bytecode(compiled) == _bytecode(code)):
            return trees[0]
    return None


@lru_cache(64)
def _functions(source: str) -> dict[str, list[tuple[CodeType, list[_Function]]]]:
    """Return each function's code by name, with the trees that start on its line."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(source)
            top = compile(module, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}
    trees, found = defaultdict(list), defaultdict(list)
    for node in ast.walk(module):
        if isinstance(node, _Function):
            line = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
            trees[getattr(node, "name", "<lambda>"), line].append(node)
    for code in _nested(top):
        found[code.co_name].append((code, trees[code.co_name, code.co_firstlineno]))
    return found


def _parts(node: ast.AST) -> Iterator[tuple[str, Any]]:
    """Yield the fields that bear on what a node does. Empty ones vary with Python's version."""
    for name, value in ast.iter_fields(node):
        if isinstance(value, list):
            value = [item for item in value if not _is_silent(item)]
        if name not in _UNSPOKEN and value is not None and value != []:
            yield name, value


def _is_silent(node: Any) -> bool:
    docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    annotation = isinstance(node, ast.AnnAssign) and node.value is None
    return docstring or annotation or isinstance(node, ast.Pass)


def _spelt(node: Any) -> str:
    if isinstance(node, list):
        return f"[{','.join(map(_spelt, node))}]"
    if isinstance(node, ast.AnnAssign) and node.value:
        node = ast.Assign([node.target], node.value, lineno=0)
    if not isinstance(node, ast.AST):
        return repr(node)
    return f"{type(node).__name__}({','.join(f'{k}={_spelt(v)}' for k, v in _parts(node))})"


def _children(node: ast.AST) -> Iterator[ast.AST]:
    for _, value in _parts(node):
        yield from (
            v for v in (value if isinstance(value, list) else [value]) if isinstance(v, ast.AST)
        )


def _nodes(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for child in _children(node):
        yield from _nodes(child)


def _chains(node: ast.AST) -> Iterator[Chain]:
    if chain := _chain(node):
        yield chain
    else:
        for child in _children(node):
            yield from _chains(child)


def _chain(node: ast.AST) -> Chain:
    match node:
        case ast.Name(name):
            return (name,)
        case ast.Attribute(owner, name) if start := _chain(owner):
            return *start, name
        case ast.Subscript(owner, ast.Constant(key)) if start := _chain(owner):
            return *start, (key,)
    return ()


def _strings(nodes: Any) -> list[str]:
    return [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]


def _imports(node: ast.AST) -> list[tuple[str, str, str]]:
    if isinstance(node, ast.Import):
        return [(alias.asname or "", alias.name, "") for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        module = "." * node.level + (node.module or "")
        return [(alias.asname or alias.name, module, alias.name) for alias in node.names]
    return []


def _read_by(call: ast.Call) -> list[ast.expr]:
    """Return what may name the file in `torch.load(path)`, `path.read_text()` and their like."""
    name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    if not _READERS.search(name) or any(map(_WRITE_MODE.fullmatch, _strings(arguments))):
        return []
    return arguments[:1] + ([call.func.value] if isinstance(call.func, ast.Attribute) else [])


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _steps(code: CodeType) -> list[dis.Instruction]:
    return [step for part in _nested(code) for step in dis.get_instructions(part)]


def _bytecode(code: CodeType) -> str:
    def operand(value: Any) -> Any:
        if isinstance(value, frozenset):
            return sorted(map(repr, value))
        return value.co_name if isinstance(value, CodeType) else value

    shapes = [(part.co_varnames, part.co_exceptiontable) for part in _nested(code)]
    return repr([shapes, [(step.opname, operand(step.argval)) for step in _steps(code)]])


def _from_bytecode(code: CodeType) -> Syntax:
    found, chained = Syntax(_bytecode(code)), False
    for step in _steps(code):
        if chained and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            found.chains[-1] += (step.argval,)
        elif chained := step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
            found.chains.append((step.argval,))
            found.outer |= set() if step.opname == "LOAD_DEREF" else {step.argval}
        elif step.opname == "IMPORT_NAME":
            found.imports.append((step.argval, step.argval, ""))
            found.chains.append((step.argval,))
        elif step.opname == "LOAD_CONST" and isinstance(step.argval, str):
            found.strings.append(step.argval)
    return found
