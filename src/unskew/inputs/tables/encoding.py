"""From a table's raw cells to the features that a model takes."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unskew.errors import InputError
from unskew.inputs.example import Indices
from unskew.inputs.spec import Feature
from unskew.inputs.tables.ranks import Knots, knots_of, lone_value, plausible, usual_values
from unskew.names import key_of, warn
from unskew.text import some

_NINES = [10**digits - 1 for digits in range(2, 8)]
UNKNOWN = -1.0
"""The code of a category that the cells do not have."""


class Field(NamedTuple):
    """A column's numbers, or the codes of its categories. A mixed column has both."""

    column: str
    levels: tuple[str, ...] | None

    @property
    def key(self) -> tuple[str, bool]:
        return key_of(self.column), self.levels is not None


@dataclass(frozen=True)
class Cells:
    values: NDArray[np.float32]
    """A column per field, with NaN for a gap."""
    fields: tuple[Field, ...]

    def __getitem__(self, rows: Indices, /) -> NDArray[np.float32]:
        return self.values[rows]

    def filled(self, rows: Indices | slice = slice(None)) -> Iterator[tuple[Field, NDArray[Any]]]:
        """Each field with its values in some rows, less the gaps."""
        for place, field in enumerate(self.fields):
            values = self.values[rows, place]
            yield field, values[~np.isnan(values)]


class Recipe(NamedTuple):
    """For each feature: its field, the code that it tests for, and how it is scaled."""

    sources: Indices
    codes: NDArray[np.float32]
    """NaN for a feature that is no category."""
    marks_gap: NDArray[np.bool_]
    centres: NDArray[np.float32]
    scales: NDArray[np.float32]
    knots: dict[int, Knots]
    """For the features that are not just centred and scaled."""

    @classmethod
    def of(cls, fields: Sequence[Field], features: Sequence[Feature]) -> "Recipe":
        """A field that is lacking has the place after the last."""
        places = {field.key: place for place, field in enumerate(fields)}
        known = [{level: code for code, level in enumerate(f.levels or ())} for f in fields] + [{}]
        sources = [places.get((key_of(f.column), f.is_text), len(fields)) for f in features]
        codes = [
            known[source].get(feature.level, UNKNOWN) if feature.level else np.nan
            for source, feature in zip(sources, features, strict=True)
        ]
        return cls(
            np.array(sources, np.int64),
            np.array(codes, np.float32),
            np.array([feature.marks_gap for feature in features]),
            np.array([feature.centre for feature in features], np.float32),
            np.array([1 / feature.deviation for feature in features], np.float32),
            {place: knots for place, each in enumerate(features) if (knots := knots_of(each))},
        )


class Encoded:
    """Encodes rows as they are read, since the features may be many times the cells."""

    def __init__(self, cells: Cells, features: Sequence[Feature]) -> None:
        self.cells, self.features = cells, features
        self._recipe = Recipe.of(cells.fields, features)

    def __getitem__(self, rows: Indices, /) -> NDArray[np.float32]:
        sources, codes, marks_gap, centres, scales, knots = self._recipe
        lacking = np.full((len(rows), 1), np.nan, np.float32)
        x = np.concatenate([self.cells.values[rows], lacking], 1).take(sources, 1)
        gaps = np.isnan(x)
        np.copyto(x, x == codes, where=~np.isnan(codes))
        np.copyto(x, gaps, where=marks_gap)
        raw, x = x, (x - centres) * scales
        for place, (values, scores) in knots.items():
            x[:, place] = np.interp(raw[:, place], values, scores)
        x[gaps & ~marks_gap] = 0  # the middle
        return x


def fields_of(features: Sequence[Feature]) -> list[Field]:
    """The fields that the features are made of, with the categories that they know."""
    levels: dict[tuple[str, bool], tuple[str, ...]] = defaultdict(tuple)
    for feature in features:
        levels[feature.column, feature.is_text] += (feature.level,) if feature.level else ()
    return [Field(name, each if is_text else None) for (name, is_text), each in levels.items()]


def allowing_for(cells: Cells, features: Sequence[Feature]) -> tuple[Feature, ...]:
    """The same features, in which each column that the cells lack is optional."""
    filled = {field.key[0] for field in cells.fields}
    return tuple(f if key_of(f.column) in filled else f._replace(optional=True) for f in features)


def require_columns(keys: Collection[str], features: Sequence[Feature], where: str) -> None:
    absent = {f.column: 0 for f in features if key_of(f.column) not in keys and not f.optional}
    if absent:
        raise InputError(
            f"{where} lacks the columns {some([*absent])}, which the model takes. Add them, with "
            "empty cells where the values are unknown."
        )


def check_cells(
    cells: Cells, features: Sequence[Feature], where: str, header: Collection[str] | None = None
) -> None:
    """Say what the features have no place for. A `header` must name all their columns."""
    known = {field.key: field for field in fields_of(features)}
    columns = {key_of(feature.column): feature for feature in features}
    if header is not None:
        require_columns(header, features, where)
    filled = {field.key[0] for field in cells.fields}
    if not filled & columns.keys():
        names = some([feature.column for feature in columns.values()])
        raise InputError(f"{where} has a value in none of the columns {names}. Check its header.")
    if lacking := [feature.column for key, feature in columns.items() if key not in filled]:
        warn(f"{where} has no values of {some(lacking)}, which count as gaps there.")
    if extra := {field.column: 0 for field in cells.fields if field.key[0] not in columns}:
        warn(
            f"{where}: the model does not use the columns {some([*extra])}. Its training data "
            "lacked them, or they were left out, as running numbers, free text and constants are."
        )
    scales = {key_of(each.column): usual_values(each) for each in features if each.is_number}
    for field, values in zip(cells.fields, cells.values.T, strict=True):
        if field.key[0] in columns and field.key not in known and not field.levels:
            warn(
                f"{where}: {field.column} holds numbers, which count as gaps among its categories."
            )
        elif not field.levels and (quantiles := scales.get(field.key[0])):
            low, high = plausible(quantiles)
            high = max(high, 1.0)  # a rare yes
            is_odd = (values < low) | (values > high) | (values == lone_value(values))
            if header is not None and (is_code := is_odd & np.isin(np.abs(values), _NINES)).any():
                raise InputError(
                    f"{where}: {field.column} is {values[is_code][0]:g} in {is_code.sum()} of the "
                    "rows, which looks like a code for unknown. Empty those cells, or train with a "
                    "--dictionary that names the code. If it was measured, change its last digit."
                )
            if is_odd.any():
                warn(
                    f"{where}: {field.column} is far from its usual values in {is_odd.sum()} of "
                    f"the rows, as with {values[is_odd][0]:g}, and counts as extreme there. If "
                    "that means unknown, empty those cells, or name the code in a --dictionary."
                )
        elif field.key[0] in columns and field.levels:
            held = (field.levels[int(code)] for code in np.unique(values[~np.isnan(values)]))
            usual = known[field.key].levels if field.key in known else ()
            if new := sorted(set(held) - set(usual or ())):
                warn(
                    f"{where}: {field.column} has categories that the model does not know: "
                    f"{some(new, 5)}. They were rare or absent in its training data."
                )
