"""`unskew predict`, `evaluate`, `adapt`, `forget` and `export`: a finished run in use."""

import json
from collections.abc import Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any

import typer

import unskew
from unskew.cli.flags import NAMING_FLAGS, RunArgument, SourceArgument, with_settings
from unskew.cli.train import mention_report, show
from unskew.text import printable

app = typer.Typer()

ROWS_AT_ONCE = 256

ClientOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Use this site's model, not the shared one.")
]
MethodOption = Annotated[
    str | None, typer.Option(metavar="MODULE:NAME", help="Your own method, if the run used one.")
]
BackboneOption = Annotated[
    str | None, typer.Option(metavar="MODULE:NAME", help="Your own backbone, if the run used one.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, with every detail.")]


@app.command()
@with_settings("sensitivity", "column", "device", "skip_unreadable", assignments=False)
def predict(
    run: RunArgument,
    paths: Annotated[
        list[str], typer.Argument(help="Images, folders, manifests, tables or .npz files.")
    ],
    client: ClientOption = None,
    coverage: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="Add the classes that cannot be ruled out."),
    ] = None,
    method: MethodOption = None,
    backbone: BackboneOption = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Label new examples, as CSV: path, label, confidence, then p_CLASS for each class."""
    from unskew.cli.display import showing_progress
    from unskew.runs.storage import csv_text

    def write(text: str) -> None:  # UTF-8 whatever the locale, like the CSV files of a run
        typer.echo(text.encode(errors="backslashreplace"), nl=False)

    with showing_progress():
        rows = unskew.predict(
            run,
            paths,
            client=client,
            coverage=coverage,
            method=method,
            backbone=backbone,
            **settings,
        )
        first = next(rows)
        columns, rows = list(first), chain([first], rows)
        write(header := csv_text(columns, []))
        while block := list(islice(rows, ROWS_AT_ONCE)):
            write(csv_text(columns, block).removeprefix(header))


@app.command()
@with_settings(
    "sensitivity", *NAMING_FLAGS, "device", "data_dir", "skip_unreadable", assignments=False
)
def evaluate(
    run: RunArgument,
    source: SourceArgument,
    client: Annotated[
        str | None, typer.Option(metavar="NAME", help="Score this site's model on its data.")
    ] = None,
    as_json: JsonOption = False,
    method: MethodOption = None,
    backbone: BackboneOption = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Score the shared model, or a site's own, on examples that it did not train on."""
    from unskew.cli.display import showing_progress

    with showing_progress():
        scores = unskew.evaluate(
            run, source, client=client, method=method, backbone=backbone, **settings
        )
    if as_json:
        print(json.dumps(scores, indent=1))
    else:
        _print_evaluation(scores)


@app.command()
@with_settings(
    *("local_epochs", "local_steps", "batch_size", "lr", "metric", "seed"),
    *("sensitivity", *NAMING_FLAGS, "window", "device", "data_dir", "skip_unreadable"),
)
def adapt(
    run: RunArgument,
    source: Annotated[
        str, typer.Argument(help="The site's data: labelled as for train, or a folder of images.")
    ],
    client: Annotated[str, typer.Option(metavar="NAME", help="The name of the new site.")],
    out: Annotated[Path, typer.Option(metavar="NEW_RUN", help="The run folder to make.")],
    unlabelled: Annotated[
        bool, typer.Option("--unlabelled", help="Do not take subfolders for classes.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a run in NEW_RUN.")
    ] = False,
    rounds: Annotated[int | None, typer.Option(help="Rounds of training.  [default: 10]")] = None,
    method: MethodOption = None,
    backbone: BackboneOption = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Give a new site its own model. Batch size, rate, metric and seed default to RUN's."""
    from unskew.cli.display import showing_progress

    flags = {"rounds": rounds, "method": method, "backbone": backbone}
    settings |= {name: value for name, value in flags.items() if value is not None}
    with showing_progress():
        adapted = unskew.adapt(
            run,
            source,
            client=client,
            out=out,
            unlabelled=unlabelled,
            overwrite=overwrite,
            **settings,
        )
    _print_adaptation(client, adapted.results["clients"][client], adapted.results["task"])
    print(printable(f"The model of {client} is in {out}."))
    mention_report(out)


@app.command()
def forget(
    run: RunArgument,
    client: Annotated[str, typer.Option(metavar="NAME", help="The site to leave out.")],
    out: Annotated[Path, typer.Option(metavar="NEW_RUN", help="The run folder to make.")],
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a run in NEW_RUN.")
    ] = False,
    backbone: BackboneOption = None,
) -> None:
    """Make a run of dfl-linear again, as if a site had never joined."""
    from unskew.cli.display import showing_progress

    with showing_progress():
        remade = unskew.forget(run, client=client, out=out, overwrite=overwrite, backbone=backbone)
    show(remade)
    print(printable(f"{run} still holds the records of {client}. Delete it when you are ready."))


@app.command()
@with_settings("sensitivity", assignments=False)
def export(
    run: RunArgument,
    out: Annotated[Path, typer.Option(metavar="FILE.onnx", help="The file to write.")],
    client: ClientOption = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the file and its model card.")
    ] = False,
    method: MethodOption = None,
    backbone: BackboneOption = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Write a model as one ONNX file, with its preprocessing and calibration, and a model card."""
    settings |= {"method": method, "backbone": backbone}
    path = unskew.export(run, out=out, client=client, overwrite=overwrite, **settings)
    print(f"Wrote {path} ({path.stat().st_size / 1e6:.3g} MB): {_whose(client)}.")
    print(f"Its model card is {path.with_suffix('.card.md')}.")


def _whose(client: str | None) -> str:
    return "the shared model" if client is None else f"the model of {client}"


def _print_evaluation(scores: Mapping[str, Any]) -> None:
    from unskew.cli.headline import print_rates
    from unskew.cli.tables import headings, in_units, print_table, score_cell, score_cells
    from unskew.metrics import PARTIAL
    from unskew.tasks import TASKS

    task, mean = scores["task"], scores["mean"]
    rows = [[name, s["examples"], *score_cells(s, task)] for name, s in scores["clients"].items()]
    means = [
        score_cell(m, mean[m]) + PARTIAL * (m in scores["left_out"]) for m in TASKS[task].shown
    ]
    print_table(
        ["site", "examples", *headings(task)], rows, [["mean", "", *means]] * (len(rows) > 1)
    )
    print(f"\nScores {in_units(task)} of {_whose(scores['client'])}.")
    if scores["left_out"]:
        print(f"{PARTIAL} Over fewer sites, since some have no such score.")
    for name in scores["thresholds"]:
        print_rates(name, {site: s["rates"].get(name) for site, s in scores["clients"].items()})
    if any(each["trained_on"] is None for each in scores["clients"].values()):
        print("Whether the run trained on these examples cannot be told from this folder.")


def _print_adaptation(client: str, scores: Mapping[str, Any], task: str) -> None:
    from unskew.cli.tables import headings, in_units, print_table, score_cells

    if "unlabelled" in scores:
        print(f"Re-estimated statistics on {scores['unlabelled']} unlabelled examples.")
        return
    rounds = f" for {scores['personal_rounds']} rounds" * bool(scores["personal_rounds"])
    print(f"Trained on {scores['train']} labelled examples{rounds}.")
    if not scores["test"]:
        print("None was kept for testing: score the model on others with `unskew evaluate`.")
        return
    models = {client: scores, "shared": scores["shared"]}
    print()
    print_table(
        ["model", *headings(task)], [[n, *score_cells(s, task)] for n, s in models.items() if s]
    )
    print(f"\nScores {in_units(task)} on {scores['test']} test examples.")
