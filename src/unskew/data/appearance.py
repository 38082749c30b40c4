"""A short description of how each input looks."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from unskew.data.federation import Examples
from unskew.data.stores import Streamed

_AT_ONCE = 25


def appearance(examples: Examples) -> NDArray[np.float64]:
    # For each of these scattered rows, the system may map megabytes of the file around it.
    rows = replace(examples, store=Streamed(examples.store, resident_bytes=0), columns=None)
    parts = (rows.inputs(slice(at, at + _AT_ONCE)) for at in range(0, len(rows), _AT_ONCE))
    return np.concatenate(list(map(examples.input.appearance, parts)), dtype=float)
