"""The per-example files in a client's private folder."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unskew.data import Client
from unskew.runs.files import write_csv


def prediction_columns(classes: Sequence[str]) -> list[str]:
    return ["path", "label", "confidence", *(f"p_{name}" for name in classes)]


def prediction_rows(
    names: Sequence[str], classes: Sequence[str], predicted: NDArray[np.float64]
) -> Iterator[dict[str, Any]]:
    columns = prediction_columns(classes)
    for name, best, row in zip(
        names, predicted.argmax(1), predicted.round(6).tolist(), strict=True
    ):
        yield dict(zip(columns, [name, classes[best], row[best], *row], strict=True))


def write_client_records(
    folder: Path, client: Client, classes: Sequence[str], predicted: NDArray[np.float64]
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
