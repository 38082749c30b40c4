"""PACS, Office-Home and VLCS, in any of the layouts in which they are passed around."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from unskew.errors import InputError
from unskew.inputs.images.cache import private_cache
from unskew.inputs.images.formats import is_image_name
from unskew.text import short_hash

DOMAINS = {
    "pacs-full": {
        "art_painting": "art(painting)?",
        "cartoon": "cartoon",
        "photo": "photo",
        "sketch": "sketch",
    },
    "office-home": {
        "art": "art",
        "clipart": "clipart",
        "product": "product",
        "real_world": "realworld",
    },
    "vlcs": {
        "caltech": "caltech(101)?",
        "labelme": "labelme",
        "sun": "sun(09)?",
        "voc": "voc(2007)?|pascal",
    },
}
"""Each domain's name, and a pattern for its folder in small letters and digits."""
VLCS_CLASSES = {"0": "bird", "1": "car", "2": "chair", "3": "dog", "4": "person"}
DEPTH = 4


def domains_manifest(name: str, folder: Path) -> Path:
    """It lies in the cache, since the user's folder may be read-only."""
    found = {root: domains for root in _folders(folder, DEPTH) if (domains := _domains(name, root))}
    if len(found) != 1:
        where = f"are both in {' and '.join(map(str, [*found][:2]))}" if found else "are nowhere"
        raise InputError(
            f"Under {folder}, the folders {', '.join(DOMAINS[name])} of {name} {where}. Give "
            "--data-dir a folder that holds one unpacked copy."
        )
    ((root, domains),) = found.items()
    text = io.StringIO()
    rows = [
        (file.resolve(), domain, VLCS_CLASSES.get(file.parent.name, file.parent.name))
        for domain, place in domains.items()
        for file in _images(place)
    ]
    csv.writer(text).writerows([("path", "client", "label"), *rows])
    manifest = (
        private_cache("domains") / f"{name}-{short_hash([str(root.resolve()), len(rows)])}.csv"
    )
    manifest.write_text(text.getvalue(), "utf-8", newline="")
    return manifest


def _folders(folder: Path, depth: int) -> Iterator[Path]:
    yield folder
    for child in _children(folder) if depth > 1 else ():
        yield from _folders(child, depth - 1)


def _children(folder: Path) -> list[Path]:
    folders = (child for child in folder.glob("*") if child.is_dir())
    return sorted(child for child in folders if not child.name.startswith((".", "__")))


def _domains(name: str, root: Path) -> dict[str, Path] | None:
    found = {
        domain: child
        for child in _children(root)
        for domain, pattern in DOMAINS[name].items()
        if re.fullmatch(pattern, re.sub("[^a-z0-9]", "", child.name.lower()))
    }
    return found if len(found) == len(DOMAINS[name]) else None


def _images(domain: Path) -> list[Path]:
    """In the first release of VLCS, `full` repeats the images of `train` and `crossval`."""
    parts = [domain / part for part in ("full", "test")] if (domain / "full").is_dir() else [domain]
    files = (file for part in parts for file in part.rglob("*") if file.parent != part)
    return sorted(file for file in files if is_image_name(file.name) and file.name[0] != ".")
