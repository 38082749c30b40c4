"""Single examples as rows of CSV: their splits, and what a model said of them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from unskew.data import Client, Examples, group_keys
from unskew.evaluation.rule import Answer, Rule
from unskew.metrics import Array
from unskew.metrics.uncertainty import Tested
from unskew.names import warn
from unskew.runs.storage import read_tensors, write_csv, write_tensors

TESTED_FILES = {"own": "tested.safetensors", "shared": "tested-shared.safetensors"}
UNSURE = "The model's outputs are not finite for some examples, which get no label."


def prediction_rows(
    names: Array, classes: tuple[str, ...], rule: Rule, answer: Answer, reach: float | None = None
) -> Iterator[dict[str, Any]]:
    """With a conformal `reach`, each row ends with the `set`, or with `low` and `high`."""
    task, (predicted, decided) = rule.kind, answer
    columns, texts = task.columns(classes), task.texts(decided, classes)
    is_sound = np.asarray(np.isfinite(predicted).all(1))
    if not is_sound.all():
        warn(UNSURE)
    for row, name in enumerate(map(str, names)):
        if not is_sound[row]:
            yield {"path": name} | {
                column: "" if column == "label" else np.nan for column in columns
            }
            continue
        cells = dict(
            zip(columns, task.cells(texts[row], predicted[row], decided[row]), strict=True)
        )
        yield {"path": name, **cells} | (
            {} if reach is None else task.within(reach, predicted[row], classes)
        )


def write_client_records(
    folder: Path, client: Client, classes: tuple[str, ...], rule: Rule, answer: Answer, metric: str
) -> None:
    """Which split each example is in, and what the site's model said of each test example."""
    texts, test = rule.kind.texts, client.test
    membership = (
        {"path": name, "label": label, "split": split}
        for split, examples in client.splits().items()
        for name, label in zip(examples.names, texts(examples.truth, classes), strict=True)
    )
    write_csv(folder / "splits.csv", ["path", "label", "split"], membership)
    rows = prediction_rows(test.names, classes, rule, answer)
    rows = (
        row | {"true": true} for row, true in zip(rows, texts(test.truth, classes), strict=True)
    )
    write_csv(folder / "predictions.csv", ["path", *rule.kind.columns(classes), "true"], rows)
    write_tested(folder, "own", rule, answer, test, metric)


def write_tested(
    folder: Path, model: str, rule: Rule, answer: Answer, examples: Examples, metric: str
) -> None:
    """Each example's part in the score of the site's `own` model, or of the `shared` one."""
    if tested := rule.kind.tested(metric, *answer, examples.truth, group_keys(examples)):
        tensors = {name: torch.tensor(value) for name, value in vars(tested).items()}
        write_tensors(folder / TESTED_FILES[model], tensors)


def read_tested(folder: Path, model: str = "own") -> Tested | None:
    """None without the site's folder, and for a run of an earlier format that lacks it."""
    if not (file := folder / TESTED_FILES[model]).exists():
        return None
    return Tested(**{name: value.numpy() for name, value in read_tensors(file).items()})
