"""Whether a clue tells who the patient is: surely, perhaps, or not."""

from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from unskew.data.patients.clues import Clue
from unskew.data.patients.resemblance import Resemblance
from unskew.data.patients.words import Meaning, is_lot, meaning_of, patient_in

Verdict = Literal["surely", "perhaps", "not"]

SEVERAL = 8
"""Fewer values are categories, unless their name says otherwise."""
MANY = 20
_FEWEST = 3
_LARGEST_GROUP = 500
"""On average. Values that repeat more often are categories."""
_SMALL_GROUP = 20


def meaning(clue: Clue) -> Meaning:
    """What the words say: a header, or values such as `P012`."""
    if clue.kind != "column":
        return "patient" if clue.is_named else ""
    said = meaning_of(clue.name)
    are_named = len(clue.values) >= SEVERAL and all(v == patient_in(v) for v in clue.values)
    return "patient" if are_named else said


def is_patients_by_name(clue: Clue) -> bool:
    """A `subject` may be maths, and a `study` one of three trials."""
    count, said = len(clue.values), meaning(clue)
    if said == "patient":
        return count >= SEVERAL or (count >= _FEWEST and _have_digits(clue))
    return said == "part" and count >= SEVERAL and clue.usual_size <= _LARGEST_GROUP


def judge(
    clue: Clue, labels: NDArray[np.int32], spread: int, alike: Callable[[], Resemblance]
) -> Verdict:
    """Of a clue that repeats, and whose name leaves it open. All sites have `spread` values."""
    if clue.kind == "column":
        return _judge_column(clue, labels, spread, alike)
    filled = clue.codes >= 0
    # How many values each class has.
    counts = np.bincount(np.unique(np.c_[labels, clue.codes][filled] + 1, axis=0)[:, 0])
    counts = counts[counts > 0]
    if counts.max() == 1:
        return "not"
    are_lots = all(map(is_lot, clue.values))
    if clue.kind == "folder" and not are_lots and counts.max() >= _FEWEST:
        is_small = clue.usual_size <= _LARGEST_GROUP
        is_common = len(clue.values) <= counts.min() < SEVERAL  # such as visit1 to visit3
        if _have_digits(clue) and is_small and (clue.numbers is not None or not is_common):
            return "surely"
        if spread >= SEVERAL and not is_common:
            return "perhaps"
    is_listed = counts.mean() > _FEWEST and 1.2 <= clue.usual_size <= _SMALL_GROUP
    if clue.name == "prefix" and not are_lots and is_listed and spread >= SEVERAL:
        return "perhaps"
    return "perhaps" if spread >= SEVERAL and alike().in_inputs else "not"


def _judge_column(
    clue: Clue, labels: NDArray[np.int32], spread: int, alike: Callable[[], Resemblance]
) -> Verdict:
    is_category = clue.counts.max() > clue.counts.sum() / 2 or clue.usual_size > _LARGEST_GROUP
    if spread < SEVERAL or is_category:
        return "not"
    are_few_each = spread >= MANY and clue.usual_size <= _SMALL_GROUP
    if are_few_each:
        is_alike = alike().in_inputs or alike().in_labels
    else:  # it has the shape of a category, so its name or its labels must speak for it too
        is_backed = bool(meaning(clue)) or alike().in_labels or alike().in_most_inputs
        is_alike = alike().in_inputs and is_backed
    if is_alike:
        return "surely" if meaning(clue) else "perhaps"
    return "perhaps" if spread >= MANY and _numbers_blocks(clue, labels) else "not"


def _numbers_blocks(clue: Clue, labels: NDArray[np.int32]) -> bool:
    """As 1, 1, 1, 2, 2, 3 does. Where the cases come first, it gives the label away."""
    if clue.numbers is None or clue.numbers.min() > 1 or (clue.codes < 0).any():
        return False
    steps, changes = np.diff(clue.numbers[clue.codes]), np.diff(labels) != 0
    return bool((steps >= 0).all() and changes.any() and not changes[steps == 0].any())


def _have_digits(clue: Clue) -> bool:
    return all(any(map(str.isdigit, value)) for value in clue.values)
