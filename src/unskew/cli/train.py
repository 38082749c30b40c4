"""`unskew train` and `unskew resume`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import unskew
from unskew.cli.flags import (
    TRAINING_FLAGS,
    ConfigOption,
    RunArgument,
    SourceArgument,
    SpreadOption,
    TrackOption,
    with_settings,
)
from unskew.text import printable

app = typer.Typer()


@app.command()
@with_settings("method", "init", *TRAINING_FLAGS)
def train(
    source: SourceArgument,
    out: Annotated[
        Path | None, typer.Option(metavar="RUN", help="The run folder; by default one in runs/.")
    ] = None,
    config: ConfigOption = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a run in RUN.")] = False,
    track: TrackOption = None,
    spread: SpreadOption = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Give each site its own model, simulating them all on this machine."""
    from unskew.cli.display import showing_progress

    with showing_progress():
        run = unskew.train(
            source,
            out=out,
            config=config,
            overwrite=overwrite,
            track=track,
            spread=spread,
            **settings,
        )
    show(run)


@app.command()
@with_settings(
    "method", "backbone", "transform", "workers", "device", "data_dir", assignments=False
)
def resume(
    run: RunArgument,
    source: Annotated[str | None, typer.Option(help="Where the data is, if it has moved.")] = None,
    track: TrackOption = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Go on from a run's last checkpoint."""
    from unskew.cli.display import showing_progress

    with showing_progress():
        finished = unskew.resume(run, source, track=track, **settings)
    show(finished)


def show(run: "unskew.Run") -> None:
    from unskew.cli.headline import print_headline
    from unskew.cli.tables import print_test_scores

    print_headline(run.path, run.results)
    print_test_scores(run.results)
    print("\n" + printable(f"Run: {run.path}"))
    mention_report(run.path)


def mention_report(folder: Path) -> None:
    from unskew.runs.folder import REPORT

    if (folder / REPORT).exists():
        print(printable(f"Report: {folder / REPORT}"))
