"""How training went, and where the finished models err."""

from collections.abc import Collection, Mapping
from functools import partial

import numpy as np

from unskew.metrics import PARTIAL
from unskew.reporting import charts
from unskew.reporting.blocks import Figure, Table, Topic
from unskew.reporting.disclosure import FEWEST_SHOWN
from unskew.reporting.stored import Json
from unskew.reporting.wording import MARKED, counted, metric_name

COSTS = {"round": "Round", "seconds": "Seconds", "megabytes": "Megabytes sent and received"}
COMMONEST_MISTAKES = 10
MOST_DRAWN_CLASSES = 100


def topics(numbers: Json) -> list[Topic]:
    return [_progress(numbers), _losses(numbers), _cross(numbers), _confusion(numbers)]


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
        ("validation_loss", "cross-entropy", "", 1),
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
    return Topic("Progress", text, progress_figures(numbers))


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
    text = "On training data, each with its weight, averaged over a round's steps and clients."
    return Topic("Loss terms", text, figures)


def _cross(numbers: Json) -> Topic:
    figures, text = [], ""
    for label, method in numbers["methods"].items():
        if (sample := method["sample"]) and len(clients := sample["clients"]) > 1:
            draw = partial(
                charts.matrix,
                percentages=100 * np.array(method["cross_accuracy"]),
                rows=clients,
                columns=clients,
                y_label="Model of",
                x_label="Data of",
            )
            figures.append(Figure(label, draw, min(3.5, 1.8 + len(clients) / 4)))
            text = (
                f"Accuracy in % on {describe_sample(sample, numbers)}. A strong diagonal means "
                "that models are tied to their own clients."
            )
    return Topic("Each client's model on every client's data", text, figures)


def describe_sample(sample: Json, numbers: Json) -> str:
    def part(count: int, whole: int, noun: str, plural: str) -> str:
        return (
            counted(count, noun, plural) if count >= whole else f"{count} of the {whole} {plural}"
        )

    clients = part(len(sample["clients"]), len(numbers["clients"]), "client", "clients")
    classes = part(sample["classes"], len(numbers["classes"]), "class", "classes")
    split = sample.get("split", "test")  # as in format 1
    return f"{counted(sample['examples'], f'{split} example')} from {clients} and {classes}"


def _confusion(numbers: Json) -> Topic:
    classes, figures, mistakes = numbers["classes"], [], []
    pooled = {n: m["confusion"] for n, m in numbers["methods"].items() if m["confusion"]}
    for label, confusion in pooled.items():
        if len(classes) <= MOST_DRAWN_CLASSES:
            figures.append(_confusion_figure(label, confusion["cells"], classes))
        errors = [cell for cell in confusion["cells"] if cell["true"] != cell["predicted"]]
        for cell in sorted(errors, key=lambda cell: -cell["share"])[:COMMONEST_MISTAKES]:
            share = f"{100 * cell['share']:.0f}"
            mistakes.append([label, classes[cell["true"]], classes[cell["predicted"]], share])
    columns = ["method", "true class", "taken for", "% of the class"]
    unreadable = mistakes and len(classes) > charts.MOST_WRITTEN_CELLS
    tables = [Table("Commonest mistakes", columns, mistakes)] if unreadable else []
    text = (
        "In % of each true class, over the clients' test data and the seeds. A cell of fewer than "
        f"{FEWEST_SHOWN} examples is left blank."
    )
    return Topic("Confusion", text, figures, tables)


def _confusion_figure(label: str, cells: list[Json], classes: list[str]) -> Figure:
    percentages = np.zeros((len(classes), len(classes)))
    for cell in cells:
        percentages[cell["true"], cell["predicted"]] = 100 * cell["share"]
    draw = partial(
        charts.matrix,
        percentages=percentages,
        rows=classes,
        columns=classes,
        y_label="True class",
        x_label="Predicted class",
    )
    return Figure(label, draw, 3.3)
