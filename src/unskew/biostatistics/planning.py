"""From the sites' descriptions to one coding of the variables, and to where the fit starts."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from unskew.biostatistics.curves import round_times
from unskew.biostatistics.design import Levels, column_names, knots_of, ordered, variables_by_column
from unskew.biostatistics.formula import Formula, Variable
from unskew.biostatistics.messages import Description, Outline, Plan, Question
from unskew.biostatistics.options import FamilyName, RegressionOptions
from unskew.biostatistics.table_one import hidden_cells
from unskew.data.disagreements import disagreements
from unskew.data.scaling import Spread, Sums
from unskew.errors import InputError
from unskew.metrics import Array
from unskew.names import code_of, find_twins, key_of
from unskew.tasks.events import events_among
from unskew.text import some

MOST_COLUMNS = 500
FOLLOWED = 0.95
"""The curves end at this quantile of the follow-up."""

Descriptions = Mapping[str, Description]


def described(formula: Formula) -> list[Variable]:
    """Those of Table 1."""
    return [*formula.predictors, *formula.times[-1:], formula.outcome]


def first_levels(variable: Variable, options: RegressionOptions) -> tuple[str, ...]:
    dictionary = options.naming.dictionary
    entry = dictionary and dictionary.entries.get(key_of(variable.name))
    return (*variable.order, *(entry.levels if entry else ()))


def usual_family(formula: Formula, values: Sequence[str] | None) -> FamilyName:
    """`values` are the outcome's, if it has few."""
    if formula.times or formula.specials["offset"]:
        return "cox" if formula.times else "poisson"
    return "logistic" if values and len(values) <= 2 else "linear"


def event_of(formula: Formula, values: Sequence[str]) -> str:
    """Of an outcome's two. Taking the second, as R does, would model the controls of cases."""
    if formula.outcome.order:
        return values[-1]
    name = formula.outcome.name
    value = values[-1] if values[-1].isdigit() else f'"{values[-1]}"'
    way_out = f"Say which value is, as in {name} == {value} ~ ..."
    meant = [value for value, is_event in events_among(values, name, way_out).items() if is_event]
    if len(meant) != 1:
        raise InputError(f"{name} holds {some(values)}, and neither is the event alone. {way_out}")
    return meant[0]


def first_question(
    formula: Formula,
    options: RegressionOptions,
    sites: Descriptions,
    is_masked: bool,
    pooled: Mapping[str, Array],
) -> Question:
    """`pooled` has the values of the splines' variables, where all data is on one machine."""
    if not (sites := {name: each for name, each in sites.items() if each.rows}):
        raise InputError("Every row has a gap in some variable of the formula. Use fewer.")
    _check_agreement(sites, options)
    _check_compared(formula, options, sites)
    outlines = {
        v.name: {n: s.variables[v.name] for n, s in sites.items()} for v in described(formula)
    }
    counted = {
        v.name: found
        for v in described(formula)
        if (found := _levels(v, outlines[v.name], options)) is not None
    }
    texts = {name for name, each in outlines.items() if any(o.is_text for o in each.values())}
    family, event = _family(formula, options, counted.get(formula.outcome.name), texts)
    varied = sum((Counter(each.varied) for each in sites.values()), Counter[str]())
    levels = {v.name: counted[v.name] for v in formula.predictors if v.name in texts}
    plan = Plan(
        family=family,
        event=event,
        levels=levels,
        knots={v.name: _knots(v, sites, pooled) for v in formula.predictors if v.freedom},
        is_robust=bool(formula.specials["cluster"])
        or any(s.patients < s.rows for s in sites.values()),
        varied=dict(sorted(varied.items())),
        counted=counted,
        hidden={n: hidden_cells(n, counted[n], sites, is_masked) for n in counted},
        withheld=_withheld(formula, levels, sites),
        times=_times(formula.times[-1], sites) if formula.times else [],
    )
    for name in (name for name, each in levels.items() if len(each) < 2):
        raise InputError(f"{name} has no two categories of enough patients. Leave it out.")
    if len(names := column_names(formula, plan.levels)) > MOST_COLUMNS:
        raise InputError(f"The model has {len(names):,} terms, and the most is {MOST_COLUMNS}.")
    point, precision = _start(names, plan, sites)
    return Question(plan=plan, point=point.tolist(), precision=precision.tolist())


def _check_agreement(sites: Descriptions, options: RegressionOptions) -> None:
    def sums(site: Description) -> Sums:
        found = site.variables.items()
        numbers = {name: Spread(site.rows) for name, each in found if not each.is_text}
        texts = {
            name: {code_of(level): 10 * size for level, size in (each.levels or {}).items()}
            for name, each in found
            if each.is_text
        }
        return Sums(site.rows, numbers, texts, Spread(), {n: each.blocks for n, each in found})

    if found := disagreements({n: sums(s) for n, s in sites.items()}, options.naming.settled):
        raise InputError(
            f"The sites seem to disagree. {' '.join(found.values())} Make the tables alike, or "
            "state the spellings in a --dictionary. If a difference is real, pass --column "
            "feature=NAME."
        )


def _levels(
    variable: Variable, sites: Mapping[str, Outline], options: RegressionOptions
) -> list[str] | None:
    """None for numbers with more than two values."""
    name, texts = variable.name, [site for site, each in sites.items() if each.is_text]
    if 0 < len(texts) < len(sites):
        raise InputError(
            f"{name} holds text at {some(texts)}, and numbers elsewhere. Make it alike."
        )
    if any(each.levels is None for each in sites.values()):
        return None
    held = {site: [*(each.levels or ())] for site, each in sites.items()}
    levels = ordered([v for each in held.values() for v in each], first_levels(variable, options))
    if not texts and len(levels) > 2:
        if len(pairs := {(*each,): site for site, each in held.items() if len(each) == 2}) > 1:
            codings = " and ".join(f"{' or '.join(pair)} at {site}" for pair, site in pairs.items())
            raise InputError(f"{name} is {codings}. Code it alike at all sites.")
        return None
    for first, second in find_twins(levels):
        raise InputError(f"{name} is spelt both {first!r} and {second!r}. Spell it alike.")
    for level in (v for v in variable.order[:1] if code_of(v) not in map(code_of, levels)):
        raise InputError(f"{name} has no category {level!r} to refer to. It has {some(levels)}.")
    return levels


def _family(
    formula: Formula, options: RegressionOptions, values: list[str] | None, texts: set[str]
) -> tuple[FamilyName, str | None]:
    name, family = formula.outcome.name, options.family or usual_family(formula, values)
    if (family == "cox") != bool(formula.times):
        raise InputError("A Cox model, and no other, has Surv(time, event) before the ~.")
    if family != "cox" and values is not None and len(values) < 2:
        raise InputError(
            f"The outcome {name} hardly varies, so there are too few events for a model."
        )
    if (family == "logistic" or name in texts) and (family, len(values or ())) != ("logistic", 2):
        raise InputError(
            f"The outcome {name} holds {some(values) if values else 'many values'}. Logistic "
            f"regression takes two, as in I({name} == VALUE) ~ ..., and the others take numbers."
        )
    return family, event_of(formula, values) if family == "logistic" and values else None


def _check_compared(formula: Formula, options: RegressionOptions, sites: Descriptions) -> None:
    """`status == "dead"` is false throughout a site that writes "died"."""
    for variable, wanted in formula.compared.items():
        outlines = {name: site.variables[variable.name] for name, site in sites.items()}
        held = {n: {*map(code_of, o.levels)} for n, o in outlines.items() if o.levels is not None}
        if _levels(variable, outlines, options) is None and len(held) < len(outlines):
            continue
        for value in wanted if key_of(variable.name) not in options.naming.settled else ():
            usual = {v for each in held.values() if code_of(value) in each for v in each}
            for site, own in held.items():
                if usual and code_of(value) not in own and own - usual:
                    raise InputError(
                        f"At {site}, {variable.name} is never {value}, but {some(sorted(own))}, "
                        "which other sites do not write. Code it alike at all sites. If the "
                        f"difference is real, pass --column feature={variable.name}."
                    )


def _withheld(formula: Formula, levels: Levels, sites: Descriptions) -> dict[str, list[str]]:
    """The whole's estimate less the others' would give a thin site's, so one more is silent."""
    held, withheld = variables_by_column(formula, levels, every_level=True), defaultdict(list)
    for name in sorted({name for site in sites.values() for name in site.thin}):
        columns = [column.casefold() for column, variables in held.items() if name in variables]
        ample = [
            (site.rows, each)
            for each, site in sites.items()
            if name not in site.thin and all(site.varied.get(c, 0) >= site.floor for c in columns)
        ]
        for each in [min(ample)[1]] if ample else sites:
            withheld[each].append(name)
    return dict(withheld)


def _blocks(variable: Variable, sites: Descriptions) -> tuple[Array, Array]:
    """All the sites' blocks, and the rows that each stands for."""
    held = [(site.variables[variable.name].blocks, site.rows) for site in sites.values()]
    weights = [rows / len(blocks) for blocks, rows in held for _ in blocks]
    return np.array([value for blocks, _ in held for value in blocks]), np.array(weights)


def _knots(variable: Variable, sites: Descriptions, pooled: Mapping[str, Array]) -> list[float]:
    values, weights = (pooled[variable.name], None) if pooled else _blocks(variable, sites)
    knots = knots_of(variable, values, weights) if len(values) else [0.0, 0.0]
    if not pooled:  # so that a paper can state them
        knots = [float(f"{knot:.5g}") for knot in knots]
    if not (np.diff(knots) > 0).all():
        raise InputError(
            f"{variable.name} has too few different values for its knots, or they lie outside "
            "the values. Lower its df, or give other knots."
        )
    return knots


def _times(time: Variable, sites: Descriptions) -> list[float]:
    values, weights = _blocks(time, sites)
    if not len(values):
        return []
    return round_times(float(np.quantile(values, FOLLOWED, weights=weights, method="inverted_cdf")))


def _start(names: Sequence[str], plan: Plan, sites: Descriptions) -> tuple[Array, Array]:
    """The sites' own estimates, weighted by their precision, from those with every reference."""
    total, precision = np.zeros((2, len(names)))
    for site in sites.values():
        own = {n: {*map(code_of, site.variables[n].levels or ())} for n in plan.levels}
        if all(code_of(levels[0]) in own[name] for name, levels in plan.levels.items()):
            estimates = {name.casefold(): each for name, each in site.estimates.items()}
            for place, name in enumerate(names):
                value, error = estimates.get(name.casefold(), (0, np.inf))
                total[place] += value / error**2
                precision[place] += 1 / error**2
    return total / precision.clip(1e-300), precision
