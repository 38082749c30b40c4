"""`unskew compare`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import unskew
from unskew.cli.flags import (
    TRAINING_FLAGS,
    ConfigOption,
    SourceArgument,
    SpreadOption,
    TrackOption,
    with_settings,
)
from unskew.cli.train import mention_report
from unskew.config.layers import parse_assignments
from unskew.errors import InputError, UnskewError
from unskew.research.options import MOST_SEEDS, check_shard, comparison_values, read_options

if TYPE_CHECKING:
    from unskew.research.comparison import Comparison

app = typer.Typer()

OutOption = Annotated[Path, typer.Option(metavar="DIR", help="The folder of runs and tables.")]
MethodsOption = Annotated[str | None, typer.Option(metavar="A,B", help="The methods to run.")]
BaselinesOption = Annotated[
    str | None, typer.Option(metavar="A,B|all", help="Rivals to add, and to measure leads against.")
]
SeedsOption = Annotated[
    int | None, typer.Option(min=1, help=f"Runs per method, up to {MOST_SEEDS}.  [default: 3]")
]
GridOption = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=A,B", help="Values to choose from, per method, on validation data."),
]
ShardOption = Annotated[
    str | None, typer.Option(metavar="I/N", help="Be job I of N (from 1) that share DIR.")
]
DryRunOption = Annotated[
    bool, typer.Option("--dry-run", help="Only count the runs and the disk they need.")
]


@app.command()
@with_settings(*TRAINING_FLAGS)
def compare(
    source: SourceArgument,
    out: OutOption,
    methods: MethodsOption = None,
    baselines: BaselinesOption = None,
    seeds: SeedsOption = None,
    vary_split: Annotated[
        bool, typer.Option("--vary-split", help="Give each seed another split of the data.")
    ] = False,
    grid: GridOption = None,
    shard: ShardOption = None,
    dry_run: DryRunOption = False,
    config: ConfigOption = None,
    track: TrackOption = None,
    spread: SpreadOption = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Compare methods over seeds. Repeat the command to continue it."""
    arguments = comparison_arguments(methods, baselines, seeds, grid, shard, dry_run, settings)
    arguments["vary_split"] = vary_split or None
    read_options(comparison_values(config, **arguments))  # before PyTorch takes seconds to load
    arguments |= {"track": track, "spread": spread}

    from unskew.cli.display import showing_progress

    with showing_progress():
        comparison = unskew.compare(source, out=out, config=config, **arguments)
    if dry_run:
        print_plan([comparison])
        return
    print_comparison(comparison.summary)
    print(f"Each run: {out / 'results.csv'}")
    mention_report(out)
    check_complete([comparison])


@app.command()
def table(
    results: Annotated[
        list[Path], typer.Argument(help="Comparisons, reproductions or their results.csv.")
    ],
    score: Annotated[
        str, typer.Option(metavar="own|worst|shared|unseen", help="What the cells hold.")
    ] = "own",
    methods: Annotated[str | None, typer.Option(metavar="A,B", help="The rows, in order.")] = None,
    baselines: Annotated[
        str | None, typer.Option(metavar="A,B", help="Measure leads against these.")
    ] = None,
    format: Annotated[str, typer.Option(metavar="latex|markdown", help="The markup.")] = "latex",
) -> None:
    """Print one table over several data sets."""
    rows = {"methods": _names(methods), "baselines": _names(baselines)}
    print(unskew.table(results, score=score, format=format, **rows), end="")


def print_plan(comparisons: Sequence["Comparison"]) -> None:
    print(
        f"{sum(each.planned for each in comparisons)} runs, "
        f"{sum(each.finished for each in comparisons)} of them finished. They need about "
        f"{sum(each.disk_megabytes or 0 for each in comparisons):,.0f} MB of disk in all."
    )


def check_complete(comparisons: Sequence["Comparison"]) -> None:
    if waiting := sum(each.planned - each.finished for each in comparisons):
        print(f"Not complete: {waiting} runs are left to the other shards.")
    if diverged := [run for each in comparisons for run in each.summary["diverged"]]:
        raise UnskewError(f"These runs diverged and are left out: {'; '.join(diverged)}.")


def comparison_arguments(
    methods: str | None,
    baselines: str | None,
    seeds: int | None,
    grid: list[str] | None,
    shard: str | None,
    dry_run: bool,
    settings: dict[str, Any],
) -> dict[str, Any]:
    """The keywords of `unskew.compare`, from the flags."""
    axes: dict[str, list[Any]] = {}
    for axis in grid or []:
        key, _, values = axis.partition("=")
        if not values:
            raise InputError(f"Expected --grid KEY=A,B, such as lr=0.01,0.1, but got {axis!r}.")
        parsed = [parse_assignments([f"v={value}"])["v"] for value in values.split(",")]
        axes[key] = axes.get(key, []) + parsed
    job = None
    if shard:
        index, _, count = shard.partition("/")
        if not (index.isdecimal() and count.isdecimal()):
            raise InputError(f"Expected --shard I/N, such as 1/4, but got {shard!r}.")
        job = check_shard((int(index), int(count)))
    return {
        **{key: value for key, value in settings.items() if key != "methods"},
        "methods": _names(methods),
        "baselines": baselines if baselines == "all" else _names(baselines),
        "method_settings": settings.get("methods"),
        "seeds": seeds,
        "grid": axes or None,
        "shard": job,
        "dry_run": dry_run,
    }


def _names(listed: str | None) -> list[str] | None:
    return None if listed is None else [name.strip() for name in listed.split(",") if name.strip()]


def print_comparison(summary: Mapping[str, Any]) -> None:
    from unskew.analysis.summary import KINDS, explain_partial
    from unskew.cli.tables import UNDEFINED, print_table, switches
    from unskew.metrics import PARTIAL
    from unskew.reporting.wording import PAIRED, with_interval

    def cell(row: Mapping[str, Any], key: str, sign: str = "") -> str:
        partial = (key if key in KINDS else "own") in row["partial"]
        return with_interval(row[key], partial, sign) if row[key] else UNDEFINED

    rows, baseline = summary["methods"], summary["best_baseline"]
    columns = {
        "method": list(rows),
        **{kind: [cell(row, kind) for row in rows.values()] for kind in KINDS},
        f"vs {baseline}": [cell(row, "difference", "+") for row in rows.values()],
        "with": [switches(row) for row in rows.values()],
        "tuned": [row["chosen"] or UNDEFINED for row in rows.values()],
    }
    shown = {name: cells for name, cells in columns.items() if set(cells) - {UNDEFINED}}
    print_table(list(shown), zip(*shown.values(), strict=True))
    seeds = len({seed for seed, _ in summary["planned"]})
    spread = f"mean ± 95% interval over {seeds} seeds" if seeds > 1 else "one seed"
    marked = explain_partial(rows)
    print(f"\nTest {summary['metric']} in %, {spread}{', except where marked' * bool(marked)}.")
    if any(row["difference"] for row in rows.values()):
        print(PAIRED)
    for sentence in marked:
        print(PARTIAL, sentence)
