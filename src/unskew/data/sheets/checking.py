"""A table's cells, brought to what its dictionary says, with the rows that cannot be."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from unskew.config.dictionary import Dictionary, Entry
from unskew.data.sheets.batches import Batch
from unskew.data.sheets.columns import distinct
from unskew.data.sheets.numbers import decimal_mark, read_numbers
from unskew.names import GAPS, code_of, key_of
from unskew.text import some

MOST_CAUSES = 40
MARKS_WITHIN = 200


class Checker:
    def __init__(self, dictionary: Dictionary, ignored: Collection[str]) -> None:
        self.dictionary, self.ignored = dictionary, set(map(key_of, ignored))
        self._rows: dict[tuple[str, str], list[int]] = defaultdict(list)
        self._texts: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        self._marks: set[str] = set()

    def conformed(self, batch: Batch) -> Batch:
        """With the dictionary's names. Numbers are then doubles, and categories are coded."""
        header, columns = list(batch.header), list(batch.columns)
        for name, cells in zip(header, columns, strict=True):
            if (entry := self.dictionary.entries.get(key_of(name))) and entry.is_number:
                self._marks |= read_numbers(distinct(cells[:MARKS_WITHIN])[0]).marks
        for place, name in enumerate(batch.header):
            entry = self.dictionary.entries.get(key_of(name))
            if entry and key_of(name) not in self.ignored:
                header[place] = entry.name
                if entry.role != "ignore" and key_of(entry.name) not in self.ignored:
                    columns[place] = self._column(entry, columns[place], batch)
        return batch._replace(header=header, columns=columns)

    def faults(self) -> Iterator[str]:
        for key, rows in list(self._rows.items())[:MOST_CAUSES]:
            texts = some([repr(text) for text in self._texts[key] if text], 5)
            where = f"row{'s' * (len(rows) > 1)} {some(list(map(str, rows)), 20)}"
            yield f"{key[0]} {key[1]}{f' ({texts})' * bool(texts)} in {where}"

    def _column(self, entry: Entry, cells: Any, batch: Batch) -> Any:
        values, places = distinct(cells)
        unknowns = self.dictionary.unknowns(entry)
        if entry.is_number:
            meant, causes = _numbers(entry, values, unknowns, batch.may_have_commas, self._marks)
        else:
            meant, causes = _categories(entry, values, unknowns)
        if entry.constraints.required:
            is_faulty = np.any([*causes.values()], 0)
            causes["is unknown but required"] = meant.is_null().to_numpy(False) & ~is_faulty
        for cause, is_faulty in causes.items():
            if is_faulty.any():
                self._rows[entry.name, cause] += np.array(batch.rows)[is_faulty[places]].tolist()
                texts = values.filter(is_faulty)[:6].to_pylist()
                self._texts[entry.name, cause] |= dict.fromkeys(texts)
        return meant.take(places) if entry.is_number else meant.take(places).dictionary_encode()


def _numbers(
    entry: Entry, texts: Any, unknowns: set[str], may_have_commas: bool, in_file: set[str]
) -> tuple[Any, dict[str, Any]]:
    keys = pc.utf8_lower(pc.utf8_trim_whitespace(texts))
    is_unknown = pc.is_in(keys, pa.array(sorted(unknowns | GAPS))).to_numpy(False)
    for old, new in entry.spellings.items():
        keys = pc.if_else(pc.equal(keys, key_of(old)), new, keys)
    values, unsure, marks = read_numbers(keys)
    stated = entry.decimal_char or {".": ",", ",": "."}.get(entry.group_char or "")
    if not may_have_commas and "," not in marks:  # as a workbook's and a frame's numbers are
        unsure[unsure == "."] = ""
    decimal = stated or decimal_mark(marks, in_file, {*unsure} - {""})

    values = np.where((unsure != "") & (unsure != decimal), (values * 1000).round(), values)
    is_unknown |= np.isin(values, read_numbers(pa.array(sorted(unknowns))).values)
    values[is_unknown] = np.nan
    low, high, unit = (
        entry.constraints.minimum,
        entry.constraints.maximum,
        f" {entry.unit}".rstrip(),
    )
    causes = {
        "is no number": np.isnan(values) & ~is_unknown,
        "needs a decimalChar in the dictionary": (unsure != "") & (decimal is None),
        "is no whole number": (values % 1 > 0) & (entry.type == "integer"),
    }
    is_read = (unsure == "") | (decimal is not None)
    if low is not None:
        causes[f"is below {low:g}{unit}"] = (values < low) & is_read
    if high is not None:
        causes[f"is above {high:g}{unit}"] = (values > high) & is_read
    return pa.array(values, from_pandas=True), causes


def _categories(entry: Entry, texts: Any, unknowns: set[str]) -> tuple[Any, dict[str, Any]]:
    meant, is_odd = [], []
    for text in texts.to_pylist():
        keys = key_of(text), code_of(text)
        listed = next((entry.meanings[key] for key in keys if key in entry.meanings), None)
        is_unknown = not unknowns.isdisjoint(keys) or (keys[0] in GAPS and listed is None)
        meant.append(None if is_unknown else listed or text)
        is_odd.append(entry.is_closed and not (is_unknown or listed))
    return pa.array(meant, pa.string()), {
        f"is none of {some(entry.levels)}": np.array(is_odd, bool)
    }


def lacking_columns(
    dictionary: Dictionary, header: Collection[str], ignored: Sequence[str]
) -> list[str]:
    have = {*header, *map(key_of, ignored)}
    return [e.name for e in dictionary.fields if e.role == "feature" and key_of(e.name) not in have]
