"""The files at the top of a reproduction's folder, which gather every benchmark run into it."""

import csv
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

from unskew.research.protocol import Protocol
from unskew.research.tabulation import ERROR_COLUMNS, ERRORS, RESULT_COLUMNS, TUNING_COLUMNS
from unskew.runs import migrate
from unskew.runs.folder import REPORT, REPORT_NUMBERS, REPRODUCTION, safe_name
from unskew.runs.storage import read_json, write_csv, write_json
from unskew.workflows.preparation import check_tables_vacant
from unskew.workflows.train import leave_report

GATHERED = {"results.csv": RESULT_COLUMNS, "tuning.csv": TUNING_COLUMNS[:-1], ERRORS: ERROR_COLUMNS}
CURVES = "curves.csv"
CURVE_COLUMNS = ("figure", "series", "x_label", "x", "y_label", "y")


@dataclass
class Findings:
    """What one benchmark of a protocol came to."""

    comparisons: list[str]
    data: str = ""
    tables: list[dict[str, Any]] = field(default_factory=list)
    sweeps: list[dict[str, Any]] = field(default_factory=list)


class ResultsIndex:
    def __init__(self, root: Path, protocol: Protocol) -> None:
        self.root, self.protocol, self._file = root, protocol, root / REPRODUCTION
        ours = self._file.exists() and read_json(self._file).get("title") == protocol.title
        check_tables_vacant(root, (*GATHERED, CURVES), ours, "reproduction")

    def announce(self, benchmark: str, comparisons: list[str]) -> None:
        """So that `unskew report` finds a benchmark's runs before it has finished."""
        with self._lock():
            if benchmark not in (stored := self._stored()):
                self._store(stored | {benchmark: asdict(Findings(comparisons))})

    def record(self, benchmark: str, findings: Findings) -> None:
        """Add to what earlier calls found under the same protocol, and rewrite the files."""
        with self._lock():
            benchmarks = self._stored() | {benchmark: asdict(findings)}
            for stale in (REPORT, REPORT_NUMBERS):
                (self.root / stale).unlink(missing_ok=True)
            self._store(benchmarks)
            for name, columns in GATHERED.items():
                rows = (row for found in benchmarks.values() for row in self._rows(found, name))
                write_csv(self.root / name, ("benchmark", "data", *columns), rows)
            if sweeps := [sweep for found in benchmarks.values() for sweep in found["sweeps"]]:
                write_csv(self.root / CURVES, CURVE_COLUMNS, _points(sweeps))

    def report(self) -> None:
        with self._lock():
            leave_report(self.root)

    def _lock(self) -> FileLock:
        return FileLock(self.root / ".lock")

    def _stored(self) -> dict[str, Any]:
        """The findings so far, by benchmark."""
        if not self._file.exists():
            return {}
        return dict(migrate.reproduction(read_json(self._file))["benchmarks"])

    def _store(self, benchmarks: Mapping[str, Any]) -> None:
        about = {"format": migrate.FORMAT, "title": self.protocol.title, "note": self.protocol.note}
        write_json(self._file, about | {"benchmarks": benchmarks})

    def _rows(self, found: Mapping[str, Any], name: str) -> Iterator[dict[str, Any]]:
        for label in found["comparisons"]:
            origin = {"benchmark": label, "data": found["data"]}
            path = self.root / safe_name(label) / name
            if path.exists():  # a user may delete a benchmark's folder
                with path.open(encoding="utf-8", newline="") as file:
                    yield from (origin | row for row in csv.DictReader(file))


def _points(sweeps: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for sweep in sweeps:
        for label, series in sweep["series"].items():
            for x, y in zip(series["x"], series["y"], strict=True):
                yield sweep | {"figure": sweep["title"], "series": label, "x": x, "y": y}
