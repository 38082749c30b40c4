"""Run a protocol's comparisons, and set what they measure beside what was published."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unskew.analysis.side_by_side import curves_of, sweep_of, table_of
from unskew.config.files import Values, gather, override, suggest
from unskew.config.protocol import read_protocol
from unskew.config.training import MACHINE_SETTINGS
from unskew.data import Source
from unskew.errors import InputError
from unskew.progress import log
from unskew.runs.folder import safe_name
from unskew.workflows.comparison import Comparison, compare
from unskew.workflows.ledger import Findings, Ledger


@dataclass(frozen=True)
class Reproduction:
    path: Path
    tables: list[dict[str, Any]]
    """Each has a `title`, `columns`, `rows` of text and a `note`."""
    comparisons: dict[str, Comparison]
    note: str = ""
    """The protocol's, on how to read all of its tables."""


def reproduce(
    table: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    only: str | None = None,
    quick: bool = False,
    source: Source | None = None,
    dry_run: bool = False,
    config: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Reproduction:
    """Rerun a table or figure of the DFL paper. Calling it again continues the work.

    Args:
        table: verification, ablation, curves, domainnet, or the path of a protocol file.
        only: Run just this benchmark of the protocol.
        quick: A short run, to check the set-up.
        source: Other data to run the protocol on. Published values are then left out.
        **settings: As for `compare`. They override the protocol's.
    """
    protocol, root = read_protocol(table), Path(out)
    if only is not None and only not in protocol.benchmarks:
        raise InputError(
            f"{table} has no benchmark {only!r}.{suggest(only, protocol.benchmarks)} "
            f"It has {', '.join(protocol.benchmarks)}."
        )
    ledger = Ledger(root, protocol)
    from_file = gather(config, {})
    # As an argument, `methods` picks rows. In a file it is the table that changes them.
    altered = quick or _alters(from_file) or _alters(settings, "methods", "seeds")
    note = {"note": "The protocol was shortened or changed." if altered else ""}
    chosen = {name: b for name, b in protocol.benchmarks.items() if only in (None, name)}
    comparisons: dict[str, Comparison] = {}
    tables = []
    for name, benchmark in chosen.items():
        values = override(protocol.settings, benchmark.settings)
        values = override(override(values, protocol.quick if quick else {}), from_file)
        done = {}
        for label, point in _points(name, benchmark.sweep).items():
            log.info("Benchmark %s", label)
            data = benchmark.source if source is None else source
            folder = root / safe_name(label)
            comparisons[label] = compare(
                data, out=folder, config=override(values, point), dry_run=dry_run, **settings
            )
            done[label] = folder
        if not dry_run:
            published = benchmark.published if source is None else {}
            found = Findings(
                list(done),
                [table_of(*each, published, protocol.per_client) | note for each in done.items()],
                [figure for key in benchmark.curves for figure in curves_of(name, done, key)]
                + [sweep_of(name, done, *axis) for axis in benchmark.sweep.items()],
            )
            ledger.record(name, found)
            tables += found.tables
    if not dry_run:
        ledger.report()
    return Reproduction(root, tables, comparisons, protocol.note)


def _points(name: str, sweep: Mapping[str, list[Any]]) -> dict[str, Values]:
    points = {f"{name}-{value}": {key: value} for key, values in sweep.items() for value in values}
    return points or {name: {}}


def _alters(given: Values, *selections: str) -> bool:
    harmless = {*MACHINE_SETTINGS, "threads", "shard", "callback", *selections}
    return any(given[key] is not None for key in given.keys() - harmless)
