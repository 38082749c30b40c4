"""Stores that hold no inputs of their own."""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from unskew.data.federation import PER_EXAMPLE, Examples, Store
from unskew.inputs.example import Indices
from unskew.inputs.stacks import Stored

RESIDENT_BYTES = 16 << 20


@dataclass(frozen=True)
class Chain:
    """The examples of several parts, numbered one after the other."""

    parts: Sequence[Examples]

    def __getitem__(self, rows: Indices, /) -> NDArray[Any]:
        blank = self.parts[0].inputs(slice(0))
        inputs = np.empty((len(rows), *blank.shape[1:]), blank.dtype)
        for part, chosen, index in self._locate(rows):
            inputs[chosen] = part.inputs(index)
        return inputs

    def prefetch(self, rows: Indices) -> None:
        for part, _, index in self._locate(rows):
            if prefetch := getattr(part.store, "prefetch", None):
                prefetch(part.rows[index])

    def _locate(self, rows: Indices) -> list[tuple[Examples, NDArray[np.bool_], Indices]]:
        starts = np.cumsum([0, *map(len, self.parts)])
        owners = np.searchsorted(starts, rows, side="right") - 1
        return [
            (self.parts[owner], owners == owner, rows[owners == owner] - starts[owner])
            for owner in np.unique(owners)
        ]


class Streamed:
    """Reads a mapped file without keeping it in memory, as the system otherwise would."""

    def __init__(self, store: Store, resident_bytes: int = RESIDENT_BYTES) -> None:
        self._store, self._resident_bytes, self._read = store, resident_bytes, 0

    def __getitem__(self, rows: Indices, /) -> NDArray[Any]:
        inputs = self._store[rows]
        self._read += inputs.nbytes
        if self._read > self._resident_bytes and hasattr(mmap, "MADV_DONTNEED"):
            self._read, array = 0, self._store
            while isinstance(array, np.ndarray) and isinstance(array.base, np.ndarray):
                array = array.base
            if isinstance(array, np.memmap) and array.mode == "r":
                cast(mmap.mmap, array.base).madvise(mmap.MADV_DONTNEED)
        return inputs


def concatenate(parts: Sequence[Examples]) -> Examples:
    """All the examples of `parts`, in order. No input is copied."""

    def joined(field: str) -> Any:
        arrays = [getattr(part, field) for part in parts]
        return None if any(each is None for each in arrays) else np.concatenate(arrays)

    fields = {field: joined(field) for field in PER_EXAMPLE}
    if all(part.columns for part in parts):
        table = concatenate([part.tabular for part in parts])
        fields["columns"] = Stored(table.store, table.rows)
    if all(part.store is parts[0].store for part in parts):  # a table can then be encoded anew
        return Examples(parts[0].input, parts[0].store, joined("rows"), **fields)
    chain = Chain(tuple(replace(part, columns=None) for part in parts))
    return Examples(parts[0].input, chain, np.arange(sum(map(len, parts))), **fields)
