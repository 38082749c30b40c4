"""Reading and writing results.json."""

from pathlib import Path
from typing import Any, Protocol

from unskew.runs.files import read_json, write_json


class Folder(Protocol):
    """What is needed here of a `RunFolder`, whose module imports this one."""

    results: Path

    def client(self, name: str) -> Path: ...


def read_results(folder: Folder) -> dict[str, Any]:
    results: dict[str, Any] = read_json(folder.results)
    return results


def write_results(folder: Folder, results: dict[str, Any]) -> None:
    write_json(folder.results, results)
