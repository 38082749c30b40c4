"""`unskew inspect`, `train`, `resume` and `assess`: from the sites' data to a run."""

import json
import shlex
from pathlib import Path
from typing import Annotated, Any

import unskew
from unskew.cli import flags
from unskew.cli.flags import DEALING_FLAGS, READING_FLAGS, all_flags_but, option, with_settings
from unskew.cli.progress import Interrupted, showing_progress
from unskew.config.data import MOST_SPLITS
from unskew.config.plugins import is_plugin
from unskew.text import printable


@with_settings(*READING_FLAGS, *DEALING_FLAGS)
def inspect(
    source: flags.Source,
    as_json: flags.Json = False,
    write_schema: Annotated[
        Path | None, option("FILE.json", "Draft a table's --dictionary.")
    ] = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Show what the data holds, and how much its sites differ."""
    from unskew.cli.printing.inspection import print_inspection

    with showing_progress():
        found = unskew.inspect(source, write_schema=write_schema, **settings)
    if as_json:
        print(json.dumps(found, indent=1))
    else:
        print_inspection(found)
        if write_schema:
            print(f"\nDictionary: {printable(write_schema)}. Add the units, and check the ranges.")


@with_settings(*all_flags_but())
def train(
    source: flags.Source,
    out: Annotated[
        Path | None, option("DIR", "The run folder.  [default: a new one in runs/]")
    ] = None,
    overwrite: flags.Overwrite = False,
    config: flags.Config = None,
    track: flags.Track = None,
    spread: flags.Spread = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Give each site its own model, simulating them all on this machine.

    With no flags, this solves the closed form, for images on a pretrained backbone. To train in
    rounds, name a --method or give --rounds. To go on with an unfinished run, repeat the command
    with its folder as --out.
    """
    from unskew.cli.printing.runs import print_run
    from unskew.runs.folder import RunFolder
    from unskew.workflows.preparation import new_run_folder

    folder = out or new_run_folder(source)
    settings |= {"overwrite": overwrite, "config": config, "track": track, "spread": spread}
    try:
        with showing_progress():
            run = unskew.train(source, out=folder, **settings)
    except Interrupted:
        latest, name = RunFolder(folder).latest(), shlex.quote(str(folder))
        has_code = any(is_plugin(settings.get(key, "")) for key in ("method", "backbone"))
        # A repeat would start anew, or be refused.
        needs_resume = overwrite or has_code or settings.keys() & {"transform", "weights", "init"}
        if needs_resume and latest.started and not latest.finished:
            raise Interrupted(f"run `unskew resume {name}`") from None
        raise Interrupted("repeat the command" + f" with --out {name}" * (not out)) from None
    print_run(run)


@with_settings("transform", "workers", "device", "data_dir", assignments=False, defaults=False)
def resume(
    run: flags.Run,
    source: Annotated[str | None, option("SOURCE", "Where the data is, if it has moved.")] = None,
    track: flags.Track = None,
    method: flags.OwnMethod = None,
    backbone: flags.OwnBackbone = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Go on with an unfinished run, without repeating its flags."""
    from unskew.cli.printing.runs import print_run

    with showing_progress():
        done = unskew.resume(run, source, track=track, method=method, backbone=backbone, **settings)
    print_run(done)


@with_settings(
    *("preset", "backbone", "weights", "metric", "skip_unreadable", "device"),
    *(*READING_FLAGS, *DEALING_FLAGS),
)
def assess(
    source: flags.Source,
    out: Annotated[Path, option("DIR", "The folder for the report.")],
    splits: Annotated[
        int,
        option("N", "The number of splits. Five test every example once.", min=1, max=MOST_SPLITS),
    ] = 5,
    config: flags.Config = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Say for each site whether joining the others helps it."""
    from unskew.cli.printing.runs import print_assessment

    with showing_progress():
        assessment = unskew.assess(source, out=out, splits=splits, config=config, **settings)
    print_assessment(assessment)
