"""Simplify a method's tree to what it does while settings have their neutral values.

Making a literal a setting, or adding a branch behind one, then leaves the tree as it was.
"""

import ast
import operator
from collections.abc import Callable
from typing import Any

Neutrals = tuple[tuple[str, str], ...]
"""Settings' names, each with the `repr` of its value."""


_UNKNOWN: Any = object()
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_IDENTITIES: dict[type, int] = {ast.Add: 0, ast.Sub: 0, ast.Mult: 1, ast.Div: 1, ast.Pow: 1}


def at_neutral_values[Tree: ast.AST](method: Tree, neutrals: Neutrals) -> Tree:
    """This changes the tree in place."""
    first = next((node.arg for node in ast.walk(method) if isinstance(node, ast.arg)), "")
    return _Simplifier(first, dict(neutrals)).visit(method)


def rebound(method: ast.AST) -> set[str]:
    """Return the attributes that a method gives other values. They can't be taken as known."""
    names: set[str] = set()
    for node in ast.walk(method):
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            names.add(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("replace"):
            names.update(keyword.arg or "" for keyword in node.keywords)
    return names


class _Simplifier(ast.NodeTransformer):
    """Only what follows from a setting is folded: the rest must stay as the older code had it."""

    def __init__(self, owner: str, values: dict[str, str]) -> None:
        self.owner, self.values = owner, values
        self.known: dict[ast.AST, Any] = {}

    def _literal(self, text: str) -> ast.expr:
        node = ast.parse(text, mode="eval").body
        self.known[node] = ast.literal_eval(node)
        return node

    def _value(self, node: ast.AST) -> Any:
        return self.known.get(node, _UNKNOWN)

    def visit(self, node: ast.AST) -> Any:
        match node := self.generic_visit(node):
            case ast.Attribute(ast.Name(self.owner), name) if name in self.values:
                return self._literal(self.values[name])
            case ast.If(test, body, other) | ast.IfExp(test, body, other) if test in self.known:
                return body if self.known[test] else other
            case ast.UnaryOp(ast.Not(), operand) if operand in self.known:
                return self._literal(repr(not self.known[operand]))
            case ast.Compare(left, [op], [right]) if left in self.known or right in self.known:
                try:
                    sides = ast.literal_eval(left), ast.literal_eval(right)
                    return self._literal(repr(_COMPARISONS[type(op)](*sides)))
                except (ValueError, TypeError):
                    return node
            case ast.BoolOp(op, [first, *rest]) if first in self.known:
                if bool(self.known[first]) == isinstance(op, ast.Or):
                    return first
                return rest[0] if len(rest) == 1 else self.visit(ast.BoolOp(op, rest))
            case ast.BinOp(left, op, right) if type(op) in _IDENTITIES:
                if self._value(right) == _IDENTITIES[type(op)]:
                    return left
                if (
                    isinstance(op, ast.Add | ast.Mult)
                    and self._value(left) == _IDENTITIES[type(op)]
                ):
                    return right
        return node
