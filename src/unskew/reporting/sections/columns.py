"""Which of a table's columns matter, and how."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from unskew.reporting import charts
from unskew.reporting.blocks import Figure, Topic
from unskew.reporting.stored import Json
from unskew.tasks import TASKS

MOST_COLUMNS, MOST_CLASSES, LEAST_WEIGHT = 12, 6, 0.01


def topics(numbers: Json) -> list[Topic]:
    if not (effects := numbers.get("columns")):
        return []
    weights = {each["column"]: each["weight"] for each in reversed(effects[:MOST_COLUMNS])}
    figures = [Figure("Weight of each column", _weights(weights), 0.8 + 0.2 * len(weights))]
    drawn = (each for each in effects if each.get("values") and each["weight"] >= LEAST_WEIGHT)
    figures += [_effect(each, numbers) for each in drawn]
    text = (
        "A column's weight is its share in how far the shared model's answers move when that "
        "column alone changes. Each curve is the mean answer at one value of a column. Both come "
        "from made-up rows whose columns are independent, so they show the model and not causes. "
        "Two columns that act only together have weight, but flat curves."
    )
    return [Topic("What the shared model rests on", text, figures)]


@charts.chart
def _weights(axes: Axes, weights: dict[str, float]) -> None:
    axes.barh(range(len(weights)), [100 * v for v in weights.values()], color=charts.nth_colour(0))
    axes.set_yticks(range(len(weights)), [charts.short(name, 24) for name in weights])
    axes.set_xlabel("Weight, in %")


def _effect(effect: Json, numbers: Json) -> Figure:
    task, classes, values = TASKS[numbers["task"]], numbers["classes"], effect["values"]
    answers = np.array(effect["answers"]).T * (100 if task.has_classes else 1)
    places = np.argsort(-np.ptp(answers, axis=1), kind="stable")[:MOST_CLASSES]
    is_pair = task.is_single_label and len(classes) == 2
    shown = {classes[place]: answers[place] for place in ([1] if is_pair else sorted(places))}
    label = "Probability, in %" if task.has_classes else f"Predicted {task.outputs[0]}"
    return Figure(f"By {effect['column']}", _curves(values, shown, effect["column"], label))


@charts.chart
def _curves(
    axes: Axes, values: Sequence[float | str], answers: Json, column: str, label: str
) -> None:
    is_text, colours = isinstance(values[0], str), charts.class_colours(list(answers))
    x = list(range(len(values))) if is_text else [float(value) for value in values]
    lines = [charts.Line(name, colours[name], x, list(y)) for name, y in answers.items()]
    charts.lines(lines, charts.short(column, 40), label)(axes)
    if is_text:
        axes.set_xticks(x, [charts.short(str(value), 12) for value in values], rotation=20)
        for line in axes.lines:
            line.set_linestyle("none")
            line.set_markersize(6)
    elif x[0] > 0 and x[-1] > 50 * x[0]:
        axes.set_xscale("log")
