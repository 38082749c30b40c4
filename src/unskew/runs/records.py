"""Single examples as rows of CSV: their splits, and what a model said of them."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from unskew.data import Client, group_keys
from unskew.errors import UnskewWarning
from unskew.evaluation.rule import Answer, Rule
from unskew.metrics.uncertainty import Tested
from unskew.objectives import SEPARATOR, Array
from unskew.runs.storage import read_tensors, write_csv, write_tensors

TESTED_FILE = "tested.safetensors"
UNSURE = "The model's outputs are not finite for some examples, which get no label."


def prediction_columns(task: str, classes: Sequence[str]) -> list[str]:
    if task == "regression":
        return ["path", "value"]
    confidence = ["confidence"] * (task == "classification")
    return ["path", "label", *confidence, *(f"p_{name}" for name in classes)]


def prediction_rows(
    names: Array, classes: tuple[str, ...], rule: Rule, answer: Answer, reach: float | None = None
) -> Iterator[dict[str, Any]]:
    """With a conformal `reach`, each row ends with the `set`, or with `low` and `high`."""
    columns, (predicted, decided) = prediction_columns(rule.task, classes), answer
    is_sound = np.asarray(np.isfinite(predicted).all(1))
    if not is_sound.all():
        warnings.warn(UNSURE, UnskewWarning, stacklevel=1)
    labels = rule.objective.texts(decided, classes)
    for name, label, choice, row, sound in zip(
        names, labels, decided, predicted, is_sound, strict=True
    ):
        if not sound:
            label = {} if rule.task == "regression" else {"label": ""}
            yield dict.fromkeys(columns, np.nan) | {"path": str(name), **label}
        elif rule.task == "regression":
            ends = {} if reach is None else {"low": label - reach, "high": label + reach}
            values = {key: float(f"{v:.7g}") for key, v in ({"value": label} | ends).items()}
            yield {"path": str(name), **values}
        else:
            shares = row.round(6).tolist()
            confidence = [shares[choice]] if rule.task == "classification" else []
            found = dict(zip(columns, [str(name), label, *confidence, *shares], strict=True))
            if reach is not None:
                found["set"] = SEPARATOR.join(classes[c] for c in np.flatnonzero(1 - row <= reach))
            yield found


def write_client_records(
    folder: Path, client: Client, classes: tuple[str, ...], rule: Rule, answer: Answer, metric: str
) -> None:
    """Which split each example is in, and what the client's model said of each test example."""
    texts, test = rule.objective.texts, client.test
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
    write_csv(folder / "predictions.csv", [*prediction_columns(rule.task, classes), "true"], rows)
    if tested := Tested.of(metric, *answer, test.truth, group_keys(test)):
        write_tensors(folder / TESTED_FILE, {k: torch.tensor(v) for k, v in vars(tested).items()})


def read_tested(folder: Path) -> Tested | None:
    """None without the client's folder, and for a run of format 1."""
    if not (folder / TESTED_FILE).exists():
        return None
    return Tested(**{name: v.numpy() for name, v in read_tensors(folder / TESTED_FILE).items()})
