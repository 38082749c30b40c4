"""Reading and writing the kinds of file that a run folder holds. Every write is atomic."""

import csv
import io
import json
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError

from unskew.errors import InputError, UnskewError
from unskew.tensors import Tensors

PARTIAL = ".*.[0-9]*.partial"
"""What a killed write leaves."""
_FORMULA_STARTS = tuple("=+-@\t\r")


def damaged(path: Path, cause: object) -> InputError:
    return InputError(f"{path} is missing or damaged: {cause}. Restore it from a copy.")


def write_bytes(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, whenever the writer dies."""
    partial = _partial(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UnskewError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def private_folder(path: Path) -> Path:
    """Made if need be, and closed to all but its owner where the file system can do that."""
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UnskewError(f"Cannot write {path}: {error.strerror}.") from error
    with suppress(OSError):
        path.chmod(0o700)
    return path


def write_new(files: Mapping[Path, bytes], overwrite: bool) -> None:
    """For files that lie among the user's own. If one is in the way, none is written."""
    check_new(files, overwrite)
    for path, content in files.items():
        write_bytes(path, content)


def check_new(paths: Iterable[Path], overwrite: bool) -> None:
    if not overwrite and (taken := next(filter(os.path.lexists, paths), None)):
        raise InputError(f"{taken} already exists. Choose another place, or pass --overwrite.")


def delete(folder: Path, patterns: Iterable[str]) -> None:
    """Delete by name, so that a user's own files stay. Subfolders that this empties go too."""
    for pattern in patterns:
        for path in sorted(folder.glob(pattern), reverse=True):
            if not path.is_dir():
                path.unlink(missing_ok=True)
            with suppress(OSError):  # the first folder that is not empty
                for place in (path.relative_to(folder), *path.relative_to(folder).parents[:-1]):
                    if (folder / place).exists():
                        (folder / place).rmdir()


def link(source: Path, target: Path) -> None:
    """Make `target` the same file as `source`, or a copy where the file system cannot."""
    partial = _partial(target)
    partial.unlink(missing_ok=True)
    try:
        os.link(source, partial)
    except OSError:
        shutil.copy2(source, partial)
    partial.replace(target)


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}.partial")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise damaged(path, error) from None


def write_tensors(path: Path, tensors: Tensors) -> None:
    # Copies, because safetensors refuses tensors that share memory.
    copies = {name: value.contiguous().clone() for name, value in tensors.items()}
    write_bytes(path, safetensors.torch.save(copies))


def read_tensors(path: Path) -> Tensors:
    try:
        return safetensors.torch.load(path.read_bytes())
    except (OSError, SafetensorError) as error:
        raise damaged(path, error) from None


def csv_text(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS)
        return f"'{cell}" if is_formula else cell

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(inert, columns))
    writer.writerows([inert(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    write_text(path, csv_text(columns, rows))
