"""A store for more images than are worth caching: each is decoded when it is asked for."""

import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np

from unskew.inputs.example import Indices
from unskew.inputs.images.decoding import THREADS
from unskew.inputs.images.formats import Pixels, read_file, reading, resize, suits_sketches
from unskew.inputs.images.scales import own_scale
from unskew.inputs.spec import InputSpec

_MOST_PREFETCHED = 1024


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """One pool per process, because threads do not survive a fork."""
    return ThreadPoolExecutor(THREADS, "unskew-decode")


class ImagesOnDemand:
    """Decodes in background threads, ahead of time where `prefetch` announced the rows."""

    def __init__(self, paths: Sequence[str], spec: InputSpec) -> None:
        self._paths = paths
        self._spec = spec
        self._process = os.getpid()
        self._pending: dict[int, Future[Pixels]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._paths, self._spec)

    def __getitem__(self, rows: Indices, /) -> Pixels:
        images = np.empty((len(rows), *self._spec.shape), np.uint8)
        for start in range(0, len(rows), _MOST_PREFETCHED):
            part = rows[start : start + _MOST_PREFETCHED].tolist()
            futures = [self._claim(row) for row in part]
            for index, future in enumerate(futures, start):
                images[index] = future.result()
        return images

    def prefetch(self, rows: Indices) -> None:
        """Start decoding `rows` and return at once. Rows never collected give way to newer ones."""
        pending = self._own_pending()
        for row in rows[:_MOST_PREFETCHED].tolist():
            pending[row] = self._claim(row)
        while len(pending) > _MOST_PREFETCHED:
            pending.pop(next(iter(pending))).cancel()

    def _own_pending(self) -> dict[int, Future[Pixels]]:
        if self._process != os.getpid():  # the parent's futures would never finish here
            self._process, self._pending = os.getpid(), {}
        return self._pending

    def _claim(self, row: int) -> Future[Pixels]:
        if row in self._own_pending():
            return self._pending.pop(row)
        return _threads(self._process).submit(self._decode, self._paths[row])

    def _decode(self, path: str) -> Pixels:
        with reading(path):
            spec = self._spec
            raster, scale = read_file(path, spec.plain_reading, spec.window, suits_sketches(spec))
            extent = raster.extent()
            return resize(raster.picture(scale or (extent and own_scale(extent))), spec)
