"""What the folders and the names of image files may say of their patients."""

import re
from collections.abc import Sequence

from unskew.data.patients.clues import Clue
from unskew.data.patients.words import patient_in
from unskew.names import split_in, tidy

NAMES = re.compile(r"prefix|stem|folder[1-9]\d*")
"""What the clues are called."""

_GAP = r"[\s_.()-]"
_FIRST_NUMBER = re.compile(rf"(.*?(?:\d\d|(?<![^\W_])\d)[^\W_]*){_GAP}+[^\W_]")
_LAST_PART = re.compile(rf"{_GAP}+[^\W_]+{_GAP}*$")
_FRAME = re.compile(rf"(?<=[^\W_]){_GAP}+(?:frame|slice|tile|patch){_GAP}*\d[\d_-]*$", re.I)
_ENOUGH_NAMED = 0.3
"""The share of the files. Often only one class came from a clinic that names them so."""


def clues_in(paths: Sequence[str], classes_at: int | None = None) -> list[Clue]:
    """`paths` start below the site's folder. `classes_at` is the level of the class folders."""
    routes = {folder: _route(folder) for folder in {path.rpartition("/")[0] for path in paths}}
    folders = [routes[path.rpartition("/")[0]] for path in paths]
    levels = [
        _level(depth, [route[depth] if depth < len(route) else "" for route in folders])
        for depth in range(max(map(len, routes.values()), default=0))
        if depth != classes_at
    ]
    names = [tidy(without_suffix(path.rpartition("/")[2])) for path in paths]
    return [*levels, _prefixes(names), _stems(names)]


def without_suffix(name: str) -> str:
    return re.sub(r"(?i)(\.nii\.gz|\.[a-z]\w{1,4})$", "", name)


def _route(folder: str) -> list[str]:
    return [tidy(name) for name in folder.split("/") if name.strip(".") and not split_in(name)]


def _level(depth: int, names: list[str]) -> Clue:
    """`p7_visit1` and `p7_visit2` are one patient's."""
    patients = {name: patient_in(name) for name in set(names)}
    is_named = _are_named([patients[name] for name in names])
    return Clue.of(f"folder{depth + 1}", "folder", (patients[n] or n for n in names), is_named)


def _prefixes(names: list[str]) -> Clue:
    """The patient that a name spells out, or else all up to its first number if more follows."""
    patients = [_patient_of_file(name) for name in names]
    firsts = (found[1] if (found := _FIRST_NUMBER.match(name)) else "" for name in names)
    prefixes = (patient or first for patient, first in zip(patients, firsts, strict=True))
    return Clue.of("prefix", "file", prefixes, _are_named(patients))


def _patient_of_file(name: str) -> str:
    """At the end of a name, `p12` and `id12` only number the picture."""
    patient = patient_in(name)
    return "" if name.endswith(patient) and sum(map(str.isalpha, patient)) < 3 else patient


def _stems(names: list[str]) -> Clue:
    """A name without its last part, which may say that it is one frame of many."""
    frames = [_FRAME.search(name) for name in names]
    lasts = (frame or _LAST_PART.search(name) for frame, name in zip(frames, names, strict=True))
    stems = (last.string[: last.start()] if last else "" for last in lasts)
    return Clue.of("stem", "file", stems, _are_named(frames))


def _are_named(found: Sequence[object]) -> bool:
    return sum(map(bool, found)) >= _ENOUGH_NAMED * len(found)
