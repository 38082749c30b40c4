"""What a reviewer asks of each site's model: subgroups, calibration and net benefit."""

from unskew.reporting import charts
from unskew.reporting.blocks import Drawing, Figure, Table, Topic
from unskew.reporting.disclosure import FEWEST_SHOWN
from unskew.reporting.sections.operating_points import MOST_DESCRIBED, MOST_DRAWN
from unskew.reporting.stored import Json
from unskew.reporting.wording import calibration_rows, metric_name, subgroup_rows


def topics(numbers: Json) -> list[Topic]:
    sites = numbers["answers"] if len(numbers["answers"]) <= MOST_DESCRIBED else {}
    (columns, *subgroups), (headings, *lines) = subgroup_rows(sites), calibration_rows(sites)
    curves = [
        (f"{site}: {name}", found["decisions"])
        for site, each in sites.items()
        for name, found in each["outcomes"].items()
        if found["decisions"]
    ]
    return [
        Topic(
            "Subgroups",
            f"A subgroup is scored on those of its classes that have {FEWEST_SHOWN} or more "
            "patients, and needs two. Sizes are rounded down, and scores to whole points.",
            tables=[Table(f"{metric_name(numbers['metric'])} by subgroup", columns, subgroups)]
            * bool(subgroups),
        ),
        Topic(
            "Calibration",
            "A slope below 1 means that the predictions are too extreme, and an intercept above 0 "
            "that they are too low.",
            tables=[Table("Calibration slope and intercept", headings, lines)] * bool(lines),
        ),
        Topic(
            "Decision curves",
            "The net benefit is the share of patients who are rightly acted on, less the share "
            "wrongly acted on times the odds of the threshold. A model is of use where it lies "
            "above both acting on everyone and on nobody. It is rounded to "
            f"{FEWEST_SHOWN} patients.",
            [Figure(title, _drawing(each)) for title, each in curves[:MOST_DRAWN]],
        ),
    ]


def _drawing(curve: Json) -> Drawing:
    x, floor = curve["thresholds"], -0.2 * max(*curve["high"], 0.01)
    benefit, low, high = ([max(v, floor) for v in curve[key]] for key in ("benefit", "low", "high"))
    everyone = [value for value in curve["everyone"] if value >= floor]
    lines = [
        charts.Line("the model", charts.INK, x, benefit, (low, high)),
        charts.Line("everyone", charts.PALETTE[1], x[: len(everyone)], everyone),
        charts.Line("nobody", charts.FAINT, [x[0], x[-1]], [0, 0]),
    ]
    return charts.lines(lines, "Probability from which to act", "Net benefit")
