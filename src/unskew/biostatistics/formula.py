"""A model's formula, as R writes it. formulaic works out its terms."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import formulaic
from formulaic.errors import FormulaicError

from unskew.biostatistics.expressions import called, columns_in, constant
from unskew.errors import InputError

LONGEST, MOST_TERMS = 20_000, 500
_QUOTED = re.compile(r"""(`[^`]*`|"[^"]*"|'[^']*')""")
_FACTORS, _SPLINES = ("factor", "as.factor", "C", "relevel"), ("ns", "bs", "cr")
_SPECIALS = ("offset", "strata", "cluster")


@dataclass(frozen=True)
class Variable:
    """What a term multiplies: an expression, and how its values become columns."""

    name: str
    expression: ast.expr
    kind: Literal["plain", "factor", "cut", "ns", "bs"] = "plain"
    order: tuple[str, ...] = ()
    """A factor's first levels, of which the very first is its reference."""
    knots: tuple[float, ...] = ()
    """A spline's inner ones, or the breaks of a cut."""
    boundary: tuple[float, ...] = ()
    freedom: int = 0
    right: bool = True

    @classmethod
    def of(cls, node: ast.expr) -> Self:
        function = called(node)
        if not (
            isinstance(node, ast.Call) and node.args and function in (*_FACTORS, *_SPLINES, "cut")
        ):
            [*columns_in(node)]
            return cls(_text(node), node)
        inner = cls.of(node.args[0])
        if inner.kind in _SPLINES or (inner.kind != "plain" and function not in _FACTORS):
            raise InputError(f"In the formula, {_text(node)} cannot take {inner.name}.")
        if function in _FACTORS:
            kind = inner.kind if inner.kind == "cut" else "factor"
            return replace(inner, kind=kind, order=(*_first_levels(node), *inner.order))
        if function == "cut":
            given = _arguments(node, "breaks", "right")
            knots = _rising(given.get("breaks"), 3, node)
            return replace(inner, kind="cut", knots=knots, right=bool(given.get("right", True)))
        given = _arguments(node, "df", "knots", "Boundary_knots")
        spline: Literal["bs", "ns"] = "bs" if function == "bs" else "ns"
        knots, fewest = _rising(given.get("knots", []), 0, node), 3 if spline == "bs" else 1
        freedom = len(knots) + fewest if knots else given.get("df", fewest)
        if freedom not in range(fewest, 21):
            raise InputError(f"In the formula, {_text(node)} needs a df from {fewest} to 20.")
        boundary = _rising(given.get("Boundary_knots", []), 0, node)
        if len(boundary) not in (0, 2):
            raise InputError(f"In the formula, {_text(node)} needs two Boundary.knots.")
        name = f"{function}({inner.name})"
        return cls(name, inner.expression, spline, (), knots, boundary, int(freedom))


@dataclass(frozen=True)
class Formula:
    text: str
    outcome: Variable
    """For a Cox model, whether the event happened."""
    times: tuple[Variable, ...]
    """For a Cox model, any start of each row's follow-up, and its end."""
    terms: tuple[tuple[Variable, ...], ...]
    specials: dict[str, list[Variable]]
    """The arguments of offset, strata and cluster."""
    dotted: tuple[str, ...]
    """The columns that a dot stands for."""

    @classmethod
    def parse(cls, text: str, columns: Sequence[str] = ()) -> Self:
        """A dot stands for those of the `columns` that are not in the outcome."""
        left, tilde, right = _in_python(text).partition("~")
        if not (tilde and left.strip()) or len(text) > LONGEST:
            raise InputError(f"A formula is like y ~ a + b, in at most {LONGEST:,} characters.")
        if re.search("[<>=]", re.sub(r"\(.*\)", "", _QUOTED.sub("", left))):
            left = f"I({left.strip()})"
        *times, outcome = _outcome(_terms(left, ())[1:])
        taken = {name.casefold() for v in (*times, outcome) for name in columns_in(v.expression)}
        terms, specials = [], {name: list[Variable]() for name in _SPECIALS}
        has_dot = re.search(r"(?<![\w.])\.(?![\w.])", _QUOTED.sub("", right))
        dotted = sorted(name for name in columns if has_dot and name.casefold() not in taken)
        found = _terms(right, dotted)
        if not found or found[0] != []:
            raise InputError("Each site has an intercept of its own, so leave out 0 and -1.")
        for term in found[1:]:
            if isinstance(call := term[0], ast.Call) and called(call) in _SPECIALS and not term[1:]:
                specials[called(call)] += map(Variable.of, call.args)
            else:
                terms.append(tuple(map(Variable.of, term)))
        if not 0 < len(terms) <= MOST_TERMS:
            raise InputError(f"A formula needs from 1 to {MOST_TERMS} terms after the ~.")
        formula = cls(text, outcome, tuple(times), tuple(terms), specials, tuple(dotted))
        every = [v for term in terms for v in term]
        named = {v.name: (v.kind, v.order, v.knots, v.freedom) for v in every}
        for twin in (v for v in every if named[v.name] != (v.kind, v.order, v.knots, v.freedom)):
            raise InputError(
                f"The formula writes {twin.name} in two ways. Write it alike throughout."
            )
        if outcome.name in named:
            raise InputError(f"{outcome.name} is on both sides of the formula.")
        return formula

    @property
    def predictors(self) -> list[Variable]:
        return [*{v.name: v for term in self.terms for v in term}.values()]

    @property
    def variables(self) -> list[Variable]:
        specials = (v for each in self.specials.values() for v in each)
        return [self.outcome, *self.times, *self.predictors, *specials]

    @cached_property
    def compared(self) -> dict[Variable, list[str]]:
        """The columns that are tested for some values, which all sites must spell alike."""
        named = {v.name: v for v in self.variables}
        found = defaultdict(list)
        for node in (node for v in self.variables for node in ast.walk(v.expression)):
            match node:
                case ast.Compare(
                    ast.Name() | ast.Attribute(), [ast.Eq() | ast.NotEq()], [ast.Constant(value)]
                ):
                    column = named.setdefault(_text(node.left), Variable.of(node.left))
                    found[column].append(str(value))
        return dict(found)

    @property
    def columns(self) -> list[str]:
        return [*{name: 0 for v in self.variables for name in columns_in(v.expression)}]


def _in_python(text: str) -> str:
    """Outside quotes. Python's own ^, & and | would bind in another order."""
    parts = _QUOTED.split(text.replace("Boundary.knots", "Boundary_knots"))
    for old, new in ((r"\^", "**"), ("&+", " and "), (r"\|+", " or "), (r"\bas\.factor", "factor")):
        parts[::2] = [re.sub(old, new, part) for part in parts[::2]]
    return "".join(parts)


def _terms(side: str, columns: Sequence[str]) -> list[list[ast.expr]]:
    """The intercept is the term without factors."""
    for power in re.findall(r"\)\s*\*\*\s*(\d+)", side):
        if int(power) > 3:
            raise InputError("A formula's interactions go up to ^3.")
    if any(part.count("*") - 2 * part.count("**") > 6 for part in side.split("+")):
        raise InputError("A formula's term has at most seven factors.")
    context = {"__formulaic_variables_available__": [*columns]}
    try:
        terms: Any = formulaic.Formula.from_spec(side, context=context)
        return [[*_factors(term.factors)] for term in terms]
    except (FormulaicError, SyntaxError, AttributeError, RecursionError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"The formula cannot be read at {side.strip()[:200]!r}: {cause}") from None


def _factors(factors: Any) -> Iterator[ast.expr]:
    for factor in factors:
        if factor.eval_method.value == "lookup":
            yield ast.Name(factor.expr)
        elif factor.eval_method.value == "python":
            yield _parsed(factor.expr)
        elif factor.expr != "1":
            raise InputError(f"A term cannot be {factor.expr}. Put arithmetic in I(...).")


def _parsed(code: str) -> ast.expr:
    """Python has no backticks, so such names are put in afterwards."""
    names = dict(enumerate(re.findall("`([^`]*)`", code)))
    places = iter(names)
    tree = ast.parse(re.sub("`[^`]*`", lambda _: f"_name_{next(places)}", code), mode="eval")
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and (found := re.fullmatch(r"_name_(\d+)", node.id)):
            node.id = names.get(int(found[1]), node.id)
    return tree.body


def _outcome(terms: list[list[ast.expr]]) -> list[Variable]:
    match terms:
        case [[ast.Call() as call]] if called(call) == "Surv":
            named = {each.arg: each.value for each in call.keywords}
            nodes = [*call.args, *(named.pop(k) for k in ("time", "time2", "event") if k in named)]
            if named or len(nodes) not in (2, 3):
                raise InputError("Write Surv(time, event), or Surv(start, stop, event).")
            return [*map(Variable.of, nodes)]
        case [[node]] if (outcome := Variable.of(node)).kind in ("plain", "factor"):
            return [outcome]
    raise InputError("A formula has one outcome before the ~, as in y ~ a + b.")


def _first_levels(call: ast.Call) -> list[str]:
    """From `ref=`, `levels=`, or a treatment contrast as patsy and formulaic write it."""
    levels: list[Any] = []
    for name, node in [
        *((None, a) for a in call.args[1:]),
        *((k.arg, k.value) for k in call.keywords),
    ]:
        if isinstance(node, ast.Call) and called(node) in ("Treatment", "contr.treatment"):
            levels += map(constant, [*node.args, *(each.value for each in node.keywords)])
        elif name in (None, "ref", "levels"):
            levels += value if isinstance(value := constant(node), list) else [value]
        else:
            raise InputError(f"In the formula, {called(call)} takes ref or levels, but no {name}.")
    return [level if isinstance(level, str) else f"{level:.15g}" for level in levels]


def _arguments(call: ast.Call, *names: str) -> dict[Any, Any]:
    given: dict[Any, ast.expr] = dict(zip([*names, None], call.args[1:], strict=False))
    given |= {each.arg: each.value for each in call.keywords}
    if given.keys() - {*names}:
        raise InputError(f"In the formula, {called(call)} takes only {' and '.join(names)}.")
    return {name: constant(node) for name, node in given.items()}


def _rising(values: Any, fewest: int, call: ast.Call) -> tuple[float, ...]:
    values = [values] if isinstance(values, float) else values
    are_numbers = isinstance(values, list) and all(isinstance(each, float) for each in values)
    if not (are_numbers and fewest <= len(values) and values == sorted({*values})):
        raise InputError(
            f"In the formula, {_text(call)} needs rising numbers, as in c(40, 60, 80)."
        )
    return tuple(values)


def _text(node: ast.expr) -> str:
    return ast.unparse(node).replace(" ** ", "^")
