"""Notices a level of folders that was taken for the classes, while the classes lie below it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from unskew.data.names import likeness, warn
from unskew.errors import InputError
from unskew.text import printable, some


@dataclass
class ClassFolder:
    path: Path
    client: str
    label: str
    has_own_images: bool = False
    inner: set[str] = field(default_factory=set)
    """The folders inside it that lead to images, other than splits."""


def check_nesting(folders: list[ClassFolder]) -> None:
    labels = {likeness(folder.label): folder.label for folder in folders}
    plain = {folder.label for folder in folders if folder.has_own_images}
    for folder in folders:
        _check_folder(folder, labels, plain)

    nested = [folder for folder in folders if not folder.has_own_images]
    shared = set.intersection(*(folder.inner for folder in nested)) if len(nested) > 1 else set()
    # Patients and sessions are often numbered anew in each class.
    if len(shared) > 1 and not (len(shared) > 2 and all(map(str.isdigit, shared))):
        if len(labels) == 1:
            raise _extra_level(nested[0], sorted(shared))
        warn(
            f"The folders {some(sorted({folder.label for folder in nested}))} are read as classes, "
            f"but each holds the folders {some(sorted(shared))}. If those are the classes, "
            "arrange the images as CLIENT/CLASS/IMAGE or CLIENT/train|val|test/CLASS/IMAGE."
        )


def _check_folder(folder: ClassFolder, labels: Mapping[str, str], plain: set[str]) -> None:
    classes = sorted(
        name
        for name in folder.inner
        if labels.get(likeness(name), folder.label) != folder.label
        and not (name.isdigit() and folder.label.isdigit())
    )
    unpacked_twice = likeness(folder.label) == likeness(folder.client)
    if folder.label not in plain and (classes or unpacked_twice):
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
