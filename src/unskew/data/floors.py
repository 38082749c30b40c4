"""A site's examples, changed so that no sum of them rests on just a few patients.

A patient is a group, with any copies of its examples. An example without a group is one.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from unskew.data.cells import without_rare_cells
from unskew.data.federation import Examples
from unskew.data.identities import group_keys, group_numbers, patients_in
from unskew.inputs.example import Indices
from unskew.inputs.stacks import Stored
from unskew.privacy.floor import Floor
from unskew.tasks import Task

CHANGE = 0.05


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


def floored(
    examples: Examples, task: Task, classes: int, floor: Floor, has_cells: bool
) -> Examples:
    """All that a site measures or summarises. A backbone's features have no cells."""
    if task.is_single_label:
        rare = [*floor.hidden, *rare_classes([examples], task, classes, floor.patients)]
        examples = examples.take(np.flatnonzero(~np.isin(examples.labels, rare)))
    else:
        examples = _with_common_targets(examples, task, classes, floor)
    if floor.patients <= 1 or not ((has_cells or examples.columns) and len(examples)):
        return examples
    held = task.marked(examples.truth, classes).T
    strata = [rows for rows in (*held, *(~held if task.is_multi_label else ())) if rows.any()]
    table = without_rare_cells(examples.tabular, strata, floor.patients)
    return replace(examples, columns=Stored(table.store, table.rows)) if examples.columns else table


def least_change(patients: int, floor: int) -> int:
    """The number of a class's patients by which two sums of it must differ."""
    return max(floor, int(CHANGE * patients))


def thinned(examples: Examples, floor: int) -> Examples:
    """Less some patients of each class, so that nobody is the difference from an exact sum."""
    keys, gone = group_keys(examples), []
    for label in np.unique(examples.labels):
        held = np.unique(keys[examples.labels == label])
        gone += list(held[: least_change(len(held), floor)])
    return examples.take(np.flatnonzero(~np.isin(keys, gone)))


def _with_common_targets(examples: Examples, task: Task, classes: int, floor: Floor) -> Examples:
    """Less the patients whom some sum of the targets singles out, such as one label less another.

    Each of k such patients has a leverage of 1/k or more.
    """
    while True:
        if task.is_multi_label:
            rare = [*floor.hidden, *rare_classes([examples], task, classes, floor.patients)]
            examples = replace(
                examples, targets=examples.truth * ~np.isin(np.arange(classes), rare)
            )
        if floor.patients <= 1 or not len(examples):
            return examples
        patients, targets = (
            group_numbers(examples),
            task.learned(examples.truth)[:, -classes:].astype(float),
        )
        design = np.column_stack([np.ones(len(targets)), targets - targets.mean(0)])
        basis, lengths, _ = np.linalg.svd(design / (np.abs(design).max(0) + 1e-300), False)
        leverages = np.bincount(patients, np.square(basis[:, lengths > 1e-6]).sum(1))
        if (is_common := leverages[patients] < 0.999 / (floor.patients - 1)).all():
            return examples
        examples = examples.take(np.flatnonzero(is_common))
