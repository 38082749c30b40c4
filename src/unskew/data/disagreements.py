"""Signs that sites write one thing in different ways. Other patients must not look so."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from unskew.data.quantiles import blocks_of, pooled_quantiles
from unskew.data.scaling import Spread, Sums
from unskew.errors import InputError
from unskew.inputs import InputSpec
from unskew.inputs.spec import Feature
from unskew.inputs.tables.encoding import Cells, fields_of
from unskew.inputs.tables.ranks import HIGH, LOW, MEDIAN, as_if_normal, knots_of, usual_values
from unskew.names import flag, key_of, warn
from unskew.privacy.floor import FEWEST_PATIENTS
from unskew.text import some

LEAST_FACTOR, SURE_FACTOR = 2.0, 9.0
"""Between these, the patients of a children's ward or a dialysis unit can differ as much."""
USUAL_FACTORS = (2.205, 2.54, 7.5)
"""Pounds, inches and kilopascals."""
LIKE_SHAPE = 1.7
"""Other units scale the spread as they do the middle, within this factor. Other patients do not."""
_AGE = re.compile(r"(?<![a-z])([aâ]ge|alter|edad|età|idade|years)(?![a-z])")
_SEXES = ({"f", "m"}, {"female", "male"})
_YES_AND_NO = ({"yes", "no"}, {"y", "n"}, {"true", "false"}, {"t", "f"}, {"1", "0"}, {"pos", "neg"})
MOST_CLIPPED, FEWEST_CLIPPED = 1 / 3, 3
"""A share of a column's values, and a number of different ones. Fewer are slips or one code."""


def disagreements(sums: Mapping[str, Sums], settled: Collection[str]) -> dict[str, str]:
    """A sentence by each column's key, but for those that are `settled`."""
    sites = {site: _Columns(each) for site, each in sums.items()}
    found: dict[str, tuple[int, str]] = {}
    for site, own in sites.items():
        others = {name: each for name, each in sites.items() if name != site}
        for key in sorted(own.names.keys() - set(settled)):
            faults = [*_of_column(key, own, others)]
            if faults and len(faults) >= found.get(key, (0,))[0]:  # the odd one out is named
                found[key] = len(faults), f"{own.names[key]} at {site} {faults[0]}."
    return {key: sentence for key, (_, sentence) in found.items()}


def without_disputed(spec: InputSpec, sentences: Mapping[str, str]) -> InputSpec:
    """Beside an image, such a column can be done without."""
    for key in sorted(sentences.keys() & {key_of(each.column) for each in spec.beside}):
        warn(f"{sentences[key]} So that column is left out, unless --column feature names it.")
    return replace(spec, beside=tuple(f for f in spec.beside if key_of(f.column) not in sentences))


def refusal(sentences: Mapping[str, str]) -> str:
    return (
        f"The sites seem to disagree. {' '.join(sentences.values())} Make the tables alike, or "
        "state the columns' names and spellings in a --dictionary. If a difference is real, give "
        "`train` or `deploy init` the flag --column feature=NAME."
    )


def other_spelling(
    ours: Collection[str], theirs: Sequence[Collection[str]]
) -> Collection[str] | None:
    """Some other site's categories or classes, if ours seem to be those under other names."""
    own, others = {*map(key_of, ours)}, [{*map(key_of, each)} for each in theirs]
    for original, other in zip(theirs, others, strict=True):
        if len(own) == len(other) > 1 and own.isdisjoint(other):
            shorter, longer = sorted([own, other], key=lambda names: sum(map(len, names)))
            is_cut = all(any(name.startswith(start) for name in longer) for start in shorter)
            is_outvoted = others.count(other) > 1 and others.count(other) == len(others)
            if is_cut or is_outvoted or (own in _YES_AND_NO and other in _YES_AND_NO):
                return original
    return None


def refuse_clipped(
    cells: Cells, features: Sequence[Feature], where: str, settled: Collection[str]
) -> None:
    """A model cannot learn from a column of which many values become one."""
    known = {key_of(f.column): knots_of(f) for f in features if f.is_number}
    checked = known.keys() - set(map(key_of, settled))
    for field, values in cells.filled():
        if field.levels is None and field.key[0] in checked and (knots := known[field.key[0]]):
            low, high = knots[0][[0, -1]]
            clipped = values[(values < low) | (values > high)]
            if len(clipped) > MOST_CLIPPED * len(values) and len(set(clipped)) >= FEWEST_CLIPPED:
                raise InputError(
                    f"{where}: {len(clipped)} of the {len(values)} values of {field.column} lie "
                    f"outside {low:.3g} to {high:.3g}, where the model cannot tell them apart. "
                    "Convert them, or train again with this site among the others. To let them "
                    f"all count as extreme, pass --column feature={field.column}."
                )


def refuse_other_notation(
    cells: Cells, features: Sequence[Feature], where: str, settled: Collection[str]
) -> None:
    """Of some rows, against those that a model or a dictionary was made from."""
    _refuse_other_units(cells, features, where, settled)
    _refuse_other_words(cells, features, where, settled)


def _refuse_other_words(
    cells: Cells, features: Sequence[Feature], where: str, settled: Collection[str]
) -> None:
    """The whole column would become gaps. A few odd cells, or new categories, only get warnings."""
    numbers = {key_of(each.column) for each in features if each.is_number}
    words = {each.key[0]: each.levels for each in fields_of(features) if each.levels}
    filled = [*cells.filled()]
    for field, values in filled:
        key, is_text = field.key
        if key in map(key_of, settled) or not (key in numbers or key in words):
            continue
        others = sum(len(each) for other, each in filled if other.key == (key, not is_text))
        if len(values) <= others or (not is_text and key in numbers):
            continue
        ours = [field.levels[int(v)] if field.levels else f"{v:g}" for v in np.unique(values)]
        theirs = words.get(key) or ("0", "1")
        is_other_kind = not (is_text and key in words) and len(values) >= FEWEST_PATIENTS
        if is_other_kind or _is_paraphrase(ours, theirs):
            raise InputError(
                f"{where}: {field.column} is {some(ours, 4)}, where the model knows "
                f"{some(words[key], 4) if key in words else 'numbers'}. Write it alike, or name "
                "both spellings in a --dictionary when you train. To let these cells count as "
                f"gaps, pass {flag('--column', f'feature={field.column}')}."
            )


def _is_paraphrase(ours: Collection[str], theirs: Collection[str]) -> bool:
    """Unlike a site, the rows may be so few that they hold only one of two words."""
    own, other = {*map(key_of, ours)}, {*map(key_of, theirs)}
    return own.isdisjoint(other) and (
        other_spelling(ours, [theirs]) is not None
        or any(other in ways and any(own <= way for way in ways) for ways in (_YES_AND_NO, _SEXES))
    )


def _refuse_other_units(
    cells: Cells, features: Sequence[Feature], where: str, settled: Collection[str]
) -> None:
    known = {key_of(f.column): usual_values(f) for f in features if f.is_number}
    checked = known.keys() - set(map(key_of, settled))
    for field, values in cells.filled() if checked else ():
        if field.levels is None and field.key[0] in checked:
            blocks = blocks_of(values, np.arange(len(values)), FEWEST_PATIENTS)
            ours, theirs = _quantiles(blocks, Spread.of(values)), known[field.key[0]]
            is_outside = bool(ours) and not theirs[0] <= ours[MEDIAN] <= theirs[-1]
            if is_outside and _are_other_units(field.column, ours, theirs):
                raise InputError(
                    f"{where}: {field.column} is about {ours[MEDIAN]:.4g}, where "
                    f"{theirs[MEDIAN]:.4g} is usual, as if in other units. Convert it. If the "
                    f"values are right, pass {flag('--column', f'feature={field.column}')}."
                )


class _Columns:
    """One site's, by key."""

    def __init__(self, sums: Sums) -> None:
        numbers = {name: each.examples for name, each in sums.numbers.items()}
        texts = {name: sum(each.values()) for name, each in sums.categories.items()}
        self.names = {key_of(n): n for n in numbers | texts if numbers.get(n) or texts.get(n)}
        self.levels = {
            key_of(name): sorted(
                level for level, count in counts.items() if count >= FEWEST_PATIENTS
            )
            for name, counts in sums.categories.items()
            if texts[name] > numbers.get(name, 0)
        }
        self.quantiles = {
            key_of(name): _quantiles(sums.blocks.get(name, ()), sums.numbers[name])
            for name, count in numbers.items()
            if count > texts.get(name, 0)
        }

    def is_like(self, key: str, other: "_Columns", other_key: str) -> bool:
        ours, theirs = self.quantiles.get(key), other.quantiles.get(other_key)
        if not (ours and theirs):
            levels = self.levels.get(key, [])
            is_telling = len(levels) > 2 or {*map(key_of, levels)} in _SEXES
            return is_telling and levels == other.levels.get(other_key)
        narrow, wide = sorted(each[HIGH] - each[LOW] for each in (ours, theirs))
        return abs(ours[MEDIAN] - theirs[MEDIAN]) < narrow / 3 and wide < LIKE_SHAPE * narrow


def _quantiles(blocks: Sequence[float], spread: Spread) -> tuple[float, ...]:
    if blocks or spread.examples < FEWEST_PATIENTS:
        return pooled_quantiles([(blocks, spread.examples)])
    return as_if_normal(spread.mean, spread.deviation)


def _of_column(key: str, own: _Columns, others: Mapping[str, _Columns]) -> Iterator[str]:
    """What is wrong with it beside each of the other sites."""
    lists = [each.levels[key] for each in others.values() if key in each.levels]
    spelt = other_spelling(own.levels.get(key, ()), lists)
    is_unique = not any(key in each.names for each in others.values())
    for site, other in others.items():
        if spelt and other.levels.get(key) == spelt:
            yield f"is {some(own.levels[key], 4)}, but at {site} {some(other.levels[key], 4)}"
        elif key in own.quantiles and other.levels.get(key):
            yield f"holds numbers, but at {site} {some(other.levels[key], 4)}"
        elif own.levels.get(key) and key in other.quantiles:
            yield f"is {some(own.levels[key], 4)}, but at {site} holds numbers"
        elif _are_other_units(
            own.names[key],
            ours := own.quantiles.get(key, ()),
            theirs := other.quantiles.get(key, ()),
        ):
            yield (
                f"is about {ours[MEDIAN]:.4g}, against {theirs[MEDIAN]:.4g} at {site}, as in other "
                "units"
            )
        for lacking in sorted(other.names.keys() - own.names.keys()) if is_unique else ():
            if own.is_like(key, other, lacking):
                yield f"may be what {site} calls {other.names[lacking]}"


def _are_other_units(column: str, ours: Sequence[float], theirs: Sequence[float]) -> bool:
    """A factor that other patients could explain only gets a warning."""
    if not (ours and theirs) or min(ours[LOW], theirs[LOW]) <= 0:
        return False
    small, large = sorted([ours, theirs], key=lambda each: each[MEDIAN])
    factor, shapes = (
        large[MEDIAN] / small[MEDIAN],
        [np.log(q[HIGH] / q[LOW]) for q in (ours, theirs)],
    )
    is_alike = 0 < max(shapes) < LIKE_SHAPE * min(shapes)
    if not (is_alike and factor >= LEAST_FACTOR and large[LOW] > small[HIGH]):
        return False
    is_usual = np.isclose(factor, USUAL_FACTORS, 0.15).any() and not _AGE.search(key_of(column))
    if not (is_sure := bool(is_usual or factor >= SURE_FACTOR)):
        warn(
            f"{column} is about {small[MEDIAN]:.4g} in one place and {large[MEDIAN]:.4g} in "
            "another. Check that the units are the same."
        )
    return is_sure
