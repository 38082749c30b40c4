"""Compare methods over seeds, each tuned on validation data with the same budget."""

import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from unskew.config.files import Config, gather
from unskew.data import Source
from unskew.engine.server.loop import Callback
from unskew.errors import Diverged, InputError, UnskewWarning
from unskew.experiments.plan import Plan
from unskew.experiments.tabulation import TABLES, tabulate
from unskew.experiments.trials import Trial
from unskew.progress import log
from unskew.runs.files import write_text
from unskew.runs.lock import FolderInUse
from unskew.tensors import size_in_bytes
from unskew.workflows.preparation import check_out, check_tables_vacant
from unskew.workflows.training import begin, carry_on, leave_report


@dataclass(frozen=True)
class Comparison:
    path: Path
    rows: list[dict[str, Any]]
    """The rows of results.csv, one per final run."""
    summary: dict[str, Any]
    """The content of comparison.json: per method, means, intervals and the paired difference."""
    planned: int
    """The number of runs, tuning included."""
    finished: int
    disk_megabytes: float | None = None
    """After a dry run, an estimate of the size of the finished folder."""


def compare(
    source: Source,
    *,
    out: str | os.PathLike[str],
    methods: Sequence[Any] | None = None,
    seeds: int | None = None,
    grid: Mapping[str, Sequence[Any]] | None = None,
    method_settings: Mapping[str, Mapping[str, Any]] | None = None,
    shard: tuple[int, int] | None = None,
    dry_run: bool = False,
    config: Config = None,
    callback: Callback | None = None,
    **settings: Any,
) -> Comparison:
    """Run each method on `source` under several seeds. Calling it again continues the work.

    Args:
        methods: Names, or subclasses of `Method`.
        seeds: How many seeds, counted up from `seed`.
        grid: Values to try for some settings. Each method keeps those that validate best on
            the first seed.
        method_settings: The [methods.NAME] tables of a config file.
        shard: `(i, n)` makes this job i, counted from 1, of n that share `out`.
        dry_run: Only count the runs and the disk that they need.
        **settings: As for `train`. `hold_out="each"` holds out every client in turn.
    """
    index, count = shard or (1, 1)
    if not 1 <= index <= count:
        raise InputError(f"There is no shard {index}/{count}: shards count from 1 to N.")
    root = Path(out)
    if settings.get("method") is not None:
        raise InputError("A comparison takes `methods`, not `method`.")
    check_out(root, source, None)
    mark = root / ".comparison"
    check_tables_vacant(root, TABLES, mark.exists(), "comparison")
    own = {"methods": methods, "seeds": seeds, "grid": grid}
    given = {"compare": gather(None, own), "methods": method_settings}
    plan = Plan(source, root, gather(config, settings | given))
    if dry_run:
        return Comparison(root, [], {}, plan.size, _count_over(plan), _disk_needed(plan) / 1e6)

    write_text(mark, "")
    # The first wave is dealt out. Runs that tuning unlocks go to whichever job sees them first.
    wave = [run for tuned in plan.tuned_methods for run in tuned.first_wave()]
    passed = {run for position, run in enumerate(wave) if position % count != index - 1}
    shared_with_other_jobs = [FolderInUse] if shard else []
    while run := next((r for r in plan.known_runs() if not (r in passed or r.over)), None):
        passed.add(run)
        with suppress(*shared_with_other_jobs), run.folder.locked():
            if not run.over:
                log.info("Run %d of %d: %s", _count_over(plan) + 1, plan.size, run)
                _carry_out(run, source, callback)

    with FileLock(root / ".lock"):
        rows, summary = tabulate(plan)
        if any(run.over and run.run_config.settings.diagnostics for run in plan.known_runs()):
            leave_report(root)
    return Comparison(root, rows, summary, plan.size, _count_over(plan))


def _carry_out(run: Trial, source: Source, callback: Callback | None) -> None:
    if not run.folder.started:
        begin(run.folder, run.run_config, run.federation, source)
    try:
        carry_on(run.folder, run.run_config, run.federation, callback)
    except Diverged as error:  # one bad point of a grid must not end the comparison
        write_text(run.folder.diverged, f"{error}\n")
        warnings.warn(f"{run} is left out. {error}", UnskewWarning, stacklevel=1)


def _count_over(plan: Plan) -> int:
    return sum(run.over for run in plan.known_runs())


def _disk_needed(plan: Plan) -> int:
    """A model per client, the initial and the shared one, and a line per example."""
    total = 0
    for tuned in plan.tuned_methods:
        run = tuned.first_run()
        federation = run.federation
        initial_model = run.run_config.build(federation.spec, len(federation.classes))
        size = size_in_bytes(initial_model.network.state_dict()) * (len(federation.clients) + 2)
        size += (
            size_in_bytes(initial_model.trunk.state_dict())
            if initial_model.trunk is not None
            else 0
        )
        for client in federation.clients.values():
            size += 40 * (len(client.train) + len(client.validation))
            size += (80 + 8 * len(federation.classes)) * len(client.test)
        total += size * (tuned.budget + plan.options.seeds - 1)
    return total
