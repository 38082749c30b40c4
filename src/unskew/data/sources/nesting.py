"""Which level of folders holds the classes, and signs that another level was taken for them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from unskew.data.patients.words import is_lot, patient_in
from unskew.errors import InputError
from unskew.names import likeness
from unskew.text import printable, some

_NUMBERED = re.compile(r"(?:session|visit|study)[\W_]*\d+")
_MANY = 8
"""This many folders may well be patients."""


@dataclass
class ClassFolder:
    path: Path
    client: str
    label: str
    routes: set[tuple[str, ...]] = field(default_factory=set)
    """For each place that holds images, the folders that lead there, other than splits."""

    @property
    def inner(self) -> set[str]:
        return set().union(*self.routes)

    @property
    def has_own_images(self) -> bool:
        return () in self.routes


def are_patients(names: Collection[str]) -> bool:
    return len(names) > 2 and 2 * sum(bool(patient_in(name)) for name in names) > len(names)


def level_of_classes(folders: list[ClassFolder], said: str) -> int:
    """0 for the folders right below a site, and 1 for `SITE/PATIENT/CLASS`."""
    if found := re.fullmatch(r"folder([1-9])", said):
        return int(found[1]) - 1
    outer, inner = _two_levels(folders)
    return int(are_patients(outer) and len(inner) > 1 and not _are_numbered(inner))


def check_nesting(folders: list[ClassFolder]) -> Iterator[str]:
    """Refuses an extra level, and gives a sentence for what only the user can settle."""
    labels = {likeness(folder.label): folder.label for folder in folders}
    by_client = defaultdict(set)
    for folder in folders:
        by_client[folder.client].add(folder.label)
    inside = [(folder, _classes_in(folder, labels)) for folder in folders]
    # A class holds images itself, or stands beside others and holds some that are of no other.
    true = {
        folder.label
        for folder, classes in inside
        if folder.has_own_images
        or (len(by_client[folder.client]) > 1 and any(map(set(classes).isdisjoint, folder.routes)))
    }
    for folder, classes in inside:
        yield from _check_folder(folder, classes, folder.label in true)

    nested = [folder for folder in folders if not folder.has_own_images]
    shared = set.intersection(*(folder.inner for folder in nested)) if len(nested) > 1 else set()
    outer, inner = _two_levels(folders)
    are_shared = len(shared) > 1 and not _are_numbered(shared)
    if are_shared and len(labels) == 1:
        raise _extra_level(nested[0], sorted(shared))
    are_many_inside = len(inner) >= max(_MANY, 2 * len(outer))
    are_many_outside = are_patients(outer) or len(outer) >= _MANY * len(inner)
    are_fewer = 1 < len(inner) < len(outer) and (are_many_outside or not _are_numbered(inner))
    if (are_shared and not are_many_inside) or are_fewer:
        yield printable(
            f"The folders {some(sorted({folder.label for folder in nested}), 5)} hold the folders "
            f"{some(sorted(inner or shared), 5)}. If the outer ones are the classes, pass --column "
            "label=folder1. If they are patients and the inner ones are the classes, pass "
            "--column label=folder2."
        )
    elif are_patients(by_name := {f.label for f in folders}) or _are_unshared(by_client.values()):
        yield printable(
            f"The folders {some(sorted(by_name), 3)} would be classes, but seem to be patients. "
            f"If this is one site, whose classes are {some(sorted(by_client), 3)}, pass --column "
            "site=none. Arrange several sites as SITE/CLASS/PATIENT/IMAGE. If those folders "
            "are the classes, pass --column label=folder1."
        )


def _are_unshared(clients: Collection[set[str]]) -> bool:
    """Sites share their classes, whereas classes seldom share their patients."""
    every = set().union(*clients)
    return len(clients) > 1 and len(every) >= max(_MANY, 0.9 * sum(map(len, clients)))


def _two_levels(folders: list[ClassFolder]) -> tuple[set[str], set[str]]:
    """The names at the first and at the second level, if every image lies that deep."""
    if any(folder.has_own_images for folder in folders):
        return set(), set()
    return {f.label for f in folders}, {route[0] for f in folders for route in f.routes}


def _are_numbered(names: set[str]) -> bool:
    """Patients and sessions are often numbered anew in each class. Two bare numbers are labels."""
    are_bare = len(names) > 2 and all(map(str.isdigit, names))
    return are_bare or all(
        patient_in(n) or is_lot(n) or _NUMBERED.fullmatch(n.lower()) for n in names
    )


def _classes_in(folder: ClassFolder, labels: Mapping[str, str]) -> list[str]:
    return sorted(
        name
        for name in folder.inner
        if labels.get(likeness(name), folder.label) != folder.label
        and not (name.isdigit() and folder.label.isdigit())
    )


def _check_folder(folder: ClassFolder, classes: list[str], is_class: bool) -> Iterator[str]:
    unpacked_twice = likeness(folder.label) == likeness(folder.client)
    if not is_class and (classes or unpacked_twice):
        raise _extra_level(folder, classes or sorted(folder.inner))
    if classes:
        yield (
            f"{printable(folder.path)} holds a folder {classes[0]!r}, whose images would be read "
            f"as {folder.label!r}. If they are of the class {classes[0]!r}, move them there. If "
            "not, pass --column label=folder1."
        )


def _extra_level(folder: ClassFolder, inner: list[str]) -> InputError:
    return InputError(
        f"{printable(folder.path)} would be a class {folder.label!r}, but the classes seem to lie "
        f"inside it ({some(inner)}). Move them up a level, or list the images in a manifest."
    )
