"""Whole-number expressions with `+ - * //`, as written in renames and recipes."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from functools import lru_cache

from tensorgraft.errors import PatternError

MAX_LENGTH = 200

_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


def evaluate(expression: str, lookup: Callable[[str], int]) -> int:
    """The value of `expression`. `lookup` gives the value of each name, dotted ones included."""

    def value(node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        if isinstance(node, ast.UnaryOp):
            return -value(node.operand)
        if isinstance(node, ast.Constant) and isinstance(node.value, int):
            return node.value
        return lookup(_dotted(node))

    try:
        return value(_parse(expression)[0])
    except ZeroDivisionError:
        raise PatternError(f"{expression!r} divides by zero") from None


def names_in(expression: str) -> tuple[str, ...]:
    """The names that `expression` uses."""
    return _parse(expression)[1]


@lru_cache(maxsize=1024)
def _parse(expression: str) -> tuple[ast.expr, tuple[str, ...]]:
    def names(node: ast.expr) -> tuple[str, ...]:
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            return names(node.left) + names(node.right)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return names(node.operand)
        if isinstance(node, ast.Constant) and type(node.value) is int:
            return ()
        return (_dotted(node),)

    if len(expression) > MAX_LENGTH:
        raise PatternError(f"an expression may have at most {MAX_LENGTH} characters")
    try:
        tree = ast.parse(expression.strip(), mode="eval").body
        return tree, names(tree)
    except (SyntaxError, ValueError, MemoryError):
        raise PatternError(
            f"{expression!r} is not an expression of whole numbers, names and + - * //"
        ) from None


def _dotted(node: ast.expr) -> str:
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    raise ValueError(node)
