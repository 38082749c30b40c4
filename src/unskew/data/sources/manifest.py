"""A CSV manifest: `path,label,client`, and optionally `split` and `group`."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

from unskew.data.names import CONTROL, likeness, split_in, split_named, tidy, unknown_client, warn
from unskew.data.sources.raw import Annotation, Listing
from unskew.errors import InputError
from unskew.text import printable

MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt")
_COLUMNS = ("path", "label", "client", "split", "group")
_DELIMITERS = ",;\t|"


def list_manifest(file: Path, client: str | None, skip_missing: bool) -> dict[str, Listing]:
    """Every client's images, or only those of `client`, whose column may be left out."""
    listings: dict[str, Listing] = {}
    others, unsplit_folders = set(), set()
    for where, row in _rows(file):
        if client is None and "client" not in row:
            raise InputError(f"{file} has no `client` column. Add one that names each row's site.")
        for column in ("path", "label", "client"):
            if row.get(column) == "":
                raise InputError(f"{where}: the {column} is empty. Fill it in, or remove the row.")
        name = tidy(row.get("client", client or ""))
        if client not in (None, name):
            others.add(name)
            continue
        written = row["path"].replace("\\", "/")
        path = file.parent / written
        if not skip_missing and not _is_file(path):
            raise InputError(
                f"{where}: there is no file {path}. Correct the path (it is absolute, or relative "
                "to the manifest), or set skip_unreadable."
            )
        split = split_named(row["split"], where) if row.get("split") else ""
        if "split" not in row:
            unsplit_folders.add(written.rpartition("/")[0])
        annotation = Annotation(
            printable(written), tidy(row["label"]), split, tidy(row.get("group", ""))
        )
        listings.setdefault(name, Listing(f"{file}, client {name}")).add(str(path), annotation)
    if client is not None and others and not listings:
        raise unknown_client(client, others, file)
    if not listings:
        raise InputError(f"{file} has no rows below its header. Add one for each image.")
    _warn_of_split_folders(file, unsplit_folders)
    return listings


def _warn_of_split_folders(file: Path, folders: set[str]) -> None:
    splits = {next(filter(None, map(split_in, reversed(f.split("/")))), "") for f in folders} - {""}
    if "train" in splits and len(splits) > 1:
        warn(
            f"{file} lists images in folders for {' and '.join(sorted(splits))}, but has no "
            "`split` column, so any of them may be trained on. Add one to keep your splits."
        )


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # a name too long to be one
        return False


def _rows(file: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """Each filled row's place, and its cells in the columns that we know. All cells stay text."""
    try:
        lines = io.StringIO(file.read_text(encoding="utf-8-sig")).readlines()
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except OSError as error:
        raise InputError(f"{file} cannot be read ({error.strerror}). Check it.") from error
    try:
        start, delimiter, header = _find_header(file, lines)
        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            where = f"{file}, row {start + reader.line_num}"
            row = _known(header, cells)
            if any(cells[len(header) :]) or any("\n" in cell for cell in row.values()):
                raise InputError(
                    f"{where} does not fit the header's {len(header)} columns. Put a cell that "
                    f"holds {delimiter!r} in double quotes, and close every quote."
                )
            if odd := next(filter(CONTROL.search, row.values()), None):
                raise InputError(f"{where}: {odd!r} holds a control character. Remove it.")
            if {"path", "label"} <= set(names := [cell.lower() for cell in cells]):
                header = names  # files that were joined may order their columns differently
            elif any(cells):
                yield where, row
    except csv.Error as error:
        raise InputError(f"{file} is not valid CSV ({error}). Check its quotes.") from error


def _known(header: list[str], cells: list[str]) -> dict[str, str]:
    padded = cells + [""] * len(header)
    return {
        column: cell for column, cell in zip(header, padded, strict=False) if column in _COLUMNS
    }


def _find_header(file: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The first line that names the required columns, which also settles the delimiter."""
    for number, line in enumerate(lines[:100], start=1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [cell.strip().lower() for cell in cells]
            if "path" in header and "label" in header:
                if twice := [column for column in _COLUMNS if header.count(column) > 1]:
                    raise InputError(f"{file} has two `{twice[0]}` columns. Rename or remove one.")
                _warn_of_near_misses(file, header)
                return number, delimiter, header
    raise InputError(
        f"{file} has no header with the columns `path` and `label`. Start it with the line "
        "path,label,client"
    )


def _warn_of_near_misses(file: Path, header: list[str]) -> None:
    for column in {"client", "split", "group"} - set(header):
        spellings = {column + ending for ending in ("", "s", "id", "name")}
        if near := [name for name in header if likeness(name) in spellings]:
            warn(f"{file}: the column {near[0]!r} is ignored. To use it, name it `{column}`.")
