"""The files at the top of a reproduction's folder, which gather every benchmark run into it."""

import csv
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from unskew.config.protocol import Protocol
from unskew.runs.files import read_json, write_csv, write_json
from unskew.runs.folder import FORMAT, REPRODUCTION, safe_name
from unskew.workflows.preparation import check_tables_vacant
from unskew.workflows.tabulation import RESULT_COLUMNS, TUNING_COLUMNS
from unskew.workflows.training import leave_report

GATHERED = {"results.csv": RESULT_COLUMNS, "tuning.csv": TUNING_COLUMNS[:-1]}
CURVES = "curves.csv"
CURVE_COLUMNS = ("figure", "series", "x_label", "x", "y_label", "y")


@dataclass
class Findings:
    """What one benchmark of a protocol came to."""

    comparisons: list[str]
    tables: list[dict[str, Any]]
    sweeps: list[dict[str, Any]]


class Ledger:
    def __init__(self, root: Path, protocol: Protocol) -> None:
        self.root, self.protocol = root, protocol
        ours = self._stored().get("title") == protocol.title
        check_tables_vacant(root, (*GATHERED, CURVES), ours, "reproduction")

    def record(self, benchmark: str, findings: Findings) -> None:
        """Add to what earlier calls found under the same protocol, and rewrite the files."""
        with self._lock():
            benchmarks = self._stored().get("benchmarks", {}) | {benchmark: asdict(findings)}
            about = {"format": FORMAT, "title": self.protocol.title, "note": self.protocol.note}
            write_json(self.root / REPRODUCTION, about | {"benchmarks": benchmarks})
            labels = [label for found in benchmarks.values() for label in found["comparisons"]]
            for name, columns in GATHERED.items():
                write_csv(self.root / name, ("benchmark", *columns), self._rows(labels, name))
            if sweeps := [sweep for found in benchmarks.values() for sweep in found["sweeps"]]:
                write_csv(self.root / CURVES, CURVE_COLUMNS, _points(sweeps))

    def report(self) -> None:
        with self._lock():
            leave_report(self.root)

    def _lock(self) -> FileLock:
        return FileLock(self.root / ".lock")

    def _stored(self) -> dict[str, Any]:
        index = self.root / REPRODUCTION
        return dict(read_json(index)) if index.exists() else {}

    def _rows(self, labels: Iterable[str], name: str) -> Iterator[dict[str, Any]]:
        for label in labels:
            path = self.root / safe_name(label) / name
            if path.exists():  # a user may delete a benchmark's folder
                with path.open(encoding="utf-8", newline="") as file:
                    yield from ({"benchmark": label, **row} for row in csv.DictReader(file))


def _points(sweeps: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for sweep in sweeps:
        for label, series in sweep["series"].items():
            for x, y in zip(series["x"], series["y"], strict=True):
                yield sweep | {"figure": sweep["title"], "series": label, "x": x, "y": y}
