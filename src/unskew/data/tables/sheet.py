"""A whole table, with its columns sorted into those that have a role and the others."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from unskew.config.files import suggest
from unskew.data.names import CONTROL, GAPS, key_of, split_named, tidy, unknown_client, warn
from unskew.data.sources.raw import Annotation, Naming
from unskew.data.tables.batches import Batch, read_batches
from unskew.data.tables.columns import Column, as_text
from unskew.data.targets import joined_labels
from unskew.errors import InputError
from unskew.text import some

_NAMELESS = re.compile(r"|unnamed: \d+|__index_level_\d+__")


@dataclass
class Sheet:
    where: str
    naming: Naming
    row_name: str
    """What an example is called, with {} for its row's number."""
    header: dict[str, str] = field(default_factory=dict)
    """Each column's name as it is spelt, by its key."""
    roles: dict[str, NDArray[Any]] = field(default_factory=dict)
    others: dict[str, Column] = field(default_factory=dict)
    rows: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))

    @classmethod
    def of_file(cls, file: Path, naming: Naming, features: Sequence[str] = ()) -> Self:
        known = [*features, *(name for names in naming.candidates().values() for name in names)]
        name = file.name.replace("{", "{{").replace("}", "}}")
        return cls(str(file), naming, f"{name}:{{}}").filled(read_batches(file, known))

    def filled(self, batches: Iterable[Batch]) -> Self:
        texts: dict[str, list[tuple[int, NDArray[Any]]]] = {}
        rows, start = [self.rows], 0
        for batch in batches:
            cells = self._by_key(batch)
            try:
                for role, values in self._take_roles(cells, batch.rows):
                    texts.setdefault(role, []).append((start, values))
                for key in cells.keys() - set(map(key_of, self.naming.ignored)):
                    column = self.others.setdefault(key, Column(self.header[key]))
                    column.add(start, cells[key], batch.decimal_comma)
            except pa.ArrowException as error:
                raise InputError(
                    f"{self.where} has a column of neither numbers nor text ({error}). Remove it."
                ) from None
            rows.append(np.array(batch.rows, np.int64))
            start += len(batch.rows)
        self.rows, self.others = np.concatenate(rows), dict(sorted(self.others.items()))
        for role, parts in texts.items():
            self.roles[role] = np.full(start, "", object)
            for first, values in parts:
                self.roles[role][first : first + len(values)] = values
            self._check_text(role)
        return self

    def at(self, index: int) -> str:
        return f"{self.where}, row {self.rows[index]}"

    def require(self, role: str) -> None:
        if role not in self.roles:
            name, names = self.naming.columns.get(role, role), list(self.header.values())
            raise InputError(
                f"{self.where} has no `{name}` column.{suggest(name, names)} Its header has: "
                f"{some(names, 30) or 'nothing'}. Say which is the {role}, as in "
                f"--column {role}=NAME."
            )

    def by_client(self, client: str | None) -> dict[str, NDArray[np.int64]]:
        """The rows of every client, or only those of `client`, whose column may be left out."""
        for role in ("label", *["client"] * (client is None)):
            self.require(role)
        for role in self.naming.columns.keys() & {"group", "split"} if self.naming.is_own else ():
            self.require(role)
        self.check_rows()
        if "client" not in self.roles:
            return {client or "": np.arange(len(self.rows))}
        self.check_filled("client", np.arange(len(self.rows)))
        names = sorted(set(self.roles["client"]))
        if client not in (None, *names):
            raise unknown_client(client or "", names, self.where)
        return {n: np.flatnonzero(self.roles["client"] == n) for n in names if client in (None, n)}

    def annotations(self, rows: NDArray[np.int64], names: Iterable[str]) -> list[Annotation]:
        if self.naming.task != "multi-label":
            self.check_filled("label", rows)
        nothing = np.full(len(self.rows), "", object)
        labels, splits, groups = (
            self.roles.get(role, nothing)[rows] for role in ("label", "split", "group")
        )
        meant = {"": ""}
        for row, split in zip(rows, splits, strict=True) if "split" in self.roles else ():
            meant[split] = meant.get(split) or (split and split_named(split, self.at(row)))
        return list(map(Annotation, names, labels, map(meant.__getitem__, splits), groups))

    def check_rows(self) -> None:
        if not len(self.rows):
            raise InputError(f"{self.where} has no rows below its header. Add one per example.")

    def check_filled(self, role: str, rows: NDArray[np.int64]) -> None:
        for row in rows[self.roles[role][rows] == ""]:
            raise InputError(f"{self.at(row)}: the {role} is empty. Fill it in, or remove the row.")
        if role != "path" and (gaps := [v for v in set(self.roles[role][rows]) if _is_gap(v)]):
            row = rows[np.isin(self.roles[role][rows], gaps)][0]
            said = f"{self.at(row)}: the {role} is {self.roles[role][row]!r}, which means a gap"
            if role == "label" and "path" not in self.roles:
                raise InputError(f"{said}. Fill it in, or remove the row.")
            warn(f"{said} in other columns. Here it counts as a name.")

    def _by_key(self, batch: Batch) -> dict[str, Any]:
        cells, is_manifest = {}, self.naming.column_for("path", list(map(key_of, batch.header)))
        named = {key_of(name) for names in self.naming.candidates().values() for name in names}
        for name, values in zip(batch.header, batch.columns, strict=True):
            if _NAMELESS.fullmatch(key := key_of(name)):
                continue
            if key in cells and (key in named or not is_manifest):
                raise InputError(f"{self.where} has two `{key}` columns. Rename or remove one.")
            self.header.setdefault(key, tidy(name))
            cells[key] = values
        return cells

    def _take_roles(
        self, cells: dict[str, Any], rows: Sequence[int]
    ) -> Iterator[tuple[str, NDArray[Any]]]:
        found = {role: self.naming.column_for(role, cells) for role in self.naming.candidates()}
        for role, keys in found.items():
            if len(keys) > 1:
                marks = {self.header[key]: as_text(cells[key]) for key in keys}
                yield role, joined_labels(marks, lambda row: f"{self.where}, row {rows[row]}")
            elif keys:
                yield role, as_text(cells[keys[0]])
        for key in {key for keys in found.values() for key in keys}:
            del cells[key]

    def _check_text(self, role: str) -> None:
        values = self.roles[role]
        distinct = set(values)
        for odd in filter(CONTROL.search, distinct):
            where = self.at(int(np.argmax(values == odd)))
            fault = "a line break, or lacks a quote" if "\n" in odd else "a control character"
            raise InputError(f"{where}: {odd[:80]!r} holds {fault}. Correct it.")
        if role != "path" and (untidy := {v: tidy(v) for v in distinct if v != tidy(v)}):
            self.roles[role] = np.array([untidy.get(value, value) for value in values], object)


def _is_gap(text: str) -> bool:
    """A dash may well be the negative of a `+`."""
    return key_of(text) in GAPS - {"-"}


def check_ignored(sheets: Sequence[Sheet], naming: Naming, is_whole: bool) -> None:
    """A misspelt name would leave a column among the features, and it may give the label away."""
    names = {key: name for sheet in sheets for key, name in sheet.header.items()}
    for name in (n for n in naming.ignored if key_of(n) not in names and naming.is_own):
        message = f"There is no column {name!r} to ignore.{suggest(name, names.values())}"
        if is_whole:
            raise InputError(message)
        warn(message)
