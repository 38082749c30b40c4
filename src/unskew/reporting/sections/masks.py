"""How well each site's model outlines each class."""

from collections.abc import Iterator

from unskew.reporting import charts
from unskew.reporting.blocks import Figure, Table, Topic
from unskew.reporting.disclosure import FEWEST_SHOWN
from unskew.reporting.sections.operating_points import MOST_DRAWN
from unskew.reporting.stored import Json, Methods
from unskew.reporting.wording import structure_rows
from unskew.runs.answers_file import read_overlays


def topics(numbers: Json, methods: Methods) -> list[Topic]:
    columns, *rows = structure_rows(numbers["answers"])
    text = (
        "A class's Dice is a mean over the examples that have it, or in which it was found. "
        "HD95 is how far the true and the predicted outline lie apart, but for their worst "
        "twentieth, in pixels or for volumes in mm. A missed class counts as the diagonal. "
        f"Intervals are over patients, and a figure of fewer than {FEWEST_SHOWN} is left out."
    )
    return [
        Topic("Outlines", text, tables=[Table("By site and class", columns, rows)] * bool(rows)),
        Topic(
            "Typical and worst cases",
            "The true outline is green, and the predicted one blue.",
            [*_overlays(numbers, methods)][:MOST_DRAWN],
        ),
    ]


def _overlays(numbers: Json, methods: Methods) -> Iterator[Figure]:
    ((run,),) = methods.values()
    for site in numbers["sites"]:
        if rows := read_overlays(run.folder.client(site)):
            yield Figure(site, charts.pictures(rows), 1.9)
