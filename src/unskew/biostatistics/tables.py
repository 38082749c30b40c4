"""The columns that a formula needs, in double precision and site by site."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from unskew.biostatistics.expressions import Categories, Values
from unskew.biostatistics.formula import Formula
from unskew.biostatistics.options import RegressionOptions
from unskew.data.patients.words import NOBODY, meaning_of, names_site
from unskew.data.sheets.batches import Batch, frame_batch, read_batches
from unskew.data.sheets.checking import Checker
from unskew.data.sheets.columns import Column
from unskew.data.sources.in_memory import is_frame
from unskew.data.sources.raw import NONE, Naming
from unskew.data.sources.walking import table_files
from unskew.errors import InputError
from unskew.inputs.tables.ranks import FAR_OFF, lone_value
from unskew.metrics import Array
from unskew.names import GAPS, by_tidy_name, flag, key_of, only_site, refuse_unprintable, tidy
from unskew.text import some, suggest

_NINES = [sign * (10.0**digits - 1) for digits in range(1, 8) for sign in (1, -1)]


@dataclass(frozen=True)
class Table:
    where: str
    columns: dict[str, Values]
    """By key."""
    rows: Array
    """The number by which the user finds each."""
    identifiers: dict[str, Array]
    """By the name of each column that may say who the patient is, a code or -1 for each row."""


def read_tables(
    source: Any, options: RegressionOptions, site: str | None = None
) -> tuple[Formula, dict[str, Table]]:
    """With `site`, only that one is read, and the source may be its data alone."""
    naming, formula, tables = options.naming, None, dict[str, Table]()
    named = Formula.parse(options.formula, ["any column"]).columns
    for name, where, batches in _sheets(source, named, site):
        checker = naming.dictionary and Checker(naming.dictionary, ())
        batches = map(checker.conformed, batches) if checker else batches
        first = next(batches, Batch([], [], []))
        formula = formula or Formula.parse(options.formula, _features(first, naming))
        reader = _Reader(where, formula, naming, first, is_one_site=bool(name or site))
        reader.add(chain([first], batches))
        if checker and (faults := [*checker.faults()]):
            raise InputError(f"{where} does not fit the dictionary: {'; '.join(faults)}.")
        for each, table in reader.tables(name or site, site).items():
            if tables.setdefault(each, table) is not table:
                raise InputError(f"Two tables hold rows of the site {each!r}. Join them.")
    assert formula
    refuse_unprintable(tables, "site", "The data")
    return formula, dict(sorted(tables.items()))


def _sheets(
    source: Any, known: list[str], site: str | None
) -> Iterator[tuple[str | None, str, Iterator[Batch]]]:
    """The name of each one's site, unless it may hold several."""
    if is_frame(source):
        yield None, "The data frame", iter([frame_batch(source)])
    elif isinstance(source, Mapping) and source and all(map(is_frame, source.values())):
        frames = {tidy(str(name)): frame for name, frame in source.items()}
        for name, frame in only_site(frames, site, "The data").items():
            yield name, f"Site {name}", iter([frame_batch(frame)])
    elif not isinstance(source, str | os.PathLike):
        raise InputError("A regression takes a table, a folder of tables, or data frames.")
    elif not (path := Path(source).expanduser()).is_dir():
        yield None, str(path), read_batches(path, known)
    elif files := by_tidy_name({file: file.stem for file in table_files(path)}):
        for name, file in only_site(files, site, path).items():
            yield name, str(file), read_batches(file, known)
    else:
        raise InputError(f"{path} holds no table. Give a CSV, Excel or Parquet file for each site.")


def _features(batch: Batch, naming: Naming) -> list[str]:
    """What a dot stands for."""
    roles = {key_of(name) for role, name in naming.columns.items() if role != "label"}
    roles |= {"client", "split", "", *map(key_of, batch.indices)}
    entries = naming.dictionary.entries if naming.dictionary else None
    return [
        tidy(name)
        for name in batch.header
        if not ((key := key_of(name)) in roles or meaning_of(name) or key.startswith("unnamed: "))
        and (entries is None or (key in entries and entries[key].role == "feature"))
    ]


class _Reader:
    def __init__(
        self, where: str, formula: Formula, naming: Naming, first: Batch, is_one_site: bool
    ) -> None:
        self.where, self.naming, self.rows = where, naming, list[Array]()
        header = {key_of(name): tidy(name) for name in first.header}
        self.site = key_of(naming.columns.get("client", "client"))
        wanted = [*formula.columns, *[naming.group] * (naming.group not in ("", NONE))]
        is_named = "client" in naming.columns and not (naming.is_one_site or is_one_site)
        for name in [*wanted, *[naming.columns.get("client", "")] * is_named]:
            if key_of(name) not in header:
                raise InputError(
                    f"{where} has no column {name!r}.{suggest(name, header.values())} It has "
                    f"{some([*header.values()], 30) or 'none'}."
                )
        self.needed = {*map(key_of, formula.columns)}
        self.factors = {key_of(v.name) for v in formula.variables if v.kind == "factor"}
        self.factors |= {key_of(v.name) for k in ("strata", "cluster") for v in formula.specials[k]}
        others = {key: name for key, name in header.items() if key not in {*self.needed, self.site}}
        self.identifiers = [key for key, name in others.items() if meaning_of(name)]
        if naming.group:
            self.identifiers = [key_of(naming.group)] * (naming.group != NONE)
        is_settled = is_one_site or naming.is_one_site or self.site in header
        self.suspects = [key for key, name in others.items() if names_site(name) and not is_settled]
        self.columns = {key: Column(header[key], dtype=np.float64) for key in self.needed}
        self.texts: dict[str, list[Any]] = {
            key: [] for key in (self.site, *self.identifiers, *self.suspects) if key in header
        }
        self.header = header

    def add(self, batches: Iterable[Batch]) -> None:
        done = 0
        for batch in batches:
            keys = [*map(key_of, batch.header)]
            for key in {*self.columns, *self.texts}:
                if keys.count(key) != 1:
                    raise InputError(f"{self.where} must have one `{key}` column throughout.")
                try:
                    cells = batch.columns[keys.index(key)]
                    if key in self.columns:
                        self.columns[key].add(done, cells, batch.may_have_commas)
                    if key in self.texts:
                        self.texts[key] += getattr(
                            cells := cells.cast(pa.string()), "chunks", [cells]
                        )
                except pa.ArrowException:
                    raise InputError(f"{self.where}: {key} is neither numbers nor text.") from None
            self.rows.append(np.array(batch.rows, np.int64))
            done += len(batch.rows)

    def tables(self, name: str | None, only: str | None) -> dict[str, Table]:
        if not len(rows := np.concatenate(self.rows)):
            raise InputError(f"{self.where} has no rows below its header.")
        for key in (key for key in self.suspects if len(self._coded(key).levels) > 1):
            raise InputError(
                f"{self.where}: the column {self.header[key]!r} seems to name the site. If it "
                f"does, pass {flag('--column', f'site={self.header[key]}')}. To take all rows as "
                f"one site, pass --column site={NONE}."
            )
        parts = {name or tidy(Path(self.where).stem): np.arange(len(rows))}
        if self.site in self.texts:
            sites = self._coded(self.site, GAPS)
            for row in rows[sites.codes < 0]:
                raise InputError(f"{self.where}, row {row}: the site is empty. Fill it in.")
            parts = {each: np.flatnonzero(sites.codes == k) for k, each in enumerate(sites.levels)}
        identifiers = {self.header[key]: self._coded(key, NOBODY).codes for key in self.identifiers}
        tables = {
            each: Table(self.where, {}, rows[part], {n: v[part] for n, v in identifiers.items()})
            for each, part in only_site(parts, only, self.where).items()
        }
        marks = {mark for column in self.columns.values() for mark in column.marks}
        for key in sorted(self.columns):  # one at a time, so that memory holds the table once
            values = self._values(self.columns.pop(key), rows, marks)
            for each, table in tables.items():
                table.columns[key] = values[parts[each]]
        return tables

    def _coded(self, key: str, gaps: set[str] = GAPS) -> Categories:
        """Names that differ only by their letter case or padding are one."""
        coded = pa.chunked_array(self.texts[key]).combine_chunks().fill_null("").dictionary_encode()
        texts = [tidy(text).removesuffix(".0") for text in coded.dictionary.to_pylist()]
        spelt = {t.casefold(): t for t in sorted(texts, reverse=True) if t.casefold() not in gaps}
        places = {key: place for place, key in enumerate(spelt)}
        codes = np.array([places.get(text.casefold(), -1) for text in texts])
        return Categories(codes[coded.indices.to_numpy()], tuple(spelt.values()))

    def _values(self, column: Column, rows: Array, marks: set[str]) -> Values:
        numbers, codes, fault = column.take_out(len(rows), marks)
        if fault:
            raise InputError(f"{self.where}, row {rows[fault[0]]}: {column.name} {fault[1]}")
        if not column.levels:
            self._refuse_codes(column.name, numbers, rows)
            return numbers
        texts, others = [column.spelt[key] for key in column.levels], Categories.of(numbers)
        if others.levels and key_of(column.name) not in self.factors:
            row = int(np.argmin(np.isnan(codes)))
            raise InputError(
                f"{self.where}, row {rows[row]}: {column.name} holds numbers, but here the text "
                f"{texts[int(codes[row])]!r}. Correct or empty such cells, name them as "
                f"missingValues in a --dictionary, or write factor({column.name})."
            )
        places = np.where(others.codes < 0, np.nan_to_num(codes, nan=-1), len(texts) + others.codes)
        return Categories(places.astype(np.int64), (*texts, *others.levels))

    def _refuse_codes(self, name: str, values: Array, rows: Array) -> None:
        ends = np.fmin.reduce(values), np.fmax.reduce(values)
        is_vouched = key_of(name) in self.naming.settled | self.factors
        for code in (end for end in ends if end in _NINES and not is_vouched):
            rest = values[(values != code) & ~np.isnan(values)]
            if len(rest) and (
                rest.min() >= 0 if code < 0 else (4 if code == 9 else 2) * rest.max() < code
            ):
                raise InputError(
                    f"{self.where}, row {rows[np.argmax(values == code)]}: {name} is {code:g}, "
                    "which looks like a code for unknown. Empty such cells, or name the code as "
                    "missingValues in a --dictionary. If it is a real value, pass "
                    f"{flag('--column', f'feature={name}')}."
                )
        for end in ends if not is_vouched else ():
            if _spans(values[:1000], end, ends) or lone_value(values) != end:
                continue
            low, high = np.nanmin(rest := values[values != end]), np.nanmax(rest)
            raise InputError(
                f"{self.where}, row {rows[np.argmax(values == end)]}: {name} is {end:g}, and "
                f"otherwise from {low:g} to {high:g}, so that it would decide the fit. Correct "
                f"it. If it is right, pass {flag('--column', f'feature={name}')}."
            )


def _spans(sample: Array, end: float, ends: tuple[float, float]) -> bool:
    """Whether a few other values already lie too far apart for `end` to be alone."""
    rest = sample[(sample != end) & ~np.isnan(sample)]
    return bool(len(rest) and (FAR_OFF + 1) * np.ptp(rest) >= ends[1] - ends[0])
