"""`unskew reproduce`."""

from typing import Annotated, Any

import typer

import unskew
from unskew.cli import comparison
from unskew.cli.flags import TRAINING_FLAGS, ConfigOption, SpreadOption, TrackOption, with_settings
from unskew.cli.train import mention_report
from unskew.config.layers import gather
from unskew.research.protocol import protocol_file, read_protocol

app = typer.Typer()


@app.command()
@with_settings(*TRAINING_FLAGS)
def reproduce(
    table: Annotated[
        str, typer.Argument(help="suite, verification, ablation, curves, domainnet, or a file.")
    ],
    out: comparison.OutOption,
    only: Annotated[
        str | None, typer.Option(metavar="BENCHMARK", help="Run just this one.")
    ] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="A short run, to check the set-up.")
    ] = False,
    source: Annotated[str | None, typer.Option(help="Run the protocol on other data.")] = None,
    methods: comparison.MethodsOption = None,
    baselines: comparison.BaselinesOption = None,
    seeds: comparison.SeedsOption = None,
    grid: comparison.GridOption = None,
    shard: comparison.ShardOption = None,
    dry_run: comparison.DryRunOption = False,
    config: ConfigOption = None,
    track: TrackOption = None,
    spread: SpreadOption = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Rerun our suite, or a table or figure of the DFL paper beside the published values."""
    print(f"Protocol: {protocol_file(table)}")
    arguments = comparison.comparison_arguments(
        methods, baselines, seeds, grid, shard, dry_run, settings
    )
    protocol = read_protocol(table)  # checked now, before PyTorch takes seconds to load
    protocol.check_size(protocol.configs(only, quick, gather(config, {})), arguments)
    arguments |= {"track": track, "spread": spread}

    from unskew.cli.display import showing_progress
    from unskew.cli.tables import print_table

    with showing_progress():
        done = unskew.reproduce(
            table,
            out=out,
            only=only,
            quick=quick,
            source=source,
            config=config,
            **arguments,
        )
    for each in done.tables:
        print(f"\n{each['title']}")
        print_table(each["columns"], each["rows"])
        if each["note"]:
            print(each["note"])
    if dry_run:
        comparison.print_plan(list(done.comparisons.values()))
        return
    print(f"\n{done.note}".rstrip())
    mention_report(out)
    comparison.check_complete(list(done.comparisons.values()))
