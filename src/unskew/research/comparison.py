"""Compare methods over seeds, each tuned on validation data with the same budget."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from filelock import FileLock

from unskew.config.layers import Config
from unskew.data import Source
from unskew.data.masks import or_segmentation
from unskew.engine.server import Callback
from unskew.errors import Diverged, InputError, explaining_failures
from unskew.names import warn
from unskew.progress import log
from unskew.research.integrity import CHECKSUMS, checksums, damage
from unskew.research.options import check_shard, comparison_values
from unskew.research.plan import Plan
from unskew.research.tabulation import TABLES, ComparisonSummary, ResultRow, tabulate
from unskew.research.trials import Trial
from unskew.runs.folder import REPORT, REPORT_NUMBERS
from unskew.runs.lock import FolderInUse
from unskew.runs.storage import write_json, write_text
from unskew.tensors import size_in_bytes
from unskew.workflows.preparation import check_out, check_tables_vacant
from unskew.workflows.spreading import Share, Spread, cache_features
from unskew.workflows.tracking import Track, Tracker, check_track
from unskew.workflows.train import begin, carry_on, leave_report


@dataclass(frozen=True)
class Comparison:
    """What `compare` returns.

    Attributes:
        path: The folder of the runs, the tables and the report.
        rows: The rows of results.csv, one for each final run that has finished.
        summary: The content of comparison.json. For each method it has the means over seeds,
            their intervals, and the difference to the best baseline. A dry run leaves it empty.
        planned: The number of runs, including those for tuning.
        finished: How many of those have finished or diverged.
        disk_megabytes: After a dry run, an estimate of the size of the finished folder.
    """

    path: Path
    rows: list[ResultRow]
    summary: ComparisonSummary
    planned: int
    finished: int
    disk_megabytes: float | None = None


@explaining_failures()
@or_segmentation
def compare(
    source: Source,
    *,
    out: str | os.PathLike[str],
    methods: Sequence[Any] | None = None,
    baselines: Sequence[Any] | None = None,
    seeds: int | None = None,
    vary_split: bool | None = None,
    grid: Mapping[str, Sequence[Any]] | None = None,
    method_settings: Mapping[str, Mapping[str, Any]] | None = None,
    shard: tuple[int, int] | None = None,
    dry_run: bool = False,
    config: Config = None,
    callback: Callback | None = None,
    track: Track = None,
    spread: str | None = None,
    **settings: Any,
) -> Comparison:
    """Tune several methods on validation data, and run each of them under several seeds.

    Calling it again continues the work. A run is reused if its settings, data, code and starting
    weights are unchanged and its files are intact. A run that diverges is left out with a warning,
    and a mean that lacks it is marked and is not ranked.

    Args:
        source: The data, as for `train`.
        out: The folder for the runs, the tables and the report.
        methods: Names of methods, or subclasses of `Method`. By default they are `local`,
            `fedavg`, `fedavg-ft` and `dfl`, and under a preset `local-linear`, `fedavg-ft` and
            `dfl-linear`.
        baselines: The methods that leads are measured against, which run beside `methods`. `"all"`
            is every built-in rival that suits the data. By default they are the built-in rivals
            among `methods`.
        seeds: How many seeds to run, counted up from the setting `seed`. The default is 3, and
            the limit is 1,000.
        vary_split: Give each seed another split of the data too, counted up from `split_seed`.
        grid: For some settings, the values to try. Each method keeps those that validate best on
            the first seed.
        method_settings: For some methods, settings that apply to that method alone, like the
            `[methods.NAME]` tables of a config file.
        shard: `(i, n)` makes this call job i, counted from 1, of n jobs that share `out`.
        dry_run: Only count the runs and the disk that they need.
        config: A TOML file of settings, which the other arguments override.
        callback: Called with each round's line of metrics.jsonl, in every run.
        track: As for `train`. Each run is tracked on its own.
        spread: `local:N` or `slurm:N`, to do the work in N jobs and wait for them.
        **settings: As for `train`. `hold_out="each"` holds out every site in turn.

    Returns:
        The tables, and how much of the plan is done.

    Raises:
        InputError: The data or a setting is wrong, the methods would not be scored alike, the plan
            has more than 10,000 runs, or `out` holds other work.
    """
    check_shard(shard)
    jobs = Spread.parse(spread)
    if jobs and shard:
        raise InputError("--spread makes its own shards, so leave out --shard.")
    check_track(track)
    root = Path(out)
    if settings.get("method") is not None:
        raise InputError("A comparison takes `methods`, not `method`.")
    check_out(root, source, None)
    mark = root / ".comparison"
    check_tables_vacant(root, TABLES, mark.exists(), "comparison")
    values = comparison_values(
        config, methods, seeds, grid, method_settings, vary_split, baselines, **settings
    )
    plan = Plan(source, root, values)
    if dry_run:
        nothing = cast(ComparisonSummary, {})
        return Comparison(root, [], nothing, plan.size, _count_over(plan), _disk_needed(plan) / 1e6)

    write_text(mark, "")
    if not jobs:
        return _work_through(plan, source, shard, callback, track)

    def job(share: Share) -> Comparison:
        own = Plan(source, root, values)
        _cache_features(own, share)
        return _work_through(own, source, share, callback, track)

    return max(jobs.run(job), key=lambda done: done.finished)


def _cache_features(plan: Plan, share: Share) -> None:
    runs = [tuned.first_run() for tuned in plan.tuned_methods]
    form = {"backbone", "layers", "weights", "image_size"}
    frozen = (run for run in runs if run.run_config.settings.freeze and not run.over)
    for run in {r.run_config.settings.model_dump_json(include=form): r for r in frozen}.values():
        cache_features(run.run_config, run.federation, share)


def _work_through(
    plan: Plan, source: Source, shard: Share | None, callback: Callback | None, track: Track
) -> Comparison:
    root, (index, count) = plan.root, check_shard(shard)
    # The first wave is dealt out. Runs that tuning unlocks go to whichever job sees them first.
    wave = [run for tuned in plan.tuned_methods for run in tuned.first_wave()]
    passed = {run for position, run in enumerate(wave) if position % count != index - 1}
    shared_with_other_jobs = [FolderInUse] if shard else []
    while run := next((r for r in plan.known_runs() if not (r in passed or r.over)), None):
        passed.add(run)
        with suppress(*shared_with_other_jobs), run.folder.locked():
            if not run.over:
                log.info("Run %d of %d: %s", _count_over(plan) + 1, plan.size, run)
                _carry_out(run, source, callback, track)

    plan.warn_of_edges()
    with FileLock(root / ".lock"):
        had_report = (root / REPORT).exists()
        for stale in (REPORT, REPORT_NUMBERS):
            (root / stale).unlink(missing_ok=True)
        rows, summary = tabulate(plan)
        over = [run for run in plan.known_runs() if run.over]
        if over and (had_report or any(run.run_config.settings.diagnostics for run in over)):
            leave_report(root)
    return Comparison(root, rows, summary, plan.size, _count_over(plan))


def _carry_out(run: Trial, source: Source, callback: Callback | None, track: Track) -> None:
    folder = run.folder
    if fault := folder.started and damage(folder):
        warn(f"{run} starts again. {fault}")
    if fault or not folder.started:
        folder.clear()  # so that nothing damaged is left without its checksum
        (folder.path / CHECKSUMS).unlink(missing_ok=True)
        begin(folder, run.run_config, run.federation, source)
    tracker = Tracker(track, run.label, run.setting)
    try:
        carry_on(folder, run.run_config, run.federation, callback, tracker)
    except Diverged as error:  # one bad point of a grid must not end the comparison
        write_text(folder.diverged, f"{error}\n")
        warn(f"{run} is left out. {error}")
    else:
        write_json(folder.path / CHECKSUMS, checksums(folder))


def _count_over(plan: Plan) -> int:
    return sum(run.over for run in plan.known_runs())


def _disk_needed(plan: Plan) -> int:
    """A model per site, the initial and the shared one, and a line per example."""
    total = 0
    for tuned in plan.tuned_methods:
        run = tuned.first_run()
        federation = run.federation
        model = run.run_config.build(federation.spec, len(federation.classes))
        size = size_in_bytes(model.network.state_dict()) * (len(federation.clients) + 2)
        if model.trunk is not None:
            size += size_in_bytes(model.trunk.state_dict())
        for client in federation.clients.values():
            size += 40 * (len(client.train) + len(client.validation))
            size += (80 + 8 * len(federation.classes)) * len(client.test)
        total += size * (tuned.budget + plan.options.seeds - 1)
    return total
