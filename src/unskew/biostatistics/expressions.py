"""What a formula's variables may compute from a table's columns.

A study's formula comes from its coordinator, so it is read as a tree and never run as code.
"""

import ast
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from unskew.errors import InputError
from unskew.metrics import Array
from unskew.names import code_of, key_of

_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    **{name: getattr(np, name) for name in ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs")},
    "I": np.positive,
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.And: np.minimum,
    ast.Or: np.maximum,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_CONSTANTS = {"TRUE": 1.0, "FALSE": 0.0}
KNOWN = "log, sqrt, exp, abs, I, factor, relevel, cut, ns, bs, offset, strata, cluster and Surv"


@dataclass(frozen=True)
class Categories:
    codes: Array
    """Each row's place among the levels, or -1 for a gap."""
    levels: tuple[str, ...]
    """As they are spelt. They match by `code_of`."""

    @classmethod
    def of(cls, values: "Values") -> "Categories":
        if isinstance(values, Categories):
            return values
        levels, codes = np.unique(values, return_inverse=True)
        texts = tuple(f"{level:.15g}" for level in levels[~np.isnan(levels)])
        return cls(np.where(np.isnan(values), -1, codes), texts)

    def __getitem__(self, rows: Array) -> "Categories":
        """With only the levels that those rows have."""
        held, codes = np.unique(self.codes[rows], return_inverse=True)
        has_gaps = len(held) and held[0] < 0
        return Categories(codes - int(has_gaps), tuple(self.levels[k] for k in held[held >= 0]))

    def has(self, level: str) -> Array:
        is_it = [code_of(each) == code_of(level) for each in self.levels]
        return np.array([*is_it, False]).take(self.codes)  # a gap's code is the last place


Values = Array | Categories


def gaps_in(values: Values) -> Array:
    return values.codes < 0 if isinstance(values, Categories) else np.isnan(values)


def called(node: ast.expr) -> str:
    """The name of the function, if it is a call. NumPy's are spelt as in Python's formulas too."""
    return ast.unparse(node.func).removeprefix("np.") if isinstance(node, ast.Call) else ""


def constant(node: ast.expr) -> Any:
    """A number, a text, or a list of them as in `c(1, 2)`."""
    match node:
        case ast.Call(args=items) if called(node) == "c":
            return [*map(constant, items)]
        case ast.List(elts=items):
            return [*map(constant, items)]
        case ast.UnaryOp(op=ast.USub()) if isinstance(value := constant(node.operand), float):
            return -value
        case ast.Name(id=name) if name in (*_CONSTANTS, "Inf"):
            return _CONSTANTS.get(name, np.inf)
        case ast.Constant(value=str(text)):
            return text
        case ast.Constant(value=int(number) | float(number)) if abs(number) < 1e300:
            return float(number)
    raise InputError(f"In the formula, {ast.unparse(node)} must be a number or a text in quotes.")


def columns_in(node: ast.expr) -> Iterator[str]:
    """It also refuses whatever `evaluate` does not know."""
    match node:
        case ast.Name(id=name):
            yield from [name] * (name not in _CONSTANTS)
        case ast.Attribute(value=ast.Name() | ast.Attribute()):  # R's names may hold dots
            yield ast.unparse(node)
        case ast.Constant():
            constant(node)
        case _:
            for operand in _parts(node)[1]:
                yield from columns_in(operand)


def evaluate(node: ast.expr, columns: Mapping[str, Values]) -> Any:
    """`columns` go by their keys. A gap gives a gap, and what has no value gives infinity."""
    if isinstance(node, ast.Constant) or ast.unparse(node) in _CONSTANTS:
        return constant(node)
    if isinstance(node, ast.Name | ast.Attribute):
        return columns[key_of(ast.unparse(node))]
    function, nodes = _parts(node)
    operands = [evaluate(each, columns) for each in nodes]
    if called(node) == "I":
        return operands[0]
    masks = (gaps_in(each) for each in operands if not isinstance(each, str))
    gaps = reduce(operator.or_, masks, np.array(False))
    if any(isinstance(each, Categories | str) for each in operands):
        if function not in (operator.eq, operator.ne) or isinstance(operands[1], Categories):
            raise InputError(f"In the formula, {ast.unparse(node)} calculates with text.")
        level = operands[1] if isinstance(operands[1], str) else f"{operands[1]:.15g}"
        operands = [Categories.of(operands[0]).has(level), True]
    with np.errstate(all="ignore"):
        values = reduce(function, operands) if len(operands) > 1 else function(operands[0])
    return np.where(gaps, np.nan, np.where(np.isnan(values), np.inf, values))


def banded(values: Array, breaks: list[float], right: bool) -> Categories:
    """As R's `cut`, but a value outside the breaks gets the level that is empty text."""
    form = "({:g},{:g}]" if right else "[{:g},{:g})"
    levels = [form.format(*breaks[k : k + 2]) for k in range(len(breaks) - 1)]
    places = np.searchsorted(breaks, values, "left" if right else "right") - 1
    bands = Categories(np.where(places < 0, len(levels), places), (*levels, ""))
    return replace(bands, codes=np.where(np.isnan(values), -1, bands.codes))


def _parts(node: ast.expr) -> tuple[Callable[..., Any], list[ast.expr]]:
    match node:
        case ast.Call(args=[operand], keywords=[]) if called(node) in _FUNCTIONS:
            return _FUNCTIONS[called(node)], [operand]
        case ast.BinOp(op=op) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)], [node.left, node.right]
        case ast.UnaryOp(op=ast.USub()):
            return np.negative, [node.operand]
        case ast.BoolOp(op=op):
            return _OPERATORS[type(op)], node.values
        case ast.Compare(ops=[op], comparators=[other]) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)], [node.left, other]
    raise InputError(f"A formula cannot hold {ast.unparse(node)}. It knows {KNOWN}.")
