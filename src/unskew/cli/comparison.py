"""`unskew compare`, `reproduce` and `table`: methods against each other."""

from pathlib import Path
from typing import Annotated, Any

import typer

import unskew
from unskew.cli import flags
from unskew.cli.flags import all_flags_but, names_in, option, switch, with_settings
from unskew.cli.help import MACHINE, RESEARCH
from unskew.cli.progress import showing_progress
from unskew.config.layers import gather, parse_assignments
from unskew.errors import InputError
from unskew.research.options import MOST_SEEDS, check_shard, comparison_values, read_options
from unskew.research.protocol import protocol_file, read_protocol

Out = Annotated[Path, option("DIR", "The folder for the runs and the tables.")]
Methods = Annotated[str | None, option("A,B", "The methods to run.")]
Baselines = Annotated[str | None, option("A,B|all", "Rivals to add, and to measure leads against.")]
Seeds = Annotated[
    int | None, option("N", f"The runs of each method, up to {MOST_SEEDS}.  [default: 3]", min=1)
]
Grid = Annotated[
    list[str] | None,
    option("KEY=A,B", "Values from which each method chooses on validation data.", RESEARCH),
]
Shard = Annotated[str | None, option("I/N", "Be job I of N (from 1) that share --out.", MACHINE)]
DryRun = Annotated[bool, switch("--dry-run", "Only count the runs and the disk that they need.")]


@with_settings(*all_flags_but("method", "init"))
def compare(
    source: flags.Source,
    out: Out,
    methods: Methods = None,
    baselines: Baselines = None,
    seeds: Seeds = None,
    vary_split: Annotated[
        bool, switch("--vary-split", "Give each seed another split of the data.", RESEARCH)
    ] = False,
    grid: Grid = None,
    shard: Shard = None,
    dry_run: DryRun = False,
    config: flags.Config = None,
    track: flags.Track = None,
    spread: flags.Spread = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Compare methods over several seeds. To go on after a stop, repeat the command."""
    arguments = comparison_arguments(methods, baselines, seeds, grid, shard, dry_run, settings)
    arguments["vary_split"] = vary_split or None
    read_options(comparison_values(config, **arguments))  # before PyTorch takes seconds to load
    arguments |= {"config": config, "track": track, "spread": spread}

    from unskew.cli.printing.comparisons import (
        check_complete,
        print_comparison,
        print_held_out,
        print_plan,
    )
    from unskew.cli.printing.runs import mention_report

    with showing_progress():
        comparison = unskew.compare(source, out=out, **arguments)
    if dry_run:
        print_plan([comparison])
        return
    print_comparison(comparison.summary)
    if len({row["hold_out"] for row in comparison.rows if row["unseen"] is not None}) > 1:
        print_held_out(out)
    print(f"Each run: {out / 'results.csv'}")
    mention_report(out)
    check_complete([comparison])


@with_settings(*all_flags_but("method", "init"), defaults=False)
def reproduce(
    table: Annotated[
        str,
        typer.Argument(
            help="suite, generalisation, verification, ablation, curves, domainnet or a file."
        ),
    ],
    out: Out,
    only: Annotated[str | None, option("BENCHMARK", "Run just this benchmark.")] = None,
    quick: Annotated[bool, switch("--quick", "Make a short run, to check the set-up.")] = False,
    source: Annotated[
        str | None, option("SOURCE", "Run the protocol on other data.", RESEARCH)
    ] = None,
    methods: Methods = None,
    baselines: Baselines = None,
    seeds: Seeds = None,
    grid: Grid = None,
    shard: Shard = None,
    dry_run: DryRun = False,
    config: flags.Config = None,
    track: flags.Track = None,
    spread: flags.Spread = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Rerun our suite, or a table or figure of the DFL paper. Flags override its protocol."""
    print(f"Protocol: {protocol_file(table)}")
    arguments = comparison_arguments(methods, baselines, seeds, grid, shard, dry_run, settings)
    protocol = read_protocol(table)  # checked now, before PyTorch takes seconds to load
    protocol.check_size(protocol.configs(only, quick, gather(config, {})), arguments)
    arguments |= {"config": config, "track": track, "spread": spread}

    from unskew.cli.printing.comparisons import check_complete, print_plan
    from unskew.cli.printing.runs import mention_report
    from unskew.cli.printing.tables import print_table

    with showing_progress():
        done = unskew.reproduce(table, out=out, only=only, quick=quick, source=source, **arguments)
    for each in done.tables:
        print(f"\n{each['title']}")
        print_table(each["columns"], each["rows"])
        if each["note"]:
            print(each["note"])
    if dry_run:
        print_plan(done.comparisons.values())
        return
    print(f"\n{done.note}".rstrip())
    mention_report(out)
    check_complete(done.comparisons.values())


def table(
    results: Annotated[
        list[Path], typer.Argument(help="Comparisons, reproductions or their results.csv.")
    ],
    score: Annotated[str, option("own|worst|shared|unseen", "What the cells hold.")] = "own",
    methods: Annotated[str | None, option("A,B", "The rows, in order.")] = None,
    baselines: Annotated[str | None, option("A,B", "Measure leads against these.")] = None,
    format: Annotated[str, option("latex|markdown", "The markup of the table.")] = "latex",
) -> None:
    """Print one table of results over several data sets."""
    rows = {"methods": names_in(methods), "baselines": names_in(baselines)}
    print(unskew.table(results, score=score, format=format, **rows), end="")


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
        "methods": names_in(methods),
        "baselines": baselines if baselines == "all" else names_in(baselines),
        "method_settings": settings.get("methods"),
        "seeds": seeds,
        "grid": axes or None,
        "shard": job,
        "dry_run": dry_run,
    }
