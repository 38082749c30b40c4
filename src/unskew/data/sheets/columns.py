"""One column's cells, each of which is a number, a category or a gap."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from unskew.names import GAPS, key_of, warn

Floats = NDArray[np.float32]

_USUAL_GAPS = pa.array(["", "NA", "?"])
_THOUSANDS = r"^[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?$"
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


def as_text(cells: Any) -> NDArray[Any]:
    """Python strings, with "" for an empty cell."""
    values, places = distinct(cells)
    return np.array([value.strip() for value in values.to_pylist()], object).take(places)


@dataclass
class Column:
    """It grows batch by batch. Rows that a batch leaves out are gaps."""

    name: str
    levels: dict[str, int] = field(default_factory=dict)
    """The code of each category."""
    has_fractions: bool = False
    _numbers: list[tuple[int, Floats]] = field(default_factory=list)
    _codes: list[tuple[int, Floats]] = field(default_factory=list)

    def add(self, start: int, cells: Any, decimal_comma: bool) -> None:
        if pa.types.is_string(cells.type):
            cells = pc.if_else(pc.is_in(cells, _USUAL_GAPS), None, cells)
        try:
            if self.levels or pa.types.is_boolean(cells.type):  # a cast that fails is slow
                raise pa.ArrowInvalid
            self._numbers.append((start, _floats(cells)))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            self._add_mixed(start, cells, decimal_comma)
        if self._numbers and not self.has_fractions:
            latest = self._numbers[-1][1]
            self.has_fractions = bool((np.floor(latest) < latest).any())

    def take_out(self, rows: int) -> tuple[Floats, Floats]:
        """The numbers and the categories' codes, with NaN for the other cells."""
        numbers, codes = np.full((2, rows), np.nan, np.float32)
        for whole, parts in ((numbers, self._numbers), (codes, self._codes)):
            while parts:
                start, values = parts.pop()
                whole[start : start + len(values)] = values
        return numbers, codes

    def _add_mixed(self, start: int, cells: Any, decimal_comma: bool) -> None:
        values, places = distinct(cells)
        texts = pc.utf8_trim_whitespace(values)
        if decimal_comma:
            commas = texts.filter(pc.match_substring_regex(texts, r"\d,\d"))
            if pc.all(pc.match_substring_regex(commas, _THOUSANDS), min_count=1).as_py():
                warn(
                    f"In {self.name}, the comma of {commas[0].as_py()!r} is read as a decimal "
                    "point. If it separates thousands, save the numbers without it."
                )
            texts = pc.replace_substring(texts, ",", ".")
        numbers = _floats(pc.if_else(pc.match_substring_regex(texts, _NUMBER), texts, None))
        codes = np.full(len(values), np.nan, np.float32)
        others = np.flatnonzero(np.isnan(numbers))
        for place, text in zip(others, values.take(others).to_pylist(), strict=True):
            if (level := key_of(text)) not in GAPS:
                codes[place] = self.levels.setdefault(level, len(self.levels))
        for parts, found in ((self._numbers, numbers), (self._codes, codes)):
            if not np.isnan(found).all():
                parts.append((start, found[places]))


def distinct(cells: Any) -> tuple[Any, NDArray[Any]]:
    cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    encoded = cells.cast(pa.string()).fill_null("").dictionary_encode()
    return encoded.dictionary, encoded.indices.to_numpy()


def _floats(cells: Any) -> Floats:
    doubles = np.asarray(cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
    with np.errstate(over="ignore"):
        return doubles.astype(np.float32) + np.float32(0)  # which turns -0 into 0
