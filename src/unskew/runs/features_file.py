"""A client's features in its private folder, from which a closed form can be solved again."""

from pathlib import Path

import numpy as np

from unskew.data import SPLITS, Client, Examples, Streamed
from unskew.errors import UnskewError
from unskew.runs.files import damaged, read_json, write_json

VALUES, INDEX = "features.f32", "features.json"
BLOCK = 4096


def write_features(folder: Path, client: Client) -> None:
    """The index comes last, so it marks the values as whole."""
    splits = client.splits()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / INDEX).unlink(missing_ok=True)
        with (folder / VALUES).open("wb") as file:
            for examples in splits.values():
                for start in range(0, len(examples), BLOCK):
                    file.write(examples.inputs(slice(start, start + BLOCK)).astype("<f4").data)
    except OSError as error:
        raise UnskewError(f"Cannot write {folder / VALUES}: {error.strerror}.") from error
    index = {
        split: {
            "labels": examples.labels.tolist(),
            "names": [str(name) for name in examples.names],
            "identities": None if examples.identities is None else examples.identities.tolist(),
        }
        for split, examples in splits.items()
    }
    write_json(folder / INDEX, index)


def has_features(folder: Path) -> bool:
    return (folder / INDEX).exists()


def read_features(folder: Path, features: int) -> Client:
    index, parts, start = read_json(folder / INDEX), [], 0
    try:
        values = np.asarray(np.memmap(folder / VALUES, "<f4", "r").reshape(-1, features))
        for split in SPLITS:
            labels, names, keys = (index[split][key] for key in ("labels", "names", "identities"))
            rows, start = np.arange(start, start + len(labels)), start + len(labels)
            identities = None if keys is None else np.fromiter(map(tuple, keys), object)
            labels, names = np.array(labels, np.int64), np.array(names, object)
            parts.append(Examples(Streamed(values), rows, labels, names, identities=identities))
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise damaged(folder / VALUES, error) from None
    if start != len(values):
        raise damaged(folder / VALUES, f"it holds {len(values)} of {start} examples")
    return Client(*parts)
