"""Notices a column that is the label under another name, such as a code given at discharge."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unskew.data.sources.raw import Datasets, Naming, RawDataset, group_of
from unskew.inputs.tables.encoding import Field
from unskew.names import flag, key_of
from unskew.privacy.floor import FEWEST_PATIENTS
from unskew.tasks import TASKS, Task

_FEWEST_ROWS = 30
_FEWEST_OF_A_CLASS = 10
_MOST_CODES = 10
"""A column with more numbers than this, and than twice the classes, is a measurement."""
_MOST_ERRORS = 0.05
"""As a share of the errors of a constant answer, with all classes counting equally."""
_FAR_APART = 15
"""In deviations within a class. No measurement sets classes this far apart."""
_NO_CHANCE = 1e-6
_SAME_ORDER = 0.9999
"""The rank correlation of a column that is a regression's label in other units."""


def disguised_labels(datasets: Datasets, naming: Naming) -> Iterator[str]:
    for where, field in giveaways(datasets, naming):
        yield (
            f"{where}: the column {field.column!r} gives the label away, so the scores would say "
            f"nothing. Leave it out with {flag('--ignore-column', field.column)}. If it is known "
            f"before the outcome is, pass {flag('--column', f'feature={field.column}')}."
        )


def giveaways(datasets: Datasets, naming: Naming) -> Iterator[tuple[str, Field]]:
    """Each column that gives the label away, after where it does: over all sites, or at one."""
    tables, kept = list(datasets.values()), set(map(key_of, naming.features))
    task = TASKS[naming.task]
    for part in [tables, *([table] for table in tables if len(tables) > 1)] if tables else ():
        rows = _one_per_patient(part)
        truths = [truth[rows] for truth in _truths(part, task)]
        for field, cells in _columns(part) if len(rows) >= _FEWEST_ROWS else ():
            tells = _tells_classes if task.has_classes else _is_rescaled
            if field.key[0] not in kept and any(tells(cells[rows], t, field) for t in truths):
                kept.add(field.key[0])
                yield part[0].where if len(part) == 1 else "The table", field


def marks_a_class(datasets: Datasets, naming: Naming) -> Iterator[Field]:
    """Each column with a category, or a gap, that only one class of a site has, beyond chance."""
    kept, task = set(map(key_of, naming.features)), TASKS[naming.task]
    for table in datasets.values() if task.has_classes else ():
        rows = _one_per_patient([table])
        truths = [truth[rows] for truth in _truths([table], task)]
        for (field, cells), classes in product(_columns([table]), truths):
            codes = np.nan_to_num(cells[rows] + 1) if field.levels else np.isnan(cells[rows])
            found = np.zeros((int(codes.max()) + 1, classes.max() + 1))
            np.add.at(found, (codes.astype(int), classes), 1)
            chances = (found.sum(0) / found.sum()) ** found
            if (
                field.key[0] not in kept
                and (chances[found == found.sum(1)[:, None]] < _NO_CHANCE).any()
            ):
                yield field


def _one_per_patient(tables: Sequence[RawDataset]) -> NDArray[np.int64]:
    """And per label, since among a few patients any trait may match the label by chance."""
    every = enumerate(each for table in tables for each in table.annotations)
    return np.array([*{(group_of(each) or row, each.label): row for row, each in every}.values()])


def _truths(tables: Sequence[RawDataset], task: Task) -> Iterator[NDArray[Any]]:
    """The value or the class, or for each of several labels whether a row has it."""
    if not task.has_classes:
        yield np.concatenate([task.truth_of(*t.texts(), (), t.where)[:, 0] for t in tables])
        return
    every = [each.label for table in tables for each in table.annotations]
    labels, classes = np.unique(every, return_inverse=True)
    if task.is_single_label:
        yield classes
        return
    held = [task.classes_in(str(label)) for label in labels]
    for name in sorted({name for names in held for name in names}):
        yield np.array([name in names for names in held], np.int64)[classes]


def _columns(tables: Sequence[RawDataset]) -> Iterator[tuple[Field, NDArray[np.float64]]]:
    """Each field's numbers, or codes of its categories that hold across the tables."""
    held = [{f.key: (f, place) for place, f in enumerate(table.fields or ())} for table in tables]
    for key, field in {key: own[key][0] for own in held for key in own}.items():
        codes: dict[str, int] = {}
        parts = [np.full(len(table.inputs), np.nan) for table in tables]
        for part, table, own in zip(parts, tables, held, strict=True):
            if key in own:
                part[:] = table.inputs[:, own[key][1]]
            if key in own and (levels := own[key][0].levels):
                shared = np.array([codes.setdefault(level, len(codes)) for level in levels])
                part[~np.isnan(part)] = shared[part[~np.isnan(part)].astype(int)]
        yield field, np.concatenate(parts)


def _tells_classes(values: NDArray[np.float64], classes: NDArray[Any], field: Field) -> bool:
    """Whether the usual class of each value is nearly always right. A gap is a value too.

    Of a measurement, only its gaps and its commonest value count, as with days in intensive care.
    One that merely separates the classes is a good feature.
    """
    sizes = np.bincount(classes)
    judged = np.flatnonzero(sizes >= _FEWEST_OF_A_CLASS)
    if len(judged) < 2:
        return False
    distinct, cells, counts = np.unique(values, return_inverse=True, return_counts=True)
    is_measured = not field.levels and len(distinct) > max(_MOST_CODES, 2 * len(judged))
    if is_measured and _are_far_apart([values[classes == each] for each in judged]):
        return True
    is_own = np.arange(len(counts)) == counts.argmax() if is_measured else counts >= FEWEST_PATIENTS
    is_own |= np.isnan(distinct)
    cells = (is_own.cumsum() * is_own)[cells]  # all rare values share the first
    found = np.zeros((cells.max() + 1, len(sizes)))
    np.add.at(found, (cells, classes), 1)
    found, sizes = found[:, judged], sizes[judged]
    is_marked = (found == sizes) & (found == found.sum(axis=1, keepdims=True))
    if is_marked.any() and np.count_nonzero(found.any(axis=1)) == 2:  # one of several classes
        return True
    # Each row is judged by the others, or any column of many values would seem to know its class.
    rivals = np.sort(found / sizes, axis=1)[:, -2:-1]
    recall = (found / sizes)[(found - 1) / (sizes - 1) > rivals].sum() / len(judged)
    return bool(1 - recall <= _MOST_ERRORS * (1 - 1 / len(judged)))


def _are_far_apart(by_class: Sequence[NDArray[np.float64]]) -> bool:
    means = np.sort([values.mean() for values in by_class])
    return bool(np.diff(means).min() > _FAR_APART * max(values.std() for values in by_class))


def _is_rescaled(values: NDArray[np.float64], targets: NDArray[Any], field: Field) -> bool:
    filled = ~np.isnan(values)
    if field.levels or filled.sum() < max(_FEWEST_ROWS, len(values) / 2):
        return False
    own, label = (np.sort(each[filled]).searchsorted(each[filled]) for each in (values, targets))
    return bool(own.any() and label.any() and abs(np.corrcoef(own, label)[0, 1]) >= _SAME_ORDER)
