"""A site's features in its private folder, from which a closed form can be solved again."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from unskew.data import SPLITS, Client, Examples, Streamed
from unskew.data.scaling import cells_in
from unskew.errors import UnskewError
from unskew.inputs import INPUTS
from unskew.inputs.tables import Tables
from unskew.inputs.tables.encoding import Cells, Field
from unskew.inputs.vectors import Vectors
from unskew.runs.storage import damaged, read_json, write_text

VALUES, INDEX = "features.f32", "features.json"
BLOCK = 4096


def write_features(folder: Path, client: Client) -> None:
    """The index comes last, so it marks the values as whole."""
    splits, cells = client.splits(), cells_in(client.train)
    if cells:  # their encoding rests on every site's rows
        splits = {split: replace(examples, store=cells) for split, examples in splits.items()}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / INDEX).unlink(missing_ok=True)
        with (folder / VALUES).open("wb") as file:
            for examples in splits.values():
                for start in range(0, len(examples), BLOCK):
                    file.write(examples.inputs(slice(start, start + BLOCK)).astype("<f4").data)
    except OSError as error:
        raise UnskewError(f"Cannot write {folder / VALUES}: {error.strerror}.") from error
    index: dict[str, Any] = {
        split: {
            "labels": examples.labels.tolist(),
            "names": [str(name) for name in examples.names],
            "identities": None if examples.identities is None else examples.identities.tolist(),
            "targets": None if examples.targets is None else examples.targets.tolist(),
        }
        for split, examples in splits.items()
    }
    index["fields"] = cells and cells.fields
    write_text(folder / INDEX, json.dumps(index))


def has_features(folder: Path) -> bool:
    return (folder / INDEX).exists()


def read_features(folder: Path, features: int) -> Client:
    """Of a table, it gives the raw cells."""
    index, parts, start = read_json(folder / INDEX), [], 0
    try:
        fields = [Field(name, levels and tuple(levels)) for name, levels in index["fields"] or ()]
        values = np.memmap(folder / VALUES, "<f4", "r").reshape(-1, len(fields) or features)
        store = Cells(np.asarray(values), tuple(fields)) if fields else Streamed(np.asarray(values))
        kind = INPUTS[Tables.name if fields else Vectors.name]
        for split in SPLITS:
            labels, names, keys = (index[split][key] for key in ("labels", "names", "identities"))
            rows, start = np.arange(start, start + len(labels)), start + len(labels)
            identities = None if keys is None else np.fromiter(map(tuple, keys), object)
            labels, names = np.array(labels, np.int64), np.array(names, object)
            width = np.shape(index["train"]["targets"])[1:]
            targets = np.reshape(index[split]["targets"], (-1, *width)) if width else None
            parts.append(Examples(kind, store, rows, labels, names, None, identities, targets))
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise damaged(folder / VALUES, error) from None
    if start != len(values):
        raise damaged(folder / VALUES, f"it holds {len(values)} of {start} examples")
    return Client(*parts)
