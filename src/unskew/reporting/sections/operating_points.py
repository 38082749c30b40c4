"""What each site can expect of its model for each class, in the terms that a clinic acts on."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from unskew.evaluation.performance import RATES, STEPS
from unskew.reporting import charts
from unskew.reporting.blocks import Figure, Table, Topic
from unskew.reporting.disclosure import FEWEST_SHOWN
from unskew.reporting.stored import Json
from unskew.reporting.wording import UNDEFINED, percent, rate_in_range
from unskew.tasks import TASKS

MOST_DRAWN = 8
"""With more sites, figures would take long to draw."""
MOST_DESCRIBED = 24
"""With more, the details are only in each site's own files."""
SQUARE = 3.7
RATE_NAMES = dict(zip(RATES, ("sensitivity", "specificity", "PPV", "NPV"), strict=True))
THRESHOLD_RATES = ("sensitivity", "specificity", "referred")
RATES_NOTE = (
    "In %, with the 95% interval and the number of examples that the rate is out of. A rate out "
    f"of fewer than {FEWEST_SHOWN} is left out."
)
UNSHOWN = (
    f"A class with fewer than {FEWEST_SHOWN} examples at a site is left out, and may do worse."
)


def topics(numbers: Json) -> list[Topic]:
    if not TASKS[numbers["task"]].has_classes:
        return [_fits(numbers["answers"], bool(TASKS[numbers["task"]].label_roles))]
    return [_site(name, anchor, numbers) for name, anchor in anchors(numbers).items()]


def anchors(numbers: Json) -> dict[str, str]:
    """For each site that has details, the place of those in the page."""
    sites = numbers["answers"] if len(numbers["answers"]) <= MOST_DESCRIBED else {}
    return {
        name: f"site-{place}"
        for place, (name, site) in enumerate(sites.items(), 1)
        if site["classes"]
    }


def weakest_first(site: Json) -> list[str]:
    return sorted(site["classes"], key=lambda name: site["classes"][name]["sensitivity"]["value"])


def lacks_classes(site: Json, numbers: Json) -> bool:
    """Whether any is scarce or absent. The report does not tell those apart."""
    return len(site["classes"]) < len(numbers["classes"])


def rates_table(title: str, site: Json) -> list[Table]:
    classes, alone = site["classes"], (site.get("alone") or {}).get("classes", {})
    columns = {
        "class": list(classes),
        **{name: [_rate(c[rate]) for c in classes.values()] for rate, name in RATE_NAMES.items()},
        "sensitivity alone": [
            percent(alone[name]["sensitivity"]["value"]) if name in alone else UNDEFINED
            for name in classes
        ],
    }
    return [Table.of(title, columns, RATES_NOTE)] if classes else []


def _site(name: str, anchor: str, numbers: Json) -> Topic:
    site, colours = numbers["answers"][name], charts.class_colours(numbers["classes"])
    is_drawn = len(numbers["answers"]) <= MOST_DRAWN
    curves = _curves(site["classes"], colours) * is_drawn
    sentences = [
        f"It names {point['class']} from a probability of {point['threshold']:.3g} on."
        for point in site["operating_points"]
        if point["threshold"] is not None
    ]
    sentences += ["A dot on a curve marks where the model's answers lie."] * bool(curves)
    sentences += [UNSHOWN] * lacks_classes(site, numbers)
    return Topic(
        name,
        " ".join(sentences),
        curves + _calibration(site) * is_drawn,
        [replace(table, colours=colours) for table in rates_table(f"{name}: by class", site)],
        anchor=anchor,
    )


def _rate(rate: Json | None) -> str:
    return f"{rate_in_range(rate)} of {rate['of']:,}" if rate else UNDEFINED


def _curves(classes: Json, colours: Mapping[str, str]) -> list[Figure]:
    roc, recall, steps = [], [], STEPS.tolist()
    for name, found in classes.items():
        if "precisions" not in found:
            continue
        false, sensitivity = found["false_positive_rates"], found["sensitivity"]["value"]
        area = f"{found.get('auroc', 1 - np.trapezoid(false, steps)):.2f}"
        about = "" if "auroc" in found else "about "  # the stored curve has few points
        label = f"{charts.short(name)}: {about}{area}"
        dot = 1 - found["specificity"]["value"], sensitivity
        roc.append(charts.Line(label, colours[name], [*false, 1], [*steps, 1], dot=dot))
        dot = found["ppv"] and (sensitivity, found["ppv"]["value"])
        recall.append(charts.Line(name, colours[name], steps, found["precisions"], dot=dot))
    rates = "1 \N{MINUS SIGN} specificity", "Sensitivity"
    drawings = {
        "ROC curves": charts.unit_square(roc, *rates, diagonal=True, legend="Area under the curve"),
        "PPV against sensitivity": charts.unit_square(recall, "Sensitivity", "PPV"),
    }
    return [Figure(title, draw, SQUARE) for title, draw in drawings.items()] if roc else []


def _calibration(site: Json) -> list[Figure]:
    line = _reliability(site)
    draw = charts.unit_square([line], "Probability given", "Share that was right", diagonal=True)
    return [Figure("Calibration", draw, SQUARE)] * (len(line.x) > 1)


def _fits(sites: Json, is_timed: bool) -> Topic:
    figures = []
    for name, site in sites.items():
        line = _reliability(site)
        if len(line.x) > 1 and len(sites) <= MOST_DESCRIBED:
            ends = [min(*line.x, *line.y), max(*line.x, *line.y)]
            ideal = charts.Line("ideal", charts.FAINT, ends, ends)
            figures.append(Figure(name, charts.lines([line, ideal], "Predicted", "Observed")))
    text = "A point is the mean of some of the site's examples, in the order of their predictions."
    text += " It is the risk of an event by the site's last time." * is_timed
    return Topic("Predicted and observed", text, figures)


def _reliability(site: Json) -> charts.Line:
    said, true = ([each[key] for each in site["reliability"]] for key in ("predicted", "true"))
    return charts.Line("the model", charts.INK, said, true)
