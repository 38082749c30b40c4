"""A frozen trunk's features, computed once and cached by the content of each input."""

import hashlib
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
from torch import nn

from unskew.data import Client, Examples, Federation, InputSpec, cache_folder
from unskew.engine.client.inputs import Hardware
from unskew.engine.client.scoring import outputs
from unskew.errors import UnskewError
from unskew.progress import advance
from unskew.tensors import fingerprint

BLOCK = 256


def embed(federation: Federation, trunk: nn.Module, hardware: Hardware) -> Federation:
    """The same federation with each input replaced by the trunk's features of it."""
    total = sum(len(each) for c in federation.clients.values() for each in c.splits().values())
    done = 0
    path = cache_folder() / "features" / f"{fingerprint(trunk)}.sqlite"
    trunk = trunk.to(hardware.device).eval()

    def embedded(examples: Examples) -> Examples:
        nonlocal done
        blocks = []
        for start in range(0, len(examples), BLOCK):
            block = examples.take(slice(start, start + BLOCK))
            blocks.append(_features(block, trunk, Hardware(hardware.device), cache))
            done += len(block)
            advance("features", done, total)
        store = np.concatenate(blocks) if blocks else np.empty((0, 0), np.float32)
        return replace(examples, store=store, rows=np.arange(len(examples)))

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=600)) as cache:
            cache.execute(
                "CREATE TABLE IF NOT EXISTS features (input BLOB PRIMARY KEY, value BLOB)"
            )
            clients = {
                name: Client(*map(embedded, client.splits().values()))
                for name, client in federation.clients.items()
            }
    except (OSError, sqlite3.Error) as error:
        raise UnskewError(f"Cannot use the feature cache {path}: {error}") from error
    shape = next(iter(clients.values())).train.inputs(slice(1)).shape[1:]
    return replace(federation, clients=clients, spec=InputSpec(shape))


def _features(
    examples: Examples, trunk: nn.Module, hardware: Hardware, cache: sqlite3.Connection
) -> np.ndarray:
    keys = [hashlib.sha256(np.ascontiguousarray(x).data).digest() for x in examples.inputs()]
    query = f"SELECT input, value FROM features WHERE input IN ({','.join('?' * len(keys))})"
    known = dict(cache.execute(query, keys))
    if missing := [index for index, key in enumerate(keys) if key not in known]:
        values = outputs(trunk, examples.take(np.array(missing)), hardware).numpy()
        new = {keys[index]: value.tobytes() for index, value in zip(missing, values, strict=True)}
        with cache:
            cache.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", new.items())
        known |= new
    return np.stack([np.frombuffer(known[key], np.float32) for key in keys])
