"""Leaves out the columns that are no features, before they can decide a row's split."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from unskew.data.identities import copy_keys
from unskew.data.patients.clues import Clue
from unskew.data.patients.judging import MANY, SEVERAL, meaning
from unskew.data.sheets.features import infos_of
from unskew.data.sources.raw import Datasets, Naming, RawDataset
from unskew.errors import InputError
from unskew.inputs.tables.encoding import Cells
from unskew.names import flag, key_of, warn
from unskew.privacy.floor import FEWEST_PATIENTS
from unskew.text import some

RUNNING = "running numbers"
IDENTIFIERS = "identifiers"
_UNKNOWN = "unknown to the model"
_LONG_RUN = 50
"""A count that starts again sooner may be the hour, or the day of the month."""
_UNLIKELY_REPEATS = 10
"""Where chance would repeat this many values and none repeats, the numbers were handed out."""
_FREE_TEXT = 0.1
"""The share of a column's cells, at most, that hold a value common enough to be a category."""


def with_features(
    datasets: Datasets, naming: Naming, is_whole: bool, has_model: bool
) -> dict[str, RawDataset]:
    """`is_whole` says that no other site will join, at which a constant might differ.

    With `has_model`, the features are already settled.
    """
    tables = list(datasets.values())
    names = {key_of(field.column): field.column for each in tables for field in each.fields or ()}
    reasons = reasons_to_leave_out(tables, is_whole)
    if has_model:
        reasons = dict.fromkeys(names, _UNKNOWN)
    kept = set(map(key_of, naming.features))
    reasons = {key: reason for key, reason in reasons.items() if key not in kept}
    for key, fault in (each for table in tables for each in table.faults.items()):
        if reasons.get(key) in (None, "constant"):
            raise InputError(fault)
    doubts = []
    if naming.is_private:  # one patient's cells must not decide where all the others go
        doubts = [_question(names[key]) for key in reasons if reasons[key] == RUNNING]
        reasons = {key: reason for key, reason in reasons.items() if reason == IDENTIFIERS}
    for reason in sorted(set(reasons.values())):
        columns = [names[key] for key in sorted(reasons) if reasons[key] == reason]
        advice = f" To use one all the same, pass {flag('--column', f'feature={columns[0]}')}."
        is_advised = reason in (RUNNING, IDENTIFIERS)
        warn(f"Columns left out as {reason}: {some(columns)}.{advice * is_advised}")
    return {name: _without(each, reasons).doubting(*doubts) for name, each in datasets.items()}


def reasons_to_leave_out(tables: Sequence[RawDataset], is_whole: bool) -> dict[str, str]:
    """By the key of a column. An index or an ignored column needs no reason."""
    reasons = _without_categories(tables, is_whole)
    held = {key_of(field.column) for table in tables for field in table.fields or ()}
    clues = defaultdict(list)
    for table in tables:
        for clue in (clue for clue in table.clues if key_of(clue.name) in held):
            clues[key_of(clue.name)].append(clue)
    for key, parts in clues.items():
        is_patient = meaning(parts[0]) == "patient" and sum(len(c.values) for c in parts) >= SEVERAL
        if is_patient or any(key == key_of(table.grouped_by) for table in tables):
            reasons[key] = IDENTIFIERS
        elif _is_running(parts):
            reasons[key] = RUNNING
    return reasons


def _without_categories(tables: Sequence[RawDataset], is_whole: bool) -> dict[str, str]:
    """The columns of which the model would make no feature, or next to none."""
    texts: dict[str, Counter[str]] = defaultdict(Counter)
    ends: dict[str, set[float]] = defaultdict(set)
    filled: Counter[str] = Counter()
    for table in tables:
        for field, values in table.cells.filled() if table.cells else ():
            filled[key := key_of(field.column)] += len(values)
            if field.levels:
                counts = np.bincount(values.astype(int)).tolist()
                texts[key].update(dict(zip(field.levels, counts, strict=True)))
            else:
                ends[key] |= {values.min(), values.max()}
    reasons: dict[str, str] = {}
    rows = sum(len(table.inputs) for table in tables)
    for key in filled:
        common = sum(count for count in texts[key].values() if count >= FEWEST_PATIENTS)
        if len(texts[key]) + len(ends[key]) == 1 and filled[key] == rows:
            reasons |= {key: "constant"} if is_whole else {}
        elif not ends[key] and common < _FREE_TEXT * filled[key]:
            is_free = len(texts[key]) >= MANY or (is_whole and not common)
            reasons |= {key: "free text"} if is_free else {}
    return reasons


def _is_running(clients: Sequence[Clue]) -> bool:
    """Whether a column counts the rows, even if they were filtered, shuffled or joined since."""
    parts = [c.numbers[c.codes[c.codes >= 0]] for c in clients if c.numbers is not None]
    if len(parts) < len(clients) or sum(map(len, parts)) < MANY:
        return False
    steps = np.concatenate([np.diff(part) for part in parts])
    if len(steps) < MANY - 1:
        return False
    is_regular = np.sum(steps != np.sort(steps)[len(steps) // 2]) <= len(steps) / _LONG_RUN
    if is_regular and np.median(steps):
        return True
    if any(clue.repeats for clue in clients):
        return False
    is_sorted = (steps > 0).all() and np.median(steps) <= 2 * len(clients)
    expected = sum(len(part) * (len(part) - 1) / 2 / (np.ptp(part) + 1) for part in parts)
    return bool(is_sorted or expected >= _UNLIKELY_REPEATS)


def _without(table: RawDataset, keys: Collection[str]) -> RawDataset:
    fields = table.fields or ()
    places = [place for place, field in enumerate(fields) if key_of(field.column) not in keys]
    if len(places) == len(fields):
        return table
    cells = Cells(table.inputs[:, places], tuple(fields[place] for place in places))
    return replace(
        table,
        inputs=cells.values,
        fields=cells.fields,
        infos=infos_of(cells),
        unused=[*table.unused, *(f.column for f in fields if key_of(f.column) in keys)],
        keys_as_read=copy_keys(table),
    )


def _question(column: str) -> str:
    return (
        f"The column {column!r} is a running number, which gives sorted labels away. Pass "
        f"{flag('--ignore-column', column)}, or if it is a measurement, "
        f"{flag('--column', f'feature={column}')}."
    )
