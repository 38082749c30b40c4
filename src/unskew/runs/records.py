"""Single examples as rows of CSV: their splits, and what a model said of them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from unskew.data import Client, group_keys
from unskew.evaluation.rule import Answer, Rule
from unskew.metrics import Array
from unskew.metrics.uncertainty import Tested
from unskew.names import warn
from unskew.runs.storage import read_tensors, write_csv, write_tensors

TESTED_FILE = "tested.safetensors"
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
    if tested := rule.kind.tested(metric, *answer, test.truth, group_keys(test)):
        write_tensors(folder / TESTED_FILE, {k: torch.tensor(v) for k, v in vars(tested).items()})


def read_tested(folder: Path) -> Tested | None:
    """None without the site's folder, and for a run of format 1."""
    if not (folder / TESTED_FILE).exists():
        return None
    return Tested(**{name: v.numpy() for name, v in read_tensors(folder / TESTED_FILE).items()})
