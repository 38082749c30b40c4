"""Which of some unlabelled inputs get one answer together. There are no labels to judge that by."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from unskew.data.federation import Examples
from unskew.data.patients.paths import clues_in
from unskew.data.patients.words import NOBODY
from unskew.data.pooling import pooled
from unskew.data.sources.raw import NONE, Group, Listed, Naming
from unskew.errors import InputError
from unskew.inputs.example import ExampleInfo
from unskew.inputs.images.dicom.patients import patients_of
from unskew.names import likeness


def groups_of(
    listed: Sequence[Listed], infos: Sequence[ExampleInfo], naming: Naming
) -> list[Group]:
    """A manifest names its own. Files that were given by themselves are judged together."""
    if sum(len(each.paths) for each in listed) != len(infos):
        raise InputError("The model gives each group one answer, so give it files or a manifest.")
    is_bare = [not each.groups for each in listed for _ in each.paths]
    bare = [each for each in listed if not each.groups]
    found = iter(
        _of_files(bare, [*np.array(patients_of(infos))[is_bare]], naming.group) if bare else ()
    )
    return [group for each in listed for group in each.groups or [next(found) for _ in each.paths]]


def one_per_group(examples: Examples, groups: Sequence[Group]) -> Examples:
    """Each is called by its group. An example without one stays by itself."""
    own = [
        Group("", name) if group.name.casefold() in NOBODY else group
        for group, name in zip(groups, examples.names, strict=True)
    ]
    keys = [f"{scope}\0{likeness(name)}" if scope else name for scope, name in own]
    _, firsts, numbers = np.unique(keys, return_index=True, return_inverse=True)
    names = np.array([own[row].name for row in np.sort(firsts)], object)
    return replace(pooled(examples, numbers), names=names)


def _of_files(listed: Sequence[Listed], patients: Sequence[str], asked: str) -> list[Group]:
    paths = [path for each in listed for path in each.paths]
    folders, clues = [str(Path(p).parent) for p in paths], {c.name: c for c in clues_in(paths)}
    if asked == NONE or len(paths) == 1:
        names = paths
    elif asked.startswith("folder"):
        names = folders
    elif asked in ("prefix", "stem") or (clues["prefix"].is_named and not all(patients)):
        starts = clues["stem" if asked == "stem" else "prefix"].texts()
        names = [
            f"{f}{os.sep}{s}" if s else p for f, s, p in zip(folders, starts, paths, strict=True)
        ]
    elif all(patients):
        firsts = dict(zip(patients[::-1], paths[::-1], strict=True))
        names = [firsts[patient] for patient in patients]
    else:
        raise InputError(
            "The model gives each group one answer, and nothing says which of these files belong "
            "together. Give a manifest with their groups, or pass --column group=folder1 if each "
            "folder is one, or --column group=prefix if the start of a file's name tells it."
        )
    return [Group("", name) for name in names]
