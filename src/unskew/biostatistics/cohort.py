"""A site's rows as a formula sees them: its variables, for the rows that have them all."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from unskew.biostatistics.expressions import Categories, Values, banded, evaluate, gaps_in
from unskew.biostatistics.formula import Formula, Variable
from unskew.biostatistics.tables import Table
from unskew.data.patients.words import meaning_of
from unskew.errors import InputError
from unskew.metrics import Array
from unskew.names import code_of, flag
from unskew.tasks.events import events_among

MOST_ROWS_OF_A_PATIENT = 50
"""On average. An identifier that more rows share is a ward's or a study's."""


@dataclass(frozen=True)
class Cohort:
    formula: Formula
    values: dict[str, Values]
    """By the variable's name."""
    patients: Array
    """Numbered from 0."""
    lost: int
    """The rows that had a gap."""

    @classmethod
    def of(cls, formula: Formula, table: Table, group: str) -> Self:
        """`group` is what the user said to group by, if anything."""
        values = {v.name: _values(v, table) for v in (*formula.variables, *formula.compared)}
        gaps = {name: gaps_in(each) for name, each in values.items()}
        kept = np.flatnonzero(~np.any([*gaps.values()], 0))
        if len(kept) < len(table.rows):
            values = {name: each[kept] for name, each in values.items()}
        if formula.times and len(kept):
            values[formula.outcome.name] = _events(formula, values)
            _check_times(formula, values, table.where, table.rows[kept])
        clusters = [Categories.of(values[v.name]).codes for v in formula.specials["cluster"]]
        codes = clusters[0] if clusters else _patients(table, group)[kept]
        codes = np.where(codes < 0, -1 - np.arange(len(codes)), codes)
        return cls(
            formula, values, np.unique(codes, return_inverse=True)[1], len(table.rows) - len(kept)
        )

    def __len__(self) -> int:
        return len(self.patients)

    @cached_property
    def size(self) -> int:
        """The number of patients."""
        return int(self.patients.max(initial=-1)) + 1

    def numbers(self, variable: Variable) -> Array:
        values = self.values[variable.name]
        if isinstance(values, Categories):
            raise InputError(f"{variable.name} must hold numbers, and it holds text.")
        return values

    def patients_among(self, rows: Array) -> int:
        is_plain = self.size == len(self)
        return int(np.count_nonzero(rows if is_plain else np.bincount(self.patients[rows])))

    def hashes(self) -> Array:
        """One for each patient, which changes with any of their values."""
        import pandas as pd

        columns = {
            name: np.array([*map(code_of, each.levels)])[each.codes]
            if isinstance(each, Categories)
            else each
            for name, each in self.values.items()
        }
        rows = pd.util.hash_pandas_object(pd.DataFrame(columns), index=False).to_numpy()
        totals = np.zeros(self.size, np.uint64)
        np.add.at(totals, self.patients, rows)
        totals.sort()
        # Patients who are alike must still count one by one.
        return (
            totals + (np.arange(self.size) - totals.searchsorted(totals)).astype(np.uint64)
        ).view(np.int64)

    def strata(self) -> list[Array]:
        """The rows of each part that has an intercept of its own."""
        codes = [Categories.of(self.values[v.name]).codes for v in self.formula.specials["strata"]]
        places = np.unique(codes, axis=1, return_inverse=True)[1] if codes else 0 * self.patients
        order = places.argsort(kind="stable")
        return np.split(order, np.flatnonzero(np.diff(places[order])) + 1) if len(self) else []


def _values(variable: Variable, table: Table) -> Values:
    values = evaluate(variable.expression, table.columns)
    if not isinstance(values, Categories):
        if np.shape(values) != table.rows.shape:
            raise InputError(f"In the formula, {variable.name} names no column.")
        for row in table.rows[np.abs(values) > 1e15]:
            raise InputError(
                f"{table.where}, row {row}: {variable.name} is undefined or too large."
            )
    elif variable.kind not in ("plain", "factor"):
        raise InputError(f"{table.where}: {variable.name} needs numbers, and gets text.")
    if variable.kind == "cut":
        values = banded(values, [*variable.knots], variable.right)
        for row in table.rows[values.has("")]:
            raise InputError(
                f"{table.where}, row {row}: {variable.name} lies outside the breaks of its cut. "
                "Begin them with -Inf, and end them with Inf."
            )
        return values[np.arange(len(table.rows))]
    return Categories.of(values) if variable.kind == "factor" else values


def _events(formula: Formula, values: dict[str, Values]) -> Array:
    name, time = formula.outcome.name, formula.times[-1].name
    found = Categories.of(values[name])
    example = found.levels[-1] if found.levels[-1].isdigit() else f'"{found.levels[-1]}"'
    way_out = f"Say which value is the event, as in Surv({time}, {name} == {example})."
    meant = events_among(found.levels, name, way_out, "" if "=" in name else name)
    return np.array([*meant.values()], float)[found.codes]


def _check_times(formula: Formula, values: dict[str, Values], where: str, rows: Array) -> None:
    """Whoever is censored at zero or before is never at risk, and so changes nothing."""
    times, events = [values[time.name] for time in formula.times], values[formula.outcome.name]
    if any(isinstance(each, Categories) for each in times):
        raise InputError(f"{where}: Surv takes times that are numbers, such as days, and no dates.")
    *starts, stops = np.array(times)
    for row in rows[starts[0] >= stops] if starts else ():
        raise InputError(f"{where}, row {row}: the follow-up must end after it starts.")
    for row in rows[(stops < 0) & (events == 1)]:
        raise InputError(f"{where}, row {row}: the event comes at a negative time. Correct it.")


def _patients(table: Table, group: str) -> Array:
    """A column that names the patient is used. Another identifier may be anything's."""
    doubtful = []
    for name, codes in table.identifiers.items():
        known = codes[codes >= 0]
        count = len(np.unique(known))
        if group or (meaning_of(name) == "patient" and count > 2):
            return codes
        doubtful += [name] * (count < len(known) <= MOST_ROWS_OF_A_PATIENT * count)
    for name in doubtful:
        raise InputError(
            f"{table.where}: several rows share a {name}. If they are of one patient, pass "
            f"{flag('--column', f'group={name}')}. If not, pass --column group=none."
        )
    return np.full(len(table.rows), -1)
