"""One column's cells, each of which is a number, a category or a gap."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from unskew.data.sheets.numbers import decimal_mark, read_numbers
from unskew.names import GAPS, code_of, tidy

Floats = NDArray[np.float32]

Fault = tuple[int, str]
"""The first row that cannot be read, and why."""
UNSAVED = "#unsaved formula!"
NO_VALUE = "is a formula without a saved value. Open the workbook in Excel, and save it again."
_UNSURE = (
    "is {!r}, whose mark may start the decimals or set off the thousands. Save the numbers without "
    "a separator of thousands and with a decimal point, or give the column a decimalChar in a "
    "--dictionary."
)
_TOO_FINE = (
    "differs only in digits that single precision would round away. Subtract a fixed amount from "
    "the column, or pass --ignore-column."
)
_USUAL_GAPS = pa.array(["", "NA", "?"])


def as_text(cells: Any) -> NDArray[Any]:
    """Python strings, with "" for an empty cell."""
    values, places = distinct(cells)
    return np.array([value.strip() for value in values.to_pylist()], object).take(places)


@dataclass
class Column:
    """It grows batch by batch. Rows that a batch leaves out are gaps."""

    name: str
    known: frozenset[str] | None = None
    """Its categories, if a model takes it."""
    dtype: type = np.float32
    levels: dict[str, int] = field(default_factory=dict)
    """The code of each category."""
    spelt: dict[str, str] = field(default_factory=dict)
    """How each is written. Of several ways it is the first in the alphabet."""
    has_fractions: bool = False
    marks: set[str] = field(default_factory=set)
    """As in `Numbers`."""
    _numbers: list[tuple[int, Floats]] = field(default_factory=list)
    _codes: list[tuple[int, Floats]] = field(default_factory=list)
    _unsure: list[tuple[int, NDArray[np.str_], str]] = field(default_factory=list)
    _ends: tuple[float, float] = (np.inf, -np.inf)
    _rounding: float = 0.0

    def add(self, start: int, cells: Any, may_have_commas: bool) -> None:
        """`may_have_commas` says that the file's separator leaves room for a decimal comma."""
        if pa.types.is_timestamp(cells.type) and self.known != frozenset():
            cells = cells.cast(pa.string())  # as a CSV file would have it
        cells = _in_one_unit(cells)

        is_coded = pa.types.is_dictionary(cells.type) and self.known != frozenset()
        is_plain = not (self.levels or self.known or is_coded or pa.types.is_boolean(cells.type))
        if is_text := pa.types.is_string(cells.type):
            cells = pc.if_else(pc.is_in(cells, _USUAL_GAPS), None, cells)
            is_plain &= not may_have_commas or "." in self.marks
        try:
            if not is_plain:  # a cast that fails is slow
                raise pa.ArrowInvalid
            self._add_numbers(start, cells.cast(pa.float64(), safe=False).to_numpy(False))
            self.marks |= {"."} if is_text and self.has_fractions else {""} if is_text else set()
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            self._add_mixed(start, cells, is_coded, may_have_commas)

    def take_out(self, rows: int, marks: set[str]) -> tuple[Floats, Floats, Fault | None]:
        """The numbers and the categories' codes, with NaN for the other cells.

        `marks` are those of the whole file, by which a number such as 1,250 may be understood.
        """
        numbers: NDArray[Any] = np.full(rows, np.nan, self.dtype)
        codes = np.full(rows, np.nan, np.float32)
        for whole, parts in ((numbers, self._numbers), (codes, self._codes)):
            while parts:
                start, values = parts.pop()
                whole[start : start + len(values)] = values
        fault = self._fault(numbers, codes)
        for start, unsure, example in self._unsure:
            if (decimal := decimal_mark(self.marks, marks, set(unsure) - {""})) is None:
                fault = start + int(np.argmax(unsure != "")), _UNSURE.format(example)
                break
            places = start + np.flatnonzero((unsure != "") & (unsure != decimal))
            numbers[places] = (numbers[places].astype(float) * 1000).round()
        return numbers, codes, fault

    def _fault(self, numbers: Floats, codes: Floats) -> Fault | None:
        if UNSAVED in self.levels:
            return int(np.argmax(codes == self.levels[UNSAVED])), NO_VALUE
        if self.known is None and self._rounding > max(self._ends[1] - self._ends[0], 0) / 100 > 0:
            return int(np.argmin(np.isnan(numbers))), _TOO_FINE
        return None

    def _add_numbers(self, start: int, doubles: NDArray[np.float64]) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            singles = doubles.astype(self.dtype) + self.dtype(0)  # which turns -0 into 0
            self._rounding = np.fmax.reduce(np.abs(singles - doubles), initial=self._rounding)
        low, high = self._ends
        self._ends = np.fmin.reduce(doubles, initial=low), np.fmax.reduce(doubles, initial=high)
        self._numbers.append((start, singles))
        self.has_fractions = self.has_fractions or bool((np.floor(singles) < singles).any())

    def _add_mixed(self, start: int, cells: Any, is_coded: bool, may_have_commas: bool) -> None:
        values, places = distinct(cells)
        numbers, unsure, marks = read_numbers(values)
        codes, numbers = np.full(len(values), np.nan, np.float32), numbers.copy()
        others = np.flatnonzero(np.isnan(numbers) | is_coded | bool(self.known))
        for place, text in zip(others, values.take(others).to_pylist(), strict=True):
            level = code_of(text)
            if np.isnan(numbers[place]) or is_coded or level in (self.known or ()):
                numbers[place], unsure[place] = np.nan, ""
                codes[place] = (
                    np.nan if level in GAPS else self.levels.setdefault(level, len(self.levels))
                )
                self.spelt[level] = min(tidy(text), self.spelt.get(level, tidy(text)))
        if not np.isnan(codes).all():
            self._codes.append((start, codes[places]))
        if np.isnan(numbers).all():
            return
        self._add_numbers(start, numbers[places])
        self.marks |= marks
        if not may_have_commas:
            unsure[unsure == "."] = ""
        if (unsure != "").any():
            first = places[np.argmax(unsure[places] != "")]
            self._unsure.append((start, unsure[places], values[first].as_py()))


def _in_one_unit(cells: Any) -> Any:
    """A frame's durations may be in seconds or in nanoseconds."""
    if not pa.types.is_duration(cells.type):
        return cells
    factor = 1e3 ** ["ns", "us", "ms", "s"].index(cells.type.unit)
    return pc.multiply(cells.cast(pa.int64()).cast(pa.float64(), safe=False), factor)


def distinct(cells: Any) -> tuple[Any, NDArray[Any]]:
    cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    encoded = cells.cast(pa.string()).fill_null("").dictionary_encode()
    return encoded.dictionary, encoded.indices.to_numpy()
