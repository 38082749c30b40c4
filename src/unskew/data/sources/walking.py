"""Finds the images in a folder, and says what it passes over."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from unskew.errors import InputError
from unskew.inputs.files import claimed_by
from unskew.inputs.images.dicom import is_dicom
from unskew.inputs.images.formats import is_image_name
from unskew.names import CONTROL, tidy, warn
from unskew.text import printable, some

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".parquet")
_CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found"}
_SIDECARS = (
    *(".txt", ".csv", ".tsv", ".json", ".xml", ".xmp", ".ini", ".db", ".sqlite", ".cache", ".lnk"),
    *(".xls", ".xlsx", ".ods", ".doc", ".docx", ".odt", ".pdf", ".parquet"),
)
_IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|II[*+]\0|MM\0[*+]|BM.{4}\0{4}|RIFF.{4}WEBP|GIF8[79]a",
    re.DOTALL,
)


def contents(folder: Path) -> tuple[list[Path], list[str]]:
    """Subfolders and file names in order, less hidden ones and what systems leave behind."""
    try:
        with os.scandir(folder) as scan:
            found = [
                (entry.name, entry.is_dir())
                for entry in scan
                if not entry.name.startswith(".") and entry.name.lower() not in _CLUTTER
            ]
    except OSError as error:
        raise InputError(
            f"{printable(folder)} cannot be listed ({error.strerror}). Check it."
        ) from error
    found.sort(key=lambda entry: (tidy(entry[0]), entry[0]))
    return (
        [folder / name for name, is_folder in found if is_folder],
        [name for name, is_folder in found if not is_folder],
    )


def npz_files(path: Path) -> list[Path]:
    """The file itself, or those that lie directly in the folder."""
    files = [path / name for name in contents(path)[1]] if path.is_dir() else [path]
    return [file for file in files if file.suffix.lower() == ".npz"]


def table_files(path: Path) -> list[Path]:
    """The file itself, or those of a folder that holds neither subfolders nor images."""
    if not path.is_dir():
        return [path] * (path.suffix.lower() in TABLE_SUFFIXES)
    subfolders, names = contents(path)
    # Beside the tables there may be notes, and the lock of a workbook that is open.
    files = [path / n for n in names if not (n.lower().endswith(".txt") or n.startswith("~$"))]
    tables = [file for file in files if file.suffix.lower() in TABLE_SUFFIXES]
    return [] if not tables or subfolders or Walk().look(path)[1] else tables


def images_under(folder: Path) -> Iterator[str]:
    """Paths of the images at any depth. The .npz files beside them are left to the caller."""
    walk = Walk()
    yield from walk.images(folder)
    walk.others = [p for p in walk.others if (p.parent, p.suffix.lower()) != (folder, ".npz")]
    walk.report()


@dataclass
class Walk:
    others: list[Path] = field(default_factory=list)
    """The files that were passed over."""
    without_pixels: list[Path] = field(default_factory=list)
    """The DICOM files that were, such as reports."""

    def look(self, folder: Path) -> tuple[list[Path], list[str]]:
        """The subfolders, and the names of the images beside them."""
        subfolders, files = contents(folder)
        images = []
        for name in files:
            kind = self._kind(folder, name)
            if kind == "image":
                images.append(name)
            elif kind == "without pixels":
                self.without_pixels.append(folder / name)
            elif kind == "other":
                self.others.append(folder / name)
        names = [*(subfolder.name for subfolder in subfolders), *images]
        if odd := next(filter(CONTROL.search, names), None):
            raise InputError(f"{printable(folder / odd)} holds a control character. Rename it.")
        return subfolders, images

    def images(self, folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
        """Paths of the images at any depth. Links are followed, but not in a circle."""
        if (real := folder.resolve()) in above:
            return
        subfolders, names = self.look(folder)
        yield from (f"{folder}{os.sep}{name}" for name in names)
        for subfolder in subfolders:
            yield from self.images(subfolder, (*above, real))

    def report(self) -> None:
        others = list(dict.fromkeys(self.others))
        if links := [printable(path) for path in others if not path.exists()]:
            raise InputError(
                f"These links lead nowhere, so a site or a class may be missing: "
                f"{', '.join(links[:12])}. Mend or remove them."
            )
        if data := list(filter(_may_be_data, others)):
            warn(
                f"{len(data)} files that are not images were left out, such as "
                f"{printable(data[0])}. Unpack or convert any that hold examples."
            )
        if empty := [str(path) for path in dict.fromkeys(self.without_pixels)]:
            warn(f"{len(empty)} DICOM files without pixels were left out: {some(empty)}.")

    def _kind(self, folder: Path, name: str) -> str:
        if claimed_by(name):  # the usual case, for which no file is opened
            return "image"

        head = _head(folder / name)
        if head and is_dicom(name, head):
            from unskew.inputs.images.dicom.reader import kind_of

            return kind_of(str(folder / name))
        return "image" if is_image_name(name) or _IMAGE_START.match(head) else "other"


def _may_be_data(path: Path) -> bool:
    """Not text, an office file, or the archive that a folder beside it was unpacked from."""
    is_unpacked = path.with_name(path.name.partition(".")[0]).is_dir()
    return not (path.name.lower().endswith(_SIDECARS) or is_unpacked) and b"\0" in _head(path)


def _head(path: Path) -> bytes:
    try:
        if not path.is_file():  # opening a pipe would wait for ever
            return b""
        with path.open("rb") as file:
            return file.read(512)
    except OSError:
        return b""
