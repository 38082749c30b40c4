"""The per-example files in a client's private folder."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from unskew.data import Client, group_keys
from unskew.errors import UnskewWarning
from unskew.metrics import predicted_classes
from unskew.runs.files import read_tensors, write_csv, write_tensors
from unskew.uncertainty import Tested

TESTED_FILE = "tested.safetensors"


def prediction_columns(classes: Sequence[str]) -> list[str]:
    return ["path", "label", "confidence", *(f"p_{name}" for name in classes)]


def prediction_rows(
    names: Sequence[str], classes: Sequence[str], predicted: NDArray[np.float64]
) -> Iterator[dict[str, Any]]:
    """An example whose probabilities are not finite gets an empty label."""
    columns, chosen = prediction_columns(classes), predicted_classes(predicted)
    if (chosen < 0).any():
        message = "The model's outputs are not finite for some examples, which get no label."
        warnings.warn(message, UnskewWarning, stacklevel=1)
    for name, best, row in zip(names, chosen, predicted.round(6).tolist(), strict=True):
        label, confidence = (classes[best], row[best]) if best >= 0 else ("", np.nan)
        yield dict(zip(columns, [name, label, confidence, *row], strict=True))


def write_client_records(
    folder: Path,
    client: Client,
    classes: Sequence[str],
    predicted: NDArray[np.float64],
    metric: str,
) -> None:
    """Which split each example is in, and what the client's model said of each test example."""
    membership = (
        {"path": str(name), "label": classes[label], "split": split}
        for split, examples in client.splits().items()
        for name, label in zip(examples.names, examples.labels, strict=True)
    )
    write_csv(folder / "splits.csv", ["path", "label", "split"], membership)
    rows = prediction_rows([str(name) for name in client.test.names], classes, predicted)
    write_csv(folder / "predictions.csv", prediction_columns(classes), rows)
    tested = Tested.of(metric, predicted, client.test.labels, group_keys(client.test))
    write_tensors(folder / TESTED_FILE, {k: torch.tensor(v) for k, v in vars(tested).items()})


def read_tested(folder: Path) -> Tested | None:
    """None without the client's folder, and for a run of format 1."""
    if not (folder / TESTED_FILE).exists():
        return None
    return Tested(**{name: v.numpy() for name, v in read_tensors(folder / TESTED_FILE).items()})
