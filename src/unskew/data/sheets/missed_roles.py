"""Signs that a column has a role which the user did not give it."""

import re

from unskew.data.sheets.sheet import Sheet
from unskew.errors import HoldsMasks, InputError
from unskew.inputs.images.formats import IMAGE_SUFFIXES
from unskew.inputs.volumes.nifti import SUFFIXES as NIFTI_SUFFIXES
from unskew.names import flag, likeness, split_in, spoken, warn

_FILES = (*IMAGE_SUFFIXES, *NIFTI_SUFFIXES, ".dcm")
_PATHS = re.compile(r"(?:image|img|file|filename|filepath|photo)(?:id|name|path|file|index)?")


def check_missed_roles(sheet: Sheet) -> None:
    for role in sorted({"client", "split"} - sheet.roles.keys()):
        spellings = {role + ending for ending in ("", "s", "id", "name")}
        for column in (c for c in sheet.others.values() if likeness(c.name) in spellings):
            said = (
                f"{sheet.where}: the column {column.name!r} is not read as the {spoken(role)}. "
                f"For that, pass {flag('--column', f'{spoken(role)}={column.name}')}."
            )
            if sheet.naming.is_own and role == "split" and any(map(split_in, column.levels)):
                raise InputError(f"{said} Otherwise pass {flag('--ignore-column', column.name)}.")
            warn(said)


def refuse_manifest(sheet: Sheet) -> None:
    """Its other columns would pass for features, and the images would never be read."""
    if "path" in sheet.naming.columns and sheet.naming.is_own:
        sheet.require("path")
    for column in sheet.others.values():
        first = next(iter(column.levels), "")
        if _PATHS.fullmatch(likeness(column.name)) or first.endswith(_FILES):
            raise InputError(
                f"{sheet.where} has no `path` column, but {column.name!r} seems to name images. "
                f"To train on those, pass {flag('--column', f'path={column.name}')}. To train on "
                f"the other columns, pass {flag('--ignore-column', column.name)}."
            )


def refuse_masks(sheet: Sheet) -> None:
    masks = sheet.others.get("mask")
    if masks and next(iter(masks.levels), "").endswith(_FILES):
        raise HoldsMasks(sheet.where)
