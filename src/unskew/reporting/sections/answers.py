"""What each site can expect of its model, in the terms that a clinic acts on."""

from functools import partial

from unskew.answers.performance import RATES, STEPS
from unskew.metrics import metric_key
from unskew.reporting import charts
from unskew.reporting.blocks import Figure, Table, Topic
from unskew.reporting.disclosure import FEWEST_SHOWN
from unskew.reporting.stored import Json
from unskew.reporting.wording import UNDEFINED, metric_name, percent

MOST_SITES = 8
"""With more, the details are only in each site's own files."""
RATE_NAMES = dict(zip(RATES, ("sensitivity", "specificity", "PPV", "NPV"), strict=True))
RATES_NOTE = (
    "In %, with the 95% interval and the number of examples that the rate is out of. A rate out "
    f"of fewer than {FEWEST_SHOWN} is left out. The site's answers.csv has every count."
)


def topics(numbers: Json) -> list[Topic]:
    if not (sites := numbers["answers"]):
        return []
    details = sites if len(sites) <= MOST_SITES else {}
    return [_overview(sites, numbers), *(_site(name, site) for name, site in details.items())]


def _overview(sites: Json, numbers: Json) -> Topic:
    is_regression = numbers["task"] == "regression"
    metrics = dict.fromkeys(
        [metric_key(numbers["metric"]), "rmse" if is_regression else "accuracy"]
    )
    guess = "the mean" if is_regression else "the commonest"

    def cell(metric: str, value: float | None) -> str:
        return f"{value:.4g}" if metric == "rmse" and value is not None else percent(value)

    columns = {"site": list(sites), "test examples": [str(s["examples"]) for s in sites.values()]}
    for metric in metrics:
        name = "RMSE" if metric == "rmse" else metric_name(metric.replace("_", "-"))
        columns[name] = [cell(metric, site["scores"][metric]) for site in sites.values()]
        columns[f"{name} of {guess}"] = [cell(metric, s["always"][metric]) for s in sites.values()]
    columns["calibration error"] = [
        percent(s["scores"]["calibration_error"]) for s in sites.values()
    ]
    note = f"The second of each pair is the score of always giving {guess} answer of the site."
    return Topic("Each site's model", tables=[Table.of("Against a constant answer", columns, note)])


def rates_table(title: str, site: Json) -> list[Table]:
    rows = [[name, *(_rate(c[rate]) for rate in RATES)] for name, c in site["classes"].items()]
    return [Table(title, ["class", *RATE_NAMES.values()], rows, RATES_NOTE)] if rows else []


def _site(name: str, site: Json) -> Topic:
    classes, points = site["classes"], site["operating_points"]
    text = " ".join(
        f"It names {point['class']} from a probability of {point['threshold']:.3g} on, to find "
        f"{point['sensitivity']:.0%} or more of that class."
        for point in points
        if point["threshold"] is not None
    )
    return Topic(
        name, text, [*_curves(classes), *_reliability(site)], rates_table(f"{name}: by class", site)
    )


def _rate(rate: Json | None) -> str:
    if rate is None:
        return UNDEFINED
    low, high = (f"{100 * end:.0f}" for end in rate["interval"])
    return f"{100 * rate['value']:.0f} ({low} to {high}) of {rate['of']:,}"


def _curves(classes: Json) -> list[Figure]:
    drawn = {label: found for label, found in classes.items() if "precisions" in found}
    colours, steps = charts.colours_of(list(drawn)), STEPS.tolist()
    roc = [charts.Line(n, colours[n], c["false_positive_rates"], steps) for n, c in drawn.items()]
    recall = [charts.Line(n, colours[n], steps, c["precisions"]) for n, c in drawn.items()]
    figures = [
        Figure(
            "ROC",
            partial(charts.lines, series=roc, x_label="1 - specificity", y_label="Sensitivity"),
        ),
        Figure(
            "Precision and recall",
            partial(charts.lines, series=recall, x_label="Sensitivity", y_label="PPV"),
        ),
    ]
    return figures if drawn else []


def _reliability(site: Json) -> list[Figure]:
    if not (bins := site["reliability"]):
        return []
    said, true = ([each[key] for each in bins] for key in ("predicted", "true"))
    ends = [min(said + true), max(said + true)]
    series = [
        charts.Line("the model", charts.PALETTE[0], said, true),
        charts.Line("ideal", charts.PALETTE[-1], ends, ends),
    ]
    draw = partial(charts.lines, series=series, x_label="Predicted", y_label="Observed")
    return [Figure("Reliability", draw)]
