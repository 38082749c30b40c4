"""A frozen trunk's features, computed once and cached by the content of each input."""

import hashlib
import sqlite3
import zlib
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from unskew.data import Client, Examples, Federation, InputSpec, cache_folder
from unskew.engine.client.inputs import Hardware
from unskew.engine.client.scoring import outputs
from unskew.errors import UnskewError
from unskew.progress import advance, log
from unskew.runs.code.hashing import code_hash
from unskew.runs.code.objects import Opaque

BLOCK = 256

_TABLE = "CREATE TABLE IF NOT EXISTS features (input BLOB PRIMARY KEY, value BLOB, crc INTEGER)"
# The statements are fixed, so a plain SQLITE_ERROR means that the table is not as it was made.
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")


def embed(federation: Federation, trunk: nn.Module, hardware: Hardware) -> Federation:
    """The same federation with each input replaced by the trunk's features of it."""
    try:
        path = cache_folder() / "features" / f"{code_hash(trunk.eval(), outputs)}.sqlite"
    except Opaque as error:
        log.info("The features are not cached, since %s.", error)
        return _embed(federation, trunk, hardware, ":memory:")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            return _embed(federation, trunk, hardware, path)
        except sqlite3.DatabaseError as error:
            if not getattr(error, "sqlite_errorname", "SQLITE_CORRUPT").startswith(_DAMAGE):
                raise
        log.warning("The feature cache %s is damaged, and is made again.", path)
        path.unlink(missing_ok=True)
        return _embed(federation, trunk, hardware, path)
    except (OSError, sqlite3.Error) as error:
        raise UnskewError(
            f"Cannot use the feature cache {path}: {error}. Make room there, or set UNSKEW_CACHE "
            "to another folder."
        ) from error


def _embed(
    federation: Federation, trunk: nn.Module, hardware: Hardware, database: Path | str
) -> Federation:
    total = sum(len(each) for c in federation.clients.values() for each in c.splits().values())
    done = 0
    trunk = trunk.to(hardware.device)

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

    with closing(sqlite3.connect(database, timeout=600)) as cache:
        cache.text_factory = bytes  # damage can turn a value into text
        cache.execute(_TABLE)
        clients = {
            name: Client(*map(embedded, client.splits().values()))
            for name, client in federation.clients.items()
        }
    shape = next(iter(clients.values())).train.inputs(slice(1)).shape[1:]
    return replace(federation, clients=clients, spec=InputSpec(shape))


def _features(
    examples: Examples, trunk: nn.Module, hardware: Hardware, cache: sqlite3.Connection
) -> np.ndarray:
    keys = [
        hashlib.sha256(f"{x.dtype}{x.shape}".encode() + x.tobytes()).digest()
        for x in examples.inputs()
    ]
    query = f"SELECT input, value, crc FROM features WHERE input IN ({','.join('?' * len(keys))})"
    known = {}
    for key, value, crc in cache.execute(query, keys):
        if not (isinstance(value, bytes) and crc == zlib.crc32(key + value)):
            raise sqlite3.DatabaseError("a row does not match its checksum")
        known[key] = value
    if missing := [index for index, key in enumerate(keys) if key not in known]:
        values = outputs(trunk, examples.take(np.array(missing)), hardware).float().numpy()
        new = {keys[index]: value.tobytes() for index, value in zip(missing, values, strict=True)}
        rows = ((key, value, zlib.crc32(key + value)) for key, value in new.items())
        with cache:
            cache.executemany("INSERT OR IGNORE INTO features VALUES (?, ?, ?)", rows)
        known |= new
    return np.stack([np.frombuffer(known[key], np.float32) for key in keys])
