"""The commands that take a finished run, and `unskew clear-cache`."""

import json
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any

import typer

import unskew
from unskew.cli import flags
from unskew.cli.flags import NAMING_FLAGS, option, site_option, switch, with_settings
from unskew.cli.help import TRAINING
from unskew.cli.progress import showing_progress
from unskew.text import printable

ROWS_AT_ONCE = 256

# UNSKEW_CACHE may name a folder that has an `images` or a `features` of the user's own.
_HEX = "[0-9a-f]"
_CACHED = (
    *(f"images/{_HEX * 32}/{name}" for name in ("seal", "pixels", "index.json", "lock")),
    # Released versions named these with 64 digits.
    *(f"features/{_HEX * n}.sqlite{suffix}" for n in (32, 64) for suffix in ("", "-journal")),
)

Site = Annotated[str | None, site_option("Use this site's model, not the shared one.")]


@with_settings("sensitivity", "times", "column", "device", "skip_unreadable", assignments=False)
def predict(
    run: flags.Run,
    paths: Annotated[
        list[str], typer.Argument(help="Images, volumes, folders, manifests, tables or .npz files.")
    ],
    client: Site = None,
    coverage: Annotated[
        float | None,
        option(
            "SHARE", "Also give a set of classes that holds the true one this often, as in 0.9."
        ),
    ] = None,
    out: Annotated[
        Path | None, option("DIR", "The folder for masks.  [default: a new one under outlines/]")
    ] = None,
    overwrite: Annotated[bool, switch("--overwrite", "Replace masks that are in --out.")] = False,
    method: flags.OwnMethod = None,
    backbone: flags.OwnBackbone = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Label new examples, and print them as CSV.

    For classes, the columns are path, label, confidence, and then p_CLASS for each class.
    Segmentation also writes a mask for each image or volume.
    """
    from unskew.runs.storage import csv_text

    def write(text: str) -> None:  # UTF-8 whatever the locale, like the CSV files of a run
        typer.echo(text.encode(errors="backslashreplace"), nl=False)

    settings |= {"method": method, "backbone": backbone, "out": out, "overwrite": overwrite}
    with showing_progress():
        rows = unskew.predict(run, paths, client=client, coverage=coverage, **settings)
        first = next(rows)
        columns, rows = list(first), chain([first], rows)
        write(header := csv_text(columns, []))
        while block := list(islice(rows, ROWS_AT_ONCE)):
            write(csv_text(columns, block).removeprefix(header))


@with_settings("sensitivity", assignments=False)
def export(
    run: flags.Run,
    out: Annotated[Path, option("FILE.onnx", "The file to write.")],
    client: Site = None,
    overwrite: Annotated[bool, switch("--overwrite", "Replace the file and its card.")] = False,
    method: flags.OwnMethod = None,
    backbone: flags.OwnBackbone = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Write a model as one ONNX file, with a model card.

    The file includes the model's preprocessing and calibration.
    """
    settings |= {"method": method, "backbone": backbone}
    with showing_progress():
        path = unskew.export(run, out=out, client=client, overwrite=overwrite, **settings)
    print(f"Wrote {path} ({path.stat().st_size / 1e6:.3g} MB): {_whose(client)}.")
    print(f"Its model card is {path.with_suffix('.card.md')}.")


@with_settings(
    *("sensitivity", "subgroup", *NAMING_FLAGS, "device", "data_dir", "skip_unreadable"),
    assignments=False,
)
def evaluate(
    run: flags.Run,
    source: flags.Source,
    client: Annotated[str | None, site_option("Score this site's model on its data.")] = None,
    as_json: flags.Json = False,
    method: flags.OwnMethod = None,
    backbone: flags.OwnBackbone = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Score a model on examples that it did not train on."""
    from unskew.cli.printing.runs import print_evaluation

    settings |= {"method": method, "backbone": backbone}
    with showing_progress():
        scores = unskew.evaluate(run, source, client=client, **settings)
    if as_json:
        print(json.dumps(scores, indent=1))
    else:
        print_evaluation(scores, _whose(scores["client"]))


@with_settings(
    *("local_epochs", "local_steps", "batch_size", "lr", "metric", "seed"),
    *("sensitivity", *NAMING_FLAGS, "window", "device", "data_dir", "skip_unreadable"),
    defaults=False,
)
def adapt(
    run: flags.Run,
    source: Annotated[
        str, typer.Argument(help="The site's data: labelled as for train, or a folder of images.")
    ],
    client: Annotated[str, site_option("The name of the new site.")],
    out: flags.NewRun,
    unlabelled: Annotated[
        bool, switch("--unlabelled", "Use no labels, and do not take subfolders for classes.")
    ] = False,
    overwrite: flags.Overwrite = False,
    rounds: Annotated[
        int | None, option("N", "The number of rounds of training.  [default: 10]", TRAINING)
    ] = None,
    method: flags.OwnMethod = None,
    backbone: flags.OwnBackbone = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Give a new site its own model.

    The batch size, learning rate, metric and seed are those of RUN unless you give others.
    """
    from unskew.cli.printing.runs import mention_report, print_adaptation

    given = {"rounds": rounds, "method": method, "backbone": backbone}
    settings |= {name: value for name, value in given.items() if value is not None}
    with showing_progress():
        results = unskew.adapt(
            run,
            source,
            client=client,
            out=out,
            unlabelled=unlabelled,
            overwrite=overwrite,
            **settings,
        ).results
    print_adaptation(client, results["clients"][client], results["task"])
    print(printable(f"The model of {client} is in {out}."))
    mention_report(out)


def forget(
    run: flags.Run,
    client: Annotated[str, site_option("The site to leave out.")],
    out: flags.NewRun,
    overwrite: flags.Overwrite = False,
    backbone: flags.OwnBackbone = None,
) -> None:
    """Solve the closed form again, as if a site had never joined."""
    from unskew.cli.printing.runs import print_run

    with showing_progress():
        remade = unskew.forget(run, client=client, out=out, overwrite=overwrite, backbone=backbone)
    print_run(remade)
    print(printable(f"{run} still holds the records of {client}. Delete it when you are ready."))


def report(
    folder: Annotated[Path, typer.Argument(help="A run, a comparison or a reproduction.")],
    export: Annotated[
        Path | None, option("DIR", "Also save figures (PNG, PDF) and tables (Markdown, LaTeX).")
    ] = None,
    overwrite: Annotated[bool, switch("--overwrite", "Replace such files in DIR.")] = False,
) -> None:
    """Write report.html and report.json in a folder, finished or not."""
    print(f"Report: {unskew.report(folder, export=export, overwrite=overwrite).path}")
    if export:
        print(f"Figures and tables: {export}")


def clear_cache() -> None:
    """Delete the cached images and features."""
    from unskew.data import cache_folder
    from unskew.runs.storage import delete

    delete(cache_folder(), _CACHED)
    print(f"No images and no features are cached in {cache_folder()}.")


def _whose(client: str | None) -> str:
    return "the shared model" if client is None else f"the model of {client}"
