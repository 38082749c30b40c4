"""Where the finished models err."""

import numpy as np

from unskew.reporting import charts
from unskew.reporting.blocks import Figure, Table, Topic
from unskew.reporting.disclosure import FEWEST_SHOWN
from unskew.reporting.stored import Json
from unskew.reporting.wording import counted

COMMONEST_MISTAKES = 10
MOST_DRAWN_CLASSES = 100


def topics(numbers: Json) -> list[Topic]:
    return [_confusion(numbers), _cross(numbers)]


def _cross(numbers: Json) -> Topic:
    figures, text = [], ""
    for label, method in numbers["methods"].items():
        if (sample := method["sample"]) and len(clients := sample["clients"]) > 1:
            accuracies = 100 * np.array(method["cross_accuracy"])
            draw = charts.matrix(accuracies, clients, clients, "Data of", "Model of")
            figures.append(Figure(label, draw, min(3.5, 1.8 + len(clients) / 4)))
            text = (
                f"Accuracy in % on {describe_sample(sample, numbers)}. A strong diagonal means "
                "that models are tied to their own sites."
            )
    return Topic("Each site's model on every site's data", text, figures)


def describe_sample(sample: Json, numbers: Json) -> str:
    def part(count: int, whole: int, noun: str, plural: str) -> str:
        is_all = count >= whole
        return counted(count, noun, plural) if is_all else f"{count} of the {whole} {plural}"

    clients = part(len(sample["clients"]), len(numbers["clients"]), "site", "sites")
    classes = part(sample["classes"], len(numbers["classes"]), "class", "classes")
    examples = counted(sample["examples"], f"{sample['split']} example")
    return f"{examples} from {clients} and {classes}"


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
        "In % of each true class, over the test splits of all sites. A cell of fewer than "
        f"{FEWEST_SHOWN} examples is left blank."
    )
    return Topic("Confusion", text, figures, tables)


def _confusion_figure(label: str, cells: list[Json], classes: list[str]) -> Figure:
    percentages = np.zeros((len(classes), len(classes)))
    for cell in cells:
        percentages[cell["true"], cell["predicted"]] = 100 * cell["share"]
    draw = charts.matrix(percentages, classes, classes, "Predicted class", "True class")
    return Figure(label, draw, 3.3)
