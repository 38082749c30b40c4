"""The files at the top of a reproduction's folder, which gather every benchmark run into it."""

import csv
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from unskew.errors import InputError
from unskew.runs.files import read_json, write_csv, write_json
from unskew.runs.folder import FORMAT, safe_name
from unskew.workflows.tabulation import RESULT_COLUMNS, TUNING_COLUMNS
from unskew.workflows.training import leave_report

INDEX = "reproduction.json"
GATHERED = {"results.csv": RESULT_COLUMNS, "tuning.csv": TUNING_COLUMNS[:-1]}
CURVES = "curves.csv"
CURVE_COLUMNS = ("benchmark", "series", "x_label", "x", "y_label", "y")


@dataclass
class Findings:
    """What one benchmark of a protocol came to."""

    comparisons: list[str]
    tables: list[dict[str, Any]]
    sweeps: list[dict[str, Any]]


def check_folder(root: Path, title: str) -> None:
    in_the_way = [root / name for name in (*GATHERED, CURVES, "report.html", "run.json")]
    is_ours = (root / INDEX).exists() and read_json(root / INDEX).get("title") == title
    if any(map(Path.exists, in_the_way)) and not is_ours:
        raise InputError(f"A reproduction would overwrite what is at {root}. Choose another --out.")


def record(root: Path, title: str, benchmark: str, findings: Findings) -> None:
    """Add to what earlier calls found under the same protocol, and rewrite the files."""
    with FileLock(root / ".lock"):
        stored = read_json(root / INDEX) if (root / INDEX).exists() else {}
        benchmarks = stored.get("benchmarks", {})
        benchmarks[benchmark] = asdict(findings)
        labels, tables, sweeps = (
            [item for found in benchmarks.values() for item in found[key]]
            for key in ("comparisons", "tables", "sweeps")
        )
        index = {"format": FORMAT, "title": title, "tables": tables, "sweeps": sweeps}
        folders = {label: safe_name(label) for label in labels}
        write_json(root / INDEX, index | {"comparisons": folders, "benchmarks": benchmarks})
        for name, columns in GATHERED.items():
            write_csv(root / name, ("benchmark", *columns), _rows(root, folders, name))
        if sweeps:
            write_csv(root / CURVES, CURVE_COLUMNS, _points(sweeps))
        leave_report(root)


def _rows(root: Path, folders: Mapping[str, str], name: str) -> Iterator[dict[str, Any]]:
    for label, folder in folders.items():
        if (path := root / folder / name).exists():  # a user may delete a benchmark's folder
            with path.open(encoding="utf-8", newline="") as file:
                yield from ({"benchmark": label, **row} for row in csv.DictReader(file))


def _points(sweeps: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for sweep in sweeps:
        for label, series in sweep["series"].items():
            for x, y in zip(series["x"], series["y"], strict=True):
                yield sweep | {"benchmark": sweep["title"], "series": label, "x": x, "y": y}
