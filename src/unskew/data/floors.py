"""A site's examples, changed so that no sum of them rests on just a few patients.

A patient is a group, with any copies of its examples. An example without a group is one.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unskew.data.federation import Examples
from unskew.data.identities import group_numbers
from unskew.inputs.example import Indices
from unskew.inputs.tables.encoding import Cells, Encoded
from unskew.privacy.floor import Floor
from unskew.tasks import Task

Mask = NDArray[np.bool_]


def patients_in(patients: Indices) -> int:
    return int(np.count_nonzero(np.bincount(patients)))


def patients_by_class(examples: Examples, task: Task, classes: int) -> Indices:
    patients = group_numbers(examples)
    return np.array(
        [patients_in(patients[rows]) for rows in task.marked(examples.truth, classes).T]
    )


def rare_classes(sites: Iterable[Examples], task: Task, classes: int, floor: int) -> list[int]:
    """Those that have fewer patients than `floor` at all these sites together."""
    if floor <= 1 or not task.has_classes:
        return []
    counts = sum(patients_by_class(examples, task, classes) for examples in sites)
    return [int(label) for label in np.flatnonzero(np.less(counts, floor))]


def fewest_rows(patients: Indices, floor: int) -> int:
    """Whichever of these rows they are, so many belong to at least `floor` patients."""
    largest = -np.sort(-np.bincount(patients))[: floor - 1]
    return max(floor, int(largest.sum()) + 1)


def without_rare_classes(examples: Examples, task: Task, classes: int, floor: Floor) -> Examples:
    rare = [*floor.hidden, *rare_classes([examples], task, classes, floor.patients)]
    if task.is_single_label:
        return examples.take(np.flatnonzero(~np.isin(examples.labels, rare)))
    if task.is_multi_label:
        return replace(examples, targets=examples.truth * ~np.isin(np.arange(classes), rare))
    return examples


def without_rare_cells(examples: Examples, task: Task, classes: int, floor: int) -> Examples:
    """In each class, a value that few patients have gives way to the usual one.

    Leaving those patients out instead would make other values rare, until few were left.
    """
    if floor <= 1 or not len(examples):
        return examples
    table = examples.store if isinstance(examples.store, Encoded) else None
    values = np.array(table.cells[examples.rows] if table else examples.inputs())
    fields = table.cells.fields if table else ()
    is_text = np.isin(np.arange(values.shape[1]), [i for i, f in enumerate(fields) if f.levels])
    patients, held = group_numbers(examples), task.marked(examples.truth, classes).T
    strata = [rows for rows in (*held, *(~held if task.is_multi_label else ())) if rows.any()]
    whole = values.copy()
    for rows in strata:
        block = values[rows]
        for place in np.flatnonzero(is_text | _has_cells(block)):
            if not _merge_cells(block[:, place], patients[rows], is_text[place], floor):
                block[:, place] = _neutral(whole[:, place], patients, is_text[place], floor)
        values[rows] = block
    store = Encoded(Cells(values, fields), table.features) if table else values
    return replace(examples, store=store, rows=np.arange(len(values)))


def patients_off_the_usual(values: NDArray[Any], patients: Indices) -> int:
    """Of a column of numbers, how many patients its mean and spread tell of."""
    is_filled = ~np.isnan(values)
    return patients_in(patients[is_filled & (values != _middle(values[is_filled]))])


def _has_cells(block: NDArray[Any]) -> Mask:
    """Whether each column has gaps, or a value that half of its rows hold."""
    return np.asarray(np.isnan(block).any(0) | ((block == _middle(block)).mean(0) >= 0.5))


def _merge_cells(values: NDArray[Any], patients: Indices, is_text: bool, floor: int) -> bool:
    """In place. False if no cell is large enough to take the small ones.

    Categories are cells. Numbers have three: the gaps, a value that most hold, and all the rest.
    """
    is_filled = ~np.isnan(values)
    if is_text:
        cells = np.nan_to_num(values + 1).astype(np.int64)
    else:
        is_usual = values == _middle(values[is_filled])
        cells = 2 * is_filled - (is_usual & (2 * is_usual.sum() >= is_filled.sum()))
    step = int(patients.max()) + 1
    sizes = np.bincount(np.unique(cells * step + patients) // step)
    if sizes.max() < floor:
        return False
    host = int(sizes[1:].argmax()) + 1 if sizes[1:].max(initial=0) >= floor else 0
    kept = values[cells == host]
    values[sizes[cells] < floor] = kept[0] if is_text else kept.mean(dtype=float)
    return True


def _neutral(values: NDArray[Any], patients: Indices, is_text: bool, floor: int) -> float:
    """What the whole site can say of a column: its commonest category, its mean, or a gap."""
    values = values.copy()
    if not _merge_cells(values, patients, is_text, floor) or np.isnan(values).all():
        return np.nan
    filled = values[~np.isnan(values)]
    return float(np.bincount(filled.astype(int)).argmax() if is_text else filled.mean(dtype=float))


def _middle(values: NDArray[Any]) -> Any:
    """A median that is one of the values. If most rows hold one value, it is that."""
    return np.quantile(values, 0.5, 0, method="lower") if len(values) else np.nan
