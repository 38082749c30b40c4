"""Reading and writing a run's results.

results.json may go to strangers, so each confusion matrix lies in its site's private folder,
as the cells that are not zero.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from unskew.errors import InputError, UnskewWarning
from unskew.metrics import Cells, cells_of, matrix_of
from unskew.runs import migrate
from unskew.runs.answers_file import read_answers, unmet_sensitivities
from unskew.runs.score_warnings import score_warnings, uncounted, weak_spots
from unskew.runs.storage import read_json, write_json

CONFUSION_FILE = "confusion.json"
GROUPS = ("clients", "held_out")


class Folder(Protocol):
    """What is needed here of a `RunFolder`, whose module imports this one."""

    results: Path

    def client(self, name: str) -> Path: ...
    def read_manifest(self) -> dict[str, Any]: ...
    def read_history(self) -> list[dict[str, Any]]: ...


def write_results(folder: Folder, results: dict[str, Any]) -> None:
    """Every kind of run ends here, so this also warns of what weakens its scores."""
    manifest, confusions = folder.read_manifest(), _inline_confusions(results)
    for name, cells in confusions.items():
        write_json(folder.client(name) / CONFUSION_FILE, cells)
    public = _with_matrices(results, {}) | weak_spots(results, manifest["clients"], confusions)
    write_json(folder.results, public)
    for message in score_warnings(public, folder.read_history(), len(manifest["classes"])).values():
        warnings.warn(message, UnskewWarning, stacklevel=1)
    for name in results["clients"]:
        for message in unmet_sensitivities(name, read_answers(folder.client(name)) or {}):
            warnings.warn(message, UnskewWarning, stacklevel=1)


def read_results(folder: Folder) -> dict[str, Any]:
    """With the confusion matrix of each site whose folder holds the whole of it."""
    classes = len(folder.read_manifest()["classes"])
    return with_confusions(read_scores(folder), read_confusions(folder), classes)


def read_scores(folder: Folder) -> dict[str, Any]:
    """The results with None for every confusion matrix."""
    results = read_json(folder.results)
    with _well_formed(folder.results):
        members = folder.read_manifest()["clients"]
        return _with_matrices(migrate.results(results, members, _inline_confusions(results)), {})


def read_confusions(folder: Folder) -> dict[str, Cells]:
    """The whole ones alone. The small counts that a real site withholds are mostly its errors."""
    results = read_json(folder.results)
    with _well_formed(folder.results):
        confusions = _inline_confusions(results)
    for name in (name for group in GROUPS for name in results[group]):
        if (path := folder.client(name) / CONFUSION_FILE).exists():
            cells = read_json(path)
            with _well_formed(path):
                confusions[name] = [(int(true), int(taken), int(n)) for true, taken, n in cells]
    with _well_formed(folder.results):
        return {n: cells for n, cells in confusions.items() if not uncounted(results, n, cells)}


def with_confusions(
    results: Mapping[str, Any], confusions: Mapping[str, Cells], classes: int
) -> dict[str, Any]:
    matrices = {name: matrix_of(cells, classes) for name, cells in confusions.items()}
    return _with_matrices(results, matrices)


def _with_matrices(results: Mapping[str, Any], matrices: Mapping[str, Any]) -> dict[str, Any]:
    return dict(results) | {
        group: {name: s | {"confusion": matrices.get(name)} for name, s in results[group].items()}
        for group in GROUPS
    }


def _inline_confusions(results: Mapping[str, Any]) -> dict[str, Cells]:
    return {
        name: cells_of(scores["confusion"])
        for group in GROUPS
        for name, scores in results[group].items()
        if scores.get("confusion") is not None
    }


@contextmanager
def _well_formed(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error!r}") from None
