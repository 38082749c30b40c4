"""A frozen trunk's features, computed once and cached by the content of each input."""

import hashlib
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
import torch
from torch import nn

from unskew.data import SPLITS, Client, Examples, Federation, Streamed, cache_folder
from unskew.engine.client.inputs import Hardware
from unskew.engine.client.masks import Maps
from unskew.engine.client.pictures import as_examples, blocks, on_grid, places_in, pooled
from unskew.engine.client.trunk_passes import Forward, forward_passes
from unskew.errors import UnskewError
from unskew.inputs import InputSpec
from unskew.inputs.images.cache import private_cache
from unskew.inputs.stacks import Source
from unskew.metrics import Array
from unskew.progress import advance, log
from unskew.runs.code_hash import code_hash, own_source
from unskew.runs.user_sources import Opaque

BLOCK, MAPS_BLOCK = 256, 32
_ONLY = np.zeros(1, np.int64)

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
    spec, trunk = federation.spec, hardware.in_precision(trunk)
    dtype, size = (np.uint8, MAPS_BLOCK) if spec.has_masks else (np.float32, BLOCK)
    # Not in the system's temporary folder, which may lie in memory.
    folder = database.parent if isinstance(database, Path) else None
    with (
        closing(sqlite3.connect(database, timeout=600)) as cache,
        forward_passes(trunk, hardware) as forward,
        TemporaryFile(dir=folder) as file,
        TemporaryFile(dir=folder) as masks_file,
    ):
        cache.text_factory = bytes  # damage can turn a value into text
        cache.execute(_TABLE)
        places = [_places(part, federation, masks_file) for part in parts]
        counts = [np.array([*map(len, each)], np.int64) for each in places]
        total, done = int(sum(map(np.sum, counts))), 0
        for part, own in zip(parts, places, strict=True):
            for pictures in _blocks(part, own, spec, size):
                block = _features(pictures, forward, cache, dtype)
                file.write(block.data)
                done += len(block)
                advance("features", done, total)
        store = Streamed(_mapped(file, dtype, total))
        masks = _mapped(masks_file, np.uint8, total) if spec.has_masks else None

    @torch.no_grad()
    def compute(source: Source, places: Array) -> Array:
        x = hardware.network_input(as_examples(source.pictures(spec, places), spec))
        return np.asarray(trunk(x).round().byte().cpu())

    shape = (block.shape[1] + len(spec.beside),)
    embedded, firsts = InputSpec(shape, task=spec.task, target=spec.target), 0
    for index, (part, own, sizes) in enumerate(zip(parts, places, counts, strict=True)):
        rows, firsts = firsts + sizes.cumsum() - sizes, firsts + int(sizes.sum())
        parts[index] = new = replace(part, input=embedded.input, store=store, rows=rows)
        if masks is not None and part.stacks is not None:
            every = zip(part.stacks, rows, sizes, strict=True)
            maps = (Maps(each, store, masks, at + np.arange(n), compute) for each, at, n in every)
            parts[index] = replace(new, stacks=np.fromiter(maps, object, len(part)))
        elif part.stacks is not None:
            parts[index] = pooled(new, own)
    turns = iter(parts)
    clients = {name: Client(*(next(turns) for _ in SPLITS)) for name in federation.clients}
    return replace(federation, clients=clients, spec=embedded)


def _places(part: Examples, federation: Federation, masks_file: IO[bytes]) -> list[Array]:
    """Which of each example's pictures are used. Any masks of those are written on the way."""
    if part.masks is None:
        return [_ONLY] * len(part) if part.stacks is None else [*map(places_in, part.stacks)]
    every = []
    for mask in part.masks:
        places, numbers = on_grid(mask, federation.classes, federation.spec.shape[0])
        masks_file.write(numbers.data)
        every.append(places)
    return every


def _blocks(part: Examples, places: list[Array], spec: InputSpec, size: int) -> Iterator[Examples]:
    if part.stacks is not None:
        return blocks(part, places, spec, size)
    streamed = replace(part, store=Streamed(part.store))
    return (streamed.take(slice(start, start + size)) for start in range(0, len(part), size))


def _mapped(file: IO[bytes], dtype: Any, rows: int) -> Array:
    file.flush()
    return np.asarray(np.memmap(file, dtype, "r").reshape(rows, -1))


def _features(examples: Examples, forward: Forward, cache: sqlite3.Connection, dtype: Any) -> Array:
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
        values = values.round().astype(dtype) if dtype == np.uint8 else values
        new = {keys[index]: value.tobytes() for index, value in zip(missing, values, strict=True)}
        rows = ((key, value, zlib.crc32(key + value)) for key, value in new.items())
        with cache:
            cache.executemany("INSERT OR IGNORE INTO features VALUES (?, ?, ?)", rows)
        known |= new
    return np.stack([np.frombuffer(known[key], dtype) for key in keys])
