"""Whether a run folder's files are still what was written, so that the run can be reused."""

import hashlib
from pathlib import Path

from unskew.errors import InputError
from unskew.runs.checkpoint import load_checkpoint
from unskew.runs.folder import RunFolder
from unskew.runs.results_file import read_confusions, read_scores
from unskew.runs.storage import read_json, read_tensors

CHECKSUMS = "checksums.json"
MAY_CHANGE = {CHECKSUMS, "report.html", "report.json", "examples.safetensors"}


def file_hash(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def checksums(folder: RunFolder, pattern: str = "*") -> dict[str, str]:
    files = (path for path in sorted(folder.path.rglob(pattern)) if path.is_file())
    return {
        path.relative_to(folder.path).as_posix(): file_hash(path)
        for path in files
        if not path.name.startswith(".")
        and path.name not in MAY_CHANGE
        and path.parent != folder.events
    }


def damage(folder: RunFolder) -> str | None:
    """What is wrong with a run that was begun. One that has no checksums yet must at least open."""
    try:
        if (folder.path / CHECKSUMS).exists():
            _verify(folder)
        else:
            _open(folder)
    except InputError as error:
        return str(error)
    return None


def _verify(folder: RunFolder) -> None:
    stored = read_json(folder.path / CHECKSUMS)
    if not isinstance(stored, dict) or folder.results.name not in stored:
        raise InputError(f"{folder.path / CHECKSUMS} is damaged.")
    for name, expected in stored.items():
        path = folder.path / name
        withheld = path.is_relative_to(folder.clients) and not folder.clients.exists()
        if not withheld and file_hash(path) != expected:
            raise InputError(f"{path} has changed since it was written.")


def _open(folder: RunFolder) -> None:
    folder.read_config()
    folder.read_history()
    for path in {folder.initial, *folder.path.rglob("*.safetensors")}:
        read_tensors(path)
    if folder.finished:
        read_scores(folder)
        read_confusions(folder)
        read_tensors(folder.shared)
    else:
        load_checkpoint(folder)
