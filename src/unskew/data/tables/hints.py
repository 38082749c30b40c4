"""Signs that a column has a role which the user did not give it."""

import re

import numpy as np

from unskew.data.images.files import IMAGE_SUFFIXES
from unskew.data.names import likeness, warn
from unskew.data.tables.columns import Column, Floats
from unskew.data.tables.sheet import Sheet
from unskew.errors import InputError

_IDENTIFIER = re.compile(r"(?i:(?:^|[\W_])(?:id|uid|mrn))$|[a-z]I[Dd]$")
_UNITS = ("patient", "subject", "lesion", "case", "study", "participant", "person", "slide")
_PATHS = re.compile(r"(?:image|img|file|filename|filepath|photo)(?:id|name|path|file|index)?")
_EXACT = 2**24
"""Larger whole numbers may only seem to repeat, in single precision."""
_LARGEST_GROUP = 200
"""On average. A column whose values repeat more often is a category."""


def is_identifier(name: str) -> bool:
    """By its name alone, so that all sites agree."""
    endings = ("", "id", "no", "nr", "number", "name")
    is_unit = likeness(name) in {unit + ending for unit in _UNITS for ending in endings}
    return is_unit or bool(_IDENTIFIER.search(name))


def looks_like_group(column: Column, numbers: Floats, codes: Floats) -> bool:
    if not (is_identifier(column.name) or len(column.levels) >= max(20, len(codes) / 5)):
        return False
    filled = [values[~np.isnan(values)] for values in (numbers, codes)]
    distinct, cells = sum(len(np.unique(each)) for each in filled), sum(map(len, filled))
    return max(3, cells / _LARGEST_GROUP) <= distinct < cells and not (numbers >= _EXACT).any()


def warn_of_missed_roles(sheet: Sheet, group_like: list[str]) -> None:
    names = [column.name for column in sheet.others.values()]
    for role in sorted({"client", "split", "group"} - sheet.roles.keys()):
        spellings = {role + ending for ending in ("", "s", "id", "name")}
        if near := [name for name in names if likeness(name) in spellings]:
            warn(
                f"{sheet.where}: the column {near[0].lower()!r} is ignored. To use it, name it "
                f"`{role}`, or pass --column {role}={near[0]}."
            )
        elif role == "group" and group_like:
            warn(
                f"{sheet.where}: the values of {group_like[0]!r} repeat, as a patient's do. If its "
                f"rows belong together, pass --column group={group_like[0]}. Otherwise they can "
                "lie in both training and test data, which makes the scores too high."
            )


def refuse_manifest(sheet: Sheet) -> None:
    """Its other columns would pass for features, and the images would never be read."""
    if "path" in sheet.naming.columns and sheet.naming.is_own:
        sheet.require("path")
    for column in sheet.others.values():
        first = next(iter(column.levels), "")
        if _PATHS.fullmatch(likeness(column.name)) or first.endswith((*IMAGE_SUFFIXES, ".dcm")):
            raise InputError(
                f"{sheet.where} has no `path` column, but {column.name!r} seems to name images. "
                f"To train on those, pass --column path={column.name}. To train on the other "
                f"columns, pass --ignore-column {column.name}."
            )
