"""How training went."""

from collections.abc import Collection, Mapping
from functools import partial

from unskew.metrics import PARTIAL
from unskew.reporting import charts
from unskew.reporting.blocks import Figure, Topic
from unskew.reporting.stored import Json
from unskew.reporting.wording import MARKED, metric_name

COSTS = {"round": "Round", "seconds": "Seconds", "megabytes": "Megabytes sent and received"}


def topics(numbers: Json) -> list[Topic]:
    return [_progress(numbers), _losses(numbers)]


def curves_figure(
    title: str,
    curves: Mapping[str, Json],
    colours: Mapping[str, str],
    y_label: str,
    x: str = "round",
    scale: float = 1,
    log: bool = False,
) -> list[Figure]:
    """One figure, or none if there is nothing to draw."""
    series = []
    for label, curve in curves.items():
        mean, low, high = ([scale * v for v in curve[key]] for key in ("mean", "low", "high"))
        if any(curve[x]):  # `pooled` and `local` send nothing
            name = label + PARTIAL * curve["partial"]
            series.append(charts.Line(name, colours[label], curve[x], mean, (low, high)))
    draw = partial(charts.lines, series=series, x_label=COSTS[x], y_label=y_label, log=log)
    return [Figure(title, draw)] if series else []


def by_method(numbers: Json, group: str, key: str) -> dict[str, Json]:
    return {label: m[group][key] for label, m in numbers["methods"].items() if key in m[group]}


def progress_figures(numbers: Json, costs: Collection[str] = tuple(COSTS)) -> list[Figure]:
    colours, metric = charts.colours_of(list(numbers["methods"])), metric_name(numbers["metric"])
    figures = []
    for key, name, unit, scale in [
        ("validation", metric, " (%)", 100),
        ("validation_loss", "loss", "", 1),
    ]:
        curves = by_method(numbers, "curves", key)
        for x in costs:
            heading = f"{name[0].upper()}{name[1:]} by {x}"
            figures += curves_figure(heading, curves, colours, f"Validation {name}{unit}", x, scale)
    return figures


def _progress(numbers: Json) -> Topic:
    text = "On validation data."
    if any(method["runs"] > 1 for method in numbers["methods"].values()):
        text += " A line is the mean over seeds, and its band spans the lowest to the highest."
    if any(c["partial"] for m in numbers["methods"].values() for c in m["curves"].values()):
        text += f" {MARKED}"
    # Time and traffic tell something only beside another method's.
    costs = list(COSTS) if len(numbers["methods"]) > 1 else ["round"]
    return Topic("Progress", text, progress_figures(numbers, costs))


def _losses(numbers: Json) -> Topic:
    """A figure for each phase that has several terms, and one for all the other methods."""
    losses = {label: method["losses"] for label, method in numbers["methods"].items()}
    plain = {
        label: next(iter(terms.values())) for label, terms in losses.items() if len(terms) == 1
    }
    figures = curves_figure("Methods with one term", plain, charts.colours_of(list(losses)), "Loss")
    for label in [label for label in losses if label not in plain]:
        phases: dict[str, dict[str, Json]] = {}
        for name, curve in losses[label].items():
            phase, _, term = name.partition("/")
            phases.setdefault(phase, {})[term.replace("_", "-")] = curve
        colours = charts.colours_of(list(dict.fromkeys(t for p in phases.values() for t in p)))
        for phase, terms in phases.items():
            figures += curves_figure(f"{label}, {phase} phase", terms, colours, "Loss")
    text = "On training data, each with its weight, averaged over a round's steps and sites."
    return Topic("Loss terms", text, figures)
