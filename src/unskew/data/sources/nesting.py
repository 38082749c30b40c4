"""Notices a level of folders that was taken for the classes, while the classes lie below it."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from unskew.data.names import likeness, warn
from unskew.errors import InputError
from unskew.text import printable, some

_NUMBERED = re.compile(
    r"(?:p|pt|pat|patient|sub|subj|subject|case|id|session|visit|study)[\W_]*\d+"
)


@dataclass
class ClassFolder:
    path: Path
    client: str
    label: str
    routes: set[frozenset[str]] = field(default_factory=set)
    """For each place that holds images, the folders that lead there, other than splits."""

    @property
    def inner(self) -> set[str]:
        return set().union(*self.routes)

    @property
    def has_own_images(self) -> bool:
        return frozenset() in self.routes


def check_nesting(folders: list[ClassFolder]) -> None:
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
        or (len(by_client[folder.client]) > 1 and any(r.isdisjoint(classes) for r in folder.routes))
    }
    for folder, classes in inside:
        _check_folder(folder, classes, folder.label in true)

    nested = [folder for folder in folders if not folder.has_own_images]
    shared = set.intersection(*(folder.inner for folder in nested)) if len(nested) > 1 else set()
    if len(shared) > 1 and not _are_numbered(shared):
        if len(labels) == 1:
            raise _extra_level(nested[0], sorted(shared))
        warn(
            f"The folders {some(sorted({folder.label for folder in nested}))} are read as classes, "
            f"but each holds the folders {some(sorted(shared))}. If those are the classes, "
            "arrange the images as CLIENT/CLASS/IMAGE or CLIENT/train|val|test/CLASS/IMAGE."
        )


def _are_numbered(names: set[str]) -> bool:
    """Patients and sessions are often numbered anew in each class. Two bare numbers are labels."""
    are_bare = len(names) > 2 and all(map(str.isdigit, names))
    return are_bare or all(_NUMBERED.fullmatch(name.lower()) for name in names)


def _classes_in(folder: ClassFolder, labels: Mapping[str, str]) -> list[str]:
    return sorted(
        name
        for name in folder.inner
        if labels.get(likeness(name), folder.label) != folder.label
        and not (name.isdigit() and folder.label.isdigit())
    )


def _check_folder(folder: ClassFolder, classes: list[str], is_class: bool) -> None:
    unpacked_twice = likeness(folder.label) == likeness(folder.client)
    if not is_class and (classes or unpacked_twice):
        raise _extra_level(folder, classes or sorted(folder.inner))
    if classes:
        warn(
            f"{printable(folder.path)} holds a folder {classes[0]!r}, whose images are read as "
            f"{folder.label!r}. If they are of the class {classes[0]!r}, move them there."
        )


def _extra_level(folder: ClassFolder, inner: list[str]) -> InputError:
    return InputError(
        f"{printable(folder.path)} would be a class {folder.label!r}, but the classes seem to lie "
        f"inside it ({some(inner)}). Move them up a level, or list the images in a manifest."
    )
