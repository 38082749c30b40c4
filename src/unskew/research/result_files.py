"""The results of comparisons, read back from their CSV files."""

import itertools
import math
import os
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from unskew.analysis.summary import KINDS, Summary, summarise
from unskew.data.sheets.batches import read_records
from unskew.errors import InputError
from unskew.methods import BASELINES
from unskew.research.tabulation import ERROR_COLUMNS, ERRORS

NEEDED = ("method", "seed", "hold_out", "metric", *KINDS)

Results = str | os.PathLike[str]


@dataclass
class Column:
    """The runs on one data set, or those of them that have one `hold_out`."""

    rows: list[dict[str, Any]] = field(default_factory=list)
    errors: dict[tuple[str, str, frozenset[str]], float] = field(default_factory=dict)
    """By the score, the hold-out, and a method with its rival or with ""."""
    hold_out: str = ""

    def by_hold_out(self) -> dict[str, Self]:
        return {
            name: replace(self, rows=[r for r in self.rows if r["hold_out"] == name], hold_out=name)
            for name in dict.fromkeys(row["hold_out"] for row in self.rows)
        }

    def error(self, score: str, method: str, rival: str) -> float | None:
        return self.errors.get((score, self.hold_out, frozenset({method, rival})))

    def summary(self, score: str, rivals: Collection[str]) -> Summary:
        """With `score` in the place of `own`, which is what ranks and leads go by."""
        scored = {row["method"] for row in self.rows if row[score] is not None}
        rows = [row | {"own": row[score]} for row in self.rows if row["method"] in scored]
        return summarise(rows, rivals, test_error=lambda _, *pair: self.error(score, *pair))


def read_columns(places: Sequence[Results]) -> dict[str, Column]:
    """By data set. Only rows that name their benchmark join those of another file."""
    columns: dict[str, Column] = defaultdict(Column)
    files = [place / "results.csv" if place.is_dir() else place for place in map(Path, places)]
    seen = set()
    for file, name in zip(files, _names(files), strict=True):
        if not file.is_file():
            raise InputError(
                f"There is no {file}. Give the folder of a comparison or reproduction."
            )
        for row in read_records(file, NEEDED):
            if not (row["method"] and row["seed"] and row["metric"]):
                raise InputError(f"{file} has a row without a method, seed or metric. Remove it.")
            column = row.get("benchmark") or name
            if (run := (column, row["method"], row["seed"], row["hold_out"])) in seen:
                raise InputError(f"{file} repeats seed {run[2]} of {run[1]} on {column}.")
            seen.add(run)
            columns[column].rows.append(_parsed(row, file))
        errors = file.with_name(ERRORS)
        for row in read_records(errors, ERROR_COLUMNS) if _has_errors(file) else ():
            if (column := row.get("benchmark") or name) in columns:
                key = row["score"], row["hold_out"], frozenset({row["method"], row["rival"]})
                columns[column].errors[key] = _number(row["error"], f"In {errors}, an error")
    for name, each in columns.items():
        if len(metrics := {row["metric"] for row in each.rows}) > 1:
            raise InputError(f"The runs on {name} mix the metrics {', '.join(sorted(metrics))}.")
    return dict(columns)


def _has_errors(file: Path) -> bool:
    """A copy under another name may hold other runs than the errors beside it are of."""
    errors = file.with_name(ERRORS)
    return file.name == "results.csv" and errors.is_file() and errors.read_bytes().count(b"\n") > 1


def _names(files: Sequence[Path]) -> list[str]:
    """Each one's folder or stem, with as many folders above it as tell it from the others."""
    paths = [file.resolve() for file in files]
    parts = [(p.parent if p.name == "results.csv" else p.with_suffix("")).parts for p in paths]

    def name(own: tuple[str, ...]) -> str:
        others = set(parts) - {own}
        depth = next(k for k in itertools.count(1) if all(o[-k:] != own[-k:] for o in others))
        return "/".join(own[-depth:])

    return list(map(name, parts))


def _parsed(row: Mapping[str, str], file: Path) -> dict[str, Any]:
    where = f"for seed {row['seed']} of {row['method']}"
    scores = {k: _number(row[k], f"In {file}, `{k}` {where}") if row[k] else None for k in KINDS}
    marked = row.get("baseline", str(row["method"] in BASELINES))  # the column is optional
    return {**row, **scores, "baseline": marked.lower() in ("true", "1")}


def _number(text: str, what: str) -> float:
    with suppress(ValueError):
        if math.isfinite(number := float(text.replace(",", "."))):
            return number
    raise InputError(f"{what} is no number: {text!r}.")
