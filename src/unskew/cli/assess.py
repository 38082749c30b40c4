"""`unskew assess`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import unskew
from unskew.cli.flags import DATA_FLAGS, DEALING_FLAGS, ConfigOption, SourceArgument, with_settings
from unskew.cli.train import mention_report
from unskew.config.data import MOST_SPLITS
from unskew.text import printable

if TYPE_CHECKING:
    from unskew.workflows.assess import Assessment

app = typer.Typer()


@app.command()
@with_settings("preset", "backbone", "weights", "metric", "device", *DATA_FLAGS, *DEALING_FLAGS)
def assess(
    source: SourceArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the report.")],
    splits: Annotated[
        int, typer.Option(min=1, max=MOST_SPLITS, help="Five splits test every example once.")
    ] = 5,
    config: ConfigOption = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Say for each site whether joining helps. The preset quick and its metric are the default."""
    from unskew.cli.display import showing_progress

    with showing_progress():
        assessment = unskew.assess(source, out=out, splits=splits, config=config, **settings)
    show_assessment(assessment)


def show_assessment(assessment: "Assessment") -> None:
    from unskew.cli.tables import print_table
    from unskew.reporting.wording import assessment_rows, counted, verdict_sentence

    columns, *rows = assessment_rows(assessment.clients)
    print_table(columns, rows)
    print(f"\nTest {assessment.metric} in %, over {counted(assessment.splits, 'split')}.\n")
    for name, site in assessment.clients.items():
        print(printable(verdict_sentence(name, site)))
    mention_report(assessment.path)
