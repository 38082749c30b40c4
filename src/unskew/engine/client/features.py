"""A frozen trunk's features, computed once and cached by the content of each input."""

import hashlib
import sqlite3
import zlib
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
from numpy.typing import NDArray
from torch import nn

from unskew.data import Client, Examples, Federation, Streamed, cache_folder
from unskew.engine.client.inputs import Hardware
from unskew.engine.client.trunk_passes import Forward, forward_passes
from unskew.errors import UnskewError
from unskew.inputs import InputSpec
from unskew.inputs.images.cache import private_cache
from unskew.progress import advance, log
from unskew.runs.code_hash import code_hash, own_source
from unskew.runs.user_sources import Opaque

BLOCK = 256

_TABLE = "CREATE TABLE IF NOT EXISTS features (input BLOB PRIMARY KEY, value BLOB, crc INTEGER)"
# The statements are fixed, so a plain SQLITE_ERROR means that the table is not as it was made.
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")


def embed(federation: Federation, trunk: nn.Module, hardware: Hardware) -> Federation:
    """The same federation with each input replaced by the trunk's features of it."""
    try:
        code = code_hash(
            trunk.eval(),
            hardware.precision,
            federation.spec.input,
            own_source("encoders", "inputs", "engine/client"),
        )
        path = cache_folder() / "features" / f"{code}.sqlite"
    except Opaque as error:
        log.info("The features are not cached, since %s.", error)
        return _embed(federation, trunk, hardware, ":memory:")
    try:
        private_cache("features")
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
    """Each block is committed to the cache, so an interrupted pass goes on where it stopped."""
    parts = [each for client in federation.clients.values() for each in client.splits().values()]
    total, done = sum(map(len, parts)), 0
    with (
        closing(sqlite3.connect(database, timeout=600)) as cache,
        forward_passes(hardware.in_precision(trunk), hardware) as forward,
        # Not in the system's temporary folder, which may lie in memory.
        TemporaryFile(dir=database.parent if isinstance(database, Path) else None) as file,
    ):
        cache.text_factory = bytes  # damage can turn a value into text
        cache.execute(_TABLE)
        for part in parts:
            streamed = replace(part, store=Streamed(part.store))
            for start in range(0, len(part), BLOCK):
                block = _features(streamed.take(slice(start, start + BLOCK)), forward, cache)
                file.write(block.data)
                done += len(block)
                advance("features", done, total)
        file.flush()
        store = Streamed(np.asarray(np.memmap(file, np.float32, "r").reshape(total, -1)))

    spec = InputSpec(block.shape[1:], task=federation.spec.task, target=federation.spec.target)
    rows = iter(np.split(np.arange(total), np.cumsum([len(part) for part in parts])))
    clients = {
        name: Client(
            *(
                replace(e, input=spec.input, store=store, rows=next(rows))
                for e in client.splits().values()
            )
        )
        for name, client in federation.clients.items()
    }

    return replace(federation, clients=clients, spec=spec)


def _features(
    examples: Examples, forward: Forward, cache: sqlite3.Connection
) -> NDArray[np.float32]:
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
        values = forward(examples.take(np.array(missing)))
        new = {keys[index]: value.tobytes() for index, value in zip(missing, values, strict=True)}
        rows = ((key, value, zlib.crc32(key + value)) for key, value in new.items())
        with cache:
            cache.executemany("INSERT OR IGNORE INTO features VALUES (?, ?, ?)", rows)
        known |= new
    return np.stack([np.frombuffer(known[key], np.float32) for key in keys])
