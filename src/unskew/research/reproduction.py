"""Run a protocol's comparisons, and set what they measure beside what was published."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unskew.config.layers import Values, gather, override, validate
from unskew.config.plugins import plugin_name
from unskew.config.settings import MACHINE_SETTINGS, Settings
from unskew.data import Source
from unskew.data.benchmarks.public import public_source
from unskew.errors import InputError, UnskewWarning, explaining_failures
from unskew.methods import METHODS
from unskew.progress import log
from unskew.reporting.stored import Json, StoredComparison
from unskew.research.comparison import Comparison, compare
from unskew.research.options import ComparisonOptions, check_shard
from unskew.research.protocol import Benchmark, Protocol, is_edited_copy, read_protocol
from unskew.research.results_index import Findings, ResultsIndex
from unskew.research.side_by_side import curves_of, data_of, scores_of, sweep_of, table_of
from unskew.research.tables import table_of as table_of_results
from unskew.runs.folder import safe_name
from unskew.text import suggest

CHANGED = "The protocol was shortened or changed."


@dataclass(frozen=True)
class Reproduction:
    """What `reproduce` returns.

    Attributes:
        path: The folder of the comparisons, the gathered tables and the report.
        tables: The printed tables. Each has a `title`, its `columns`, `rows` of text and a `note`.
        comparisons: Each comparison that was run, by the name of its benchmark. A sweep adds its
            value to the name.
        note: What the protocol says on how to read all of its tables.
    """

    path: Path
    tables: list[dict[str, Any]]
    comparisons: dict[str, Comparison]
    note: str = ""


@explaining_failures()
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
    """Rerun our suite, or a table or figure of the DFL paper beside the published values.

    A protocol names the comparisons to run. Calling this again continues the work.

    Args:
        table: `suite`, `generalisation`, `verification`, `ablation`, `curves`, `domainnet`, or
            a protocol file.
        out: The folder for the comparisons, the gathered tables and the report.
        only: The one benchmark of the protocol to run. By default all of them run.
        quick: Make a short run, to check the set-up.
        source: Other data to run the protocol on. The published values are then left out.
        dry_run: Only count the runs and the disk that they need.
        config: A TOML file of settings, which override the protocol's.
        **settings: The arguments and settings of `compare`. They override the file's and the
            protocol's, except for a setting that the protocol sweeps.

    Returns:
        The tables, and the comparisons behind them.

    Raises:
        InputError: The protocol, the data or a setting is wrong, the protocol comes to more than
            10,000 runs, or `out` holds other work.
    """
    protocol, root, from_file = read_protocol(table), Path(out), gather(config, {})
    configs = protocol.configs(only, quick, from_file)
    check_shard(settings.get("shard"))
    protocol.check_size(configs, settings)
    index = ResultsIndex(root, protocol)
    # As an argument, `methods` picks rows. In a file it is the table that changes them.
    altered = quick or _alters(from_file) or _alters(settings, "methods", "baselines", "seeds")
    changed = CHANGED if altered or is_edited_copy(protocol) else ""
    chosen = {name: protocol.benchmarks[name] for name in configs}
    for name, benchmark in chosen.items():
        _check(name, benchmark, configs[name])

    def carry_out(name: str, label: str, point: Values, dry_run: bool) -> Comparison:
        data_dir = gather(configs[name], settings).get("data_dir")
        return compare(
            public_source(chosen[name].source, data_dir) if source is None else source,
            out=root / safe_name(label),
            config=configs[name],
            dry_run=dry_run,
            **override(settings, point),  # or a flag would flatten the sweep
        )

    every = [(name, *point) for name in chosen for point in chosen[name].points(name).items()]
    if dry_run:
        planned = {label: carry_out(name, label, point, True) for name, label, point in every}
        return Reproduction(root, [], planned, protocol.note)
    with warnings.catch_warnings(action="ignore", category=UnskewWarning):  # they come again
        for later in every[1:]:  # so that a fault in one does not wait for those before it
            carry_out(*later, dry_run=True)

    comparisons: dict[str, Comparison] = {}
    tables = []
    for name, benchmark in chosen.items():
        points = benchmark.points(name)
        index.announce(name, list(points))
        for label, point in points.items():
            log.info("Benchmark %s", label)
            comparisons[label] = carry_out(name, label, point, False)
        shown = benchmark if source is None else benchmark.model_copy(update={"published": {}})
        found = _findings(name, shown, root, protocol, changed)
        index.record(name, found)
        tables += found.tables
    index.report()
    return Reproduction(root, tables, comparisons, protocol.note)


def _check(name: str, benchmark: Benchmark, config: Values) -> None:
    """What can be checked without data, so that a typo does not wait for the benchmarks before."""
    options = validate(ComparisonOptions, config.get("compare", {}), "compare.")
    general = {key: value for key, value in config.items() if key != "compare"}
    for point in benchmark.points(name).values():
        validate(Settings, override(general, point))
    known = {*METHODS, *general.get("methods", {}), *map(plugin_name, options.methods)}
    if unknown := min(benchmark.published.keys() - known, default=None):
        raise InputError(
            f"{name} has a published value for the unknown method {unknown!r}."
            f"{suggest(unknown, known)}"
        )


def _findings(
    name: str, benchmark: Benchmark, root: Path, protocol: Protocol, note: str
) -> Findings:
    stored = {label: StoredComparison(root / safe_name(label)) for label in benchmark.points(name)}
    tables = [_table(*each, root, benchmark, protocol) for each in stored.items()]
    curves = [figure for key in benchmark.curves for figure in curves_of(name, stored, key)]
    return Findings(
        list(stored),
        data_of(*stored.values()),
        [table | {"note": f"{table['note']} {note}".strip()} for table in tables],
        curves + [sweep_of(name, stored, *axis) for axis in benchmark.sweep.items()],
    )


def _table(
    label: str, stored: StoredComparison, root: Path, benchmark: Benchmark, protocol: Protocol
) -> Json:
    if not protocol.scores:
        return table_of(label, stored, benchmark.published, protocol.per_client)
    if list(protocol.scores) != ["unseen"] or not stored.runs:
        return scores_of(label, stored, protocol.scores)
    found = table_of_results([root / safe_name(label)], "unseen")
    shown = {"columns": found.columns, "rows": found.rows, "note": found.note}
    return {"title": f"{label}: {found.title}"} | shown


def _alters(given: Values, *selections: str) -> bool:
    harmless = {*MACHINE_SETTINGS, "threads", "shard", "callback", "track", "spread", *selections}
    return any(given[key] is not None for key in given.keys() - harmless)
