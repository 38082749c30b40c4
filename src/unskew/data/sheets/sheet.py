"""A whole table, with its columns sorted into those that have a role and the others."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import repeat
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from unskew.data.patients import paths
from unskew.data.patients.clues import Clue
from unskew.data.patients.words import meaning_of, names_site
from unskew.data.sheets.batches import Batch, read_batches
from unskew.data.sheets.checking import Checker, lacking_columns
from unskew.data.sheets.columns import NO_VALUE, UNSAVED, Column, as_text, distinct
from unskew.data.sources.raw import NONE, Annotation, Naming
from unskew.errors import InputError
from unskew.inputs.example import Indices
from unskew.names import CONTROL, GAPS, flag, key_of, only_site, split_named, spoken, tidy, warn
from unskew.tasks import TASKS
from unskew.tasks.multi_label import is_absent
from unskew.text import some, suggest

_NAMELESS = re.compile(r"|unnamed: \d+|__index_level_\d+__")
MOST_UNLABELLED = 0.1
USUAL_SUBGROUPS = ("sex", "gender", "age")
_INDEX = "index"
"""What a frame's index without a name is called, also where it was saved as a first column."""


@dataclass
class Sheet:
    where: str
    naming: Naming
    row_name: Callable[[int], str]
    """What an example is called, by its row's number."""
    site: str = "site"
    """The name of the only site, where neither a column nor the user gives one."""
    header: dict[str, str] = field(default_factory=dict)
    """Each column's name as it is spelt, by its key."""
    roles: dict[str, NDArray[Any]] = field(default_factory=dict)
    others: dict[str, Column] = field(default_factory=dict)
    rows: Indices = field(default_factory=lambda: np.empty(0, np.int64))
    _written: dict[str, list[tuple[int, Any]]] = field(default_factory=dict)
    """The cells that may be IDs, batch by batch. Single precision would merge long ones."""
    _filled: dict[str, list[NDArray[np.bool_]]] = field(default_factory=dict)
    """Of each label that has a column of its own, batch by batch."""
    _traits: dict[str, list[tuple[int, NDArray[Any]]]] = field(default_factory=dict)
    """The cells of each subgroup, as it was asked for."""
    _marks_absence: bool = False

    @classmethod
    def of_file(cls, file: Path, naming: Naming, features: Sequence[str] = ()) -> Self:
        known = [*features, *(name for names in naming.candidates().values() for name in names)]
        known += naming.dictionary.entries if naming.dictionary else ()
        name = file.name
        sheet = cls(str(file), naming, lambda row: f"{name}:{row}", tidy(file.stem))
        return sheet.filled(read_batches(file, known))

    def filled(self, batches: Iterable[Batch]) -> Self:
        texts: dict[str, list[tuple[int, NDArray[Any]]]] = {}
        rows, start = [self.rows], 0
        dictionary = self.naming.dictionary
        checker = dictionary and Checker(dictionary, self.naming.ignored)
        for batch in batches:
            try:
                cells, aside = self._by_key(checker.conformed(batch) if checker else batch)
                for asked, key in self._subgroups(cells):
                    self._traits.setdefault(asked, []).append((start, as_text(cells[key])))
                for role, values in self._take_roles(cells, batch.rows):
                    texts.setdefault(role, []).append((start, values))
                for key in cells.keys() - aside:
                    new = Column(self.header[key], self.naming.known.get(key))
                    self.others.setdefault(key, new).add(start, cells[key], batch.may_have_commas)
            except pa.ArrowException as error:
                raise InputError(
                    f"{self.where} has a column of neither numbers nor text ({error}). Remove it."
                ) from None
            self._keep_written(start, cells)
            rows.append(np.array(batch.rows, np.int64))
            start += len(batch.rows)
        self.rows, self.others = np.concatenate(rows), dict(sorted(self.others.items()))
        for role, parts in texts.items():
            self.roles[role] = np.full(start, "", object)
            for first, values in parts:
                self.roles[role][first : first + len(values)] = values
            self._check_text(role)
        if checker:
            self._check_against(checker)
        return self

    @property
    def marks(self) -> set[str]:
        """The decimal marks that the columns show."""
        return {mark for column in self.others.values() for mark in column.marks}

    def _check_against(self, checker: Checker) -> None:
        faults, dictionary = list(checker.faults()), checker.dictionary
        named = {key_of(name) for names in self.naming.candidates().values() for name in names}
        named |= {_INDEX, *map(key_of, self.naming.ignored), *dictionary.entries}
        unlisted = [name for key, name in self.header.items() if key not in named]
        lacking = lacking_columns(dictionary, self.header, self.naming.ignored)
        if lacking and self.naming.is_own and "path" not in self.roles:
            others = f", and has {some(unlisted)}" * bool(unlisted)
            faults.append(f"it lacks {some(lacking)}{others}; a column that is unknown stays empty")
        if faults:
            listed = "; ".join(faults)
            raise InputError(
                f"{self.where} does not fit the dictionary: {listed}. Correct the table, or add "
                "the names, spellings and codes for unknown that it uses to the dictionary."
            )
        if unlisted and self.naming.is_own:
            warn(f"{self.where}: left out, since the dictionary lacks them: {some(unlisted)}.")

    def clues(self, parts: Mapping[str, Indices]) -> dict[str, list[Clue]]:
        """For each part of the rows, the columns without a role that may say who a patient is."""
        found: dict[str, list[Clue]] = {name: [] for name in parts}
        for key in sorted(self._written):
            texts, codes = {"": 0}, np.zeros(len(self.rows), np.int32)
            for start, cells in self._written.pop(key):
                with suppress(pa.ArrowException):  # an ignored column may hold anything
                    values, places = distinct(cells)
                    own = [texts.setdefault(tidy(text), len(texts)) for text in values.to_pylist()]
                    codes[start : start + len(places)] = np.array(own, np.int32)[places]
            written = list(texts)
            for name, rows in parts.items():
                clue = Clue.of_codes(self.header[key], "column", written, codes[rows])
                found[name] += [clue] if clue.values else []
        return found

    def take_texts(self, key: str) -> NDArray[Any]:
        """A column's cells as they are written. It is then no feature, and no clue."""
        texts, column = np.full(len(self.rows), "", object), self.others.pop(key)
        if key not in self._written:
            raise InputError(f"{self.where}: {column.name} holds numbers, and no text.")
        for start, cells in self._written.pop(key):
            texts[start : start + len(cells)] = as_text(cells)
        return texts

    def names(self, rows: Indices) -> list[str]:
        return list(map(self.row_name, self.rows[rows].tolist()))

    def at(self, index: int) -> str:
        return f"{self.where}, row {self.rows[index]}"

    def require(self, role: str) -> None:
        if role not in self.roles:
            name, names = self.naming.columns.get(role, role), list(self.header.values())
            parts = zip(
                TASKS[self.naming.task].label_roles * (role == "label"),
                name.split(","),
                strict=False,
            )
            role, name = next((p for p in parts if key_of(p[1]) not in self.header), (role, name))
            role = "mask" if role == "label" and TASKS[self.naming.task].has_masks else role
            raise InputError(
                f"{self.where} has no `{name}` column.{suggest(name, names)} Its header has: "
                f"{some(names, 30) or 'nothing'}. Say which is the {spoken(role)}, as in "
                f"--column {spoken(role)}=NAME."
            )

    def by_client(self, client: str | None) -> dict[str, Indices]:
        """The rows of every site, or only those of `client`. One site needs no column."""
        self.require("label")
        if client is None and "client" not in self.roles and not self.naming.is_one_site:
            self._check_one_site()
        for role in self.naming.columns.keys() & {"group", "split"} if self.naming.is_own else ():
            is_in_paths = "path" in self.roles and paths.NAMES.fullmatch(self.naming.group)
            if role == "split" or not (self.naming.group == NONE or is_in_paths):
                self.require(role)
        self.check_rows()
        parts = self._parts(client)
        if TASKS[self.naming.task].is_multi_label:
            self._check_recorded(parts)
            return parts
        parts = {name: self._labelled(rows) for name, rows in parts.items()}
        self.check_filled("label", np.sort(np.concatenate([*parts.values()])))
        if not TASKS[self.naming.task].has_classes and self.marks - {""} == {","}:
            self.roles["label"] = np.array(
                [v.replace(",", ".") for v in self.roles["label"]], object
            )
        return parts

    def _labelled(self, rows: Indices) -> Indices:
        """A few outcomes are always unknown. Where many are, an empty cell may mean a class."""
        labels = self.roles["label"][rows]
        gaps = [label for label in set(labels) if _is_gap(label)]
        if not gaps or "path" in self.roles:
            return rows
        is_gap = np.isin(labels, gaps)
        is_unknown = self.naming.dictionary and len({*map(key_of, labels[~is_gap])}) > 1
        if is_gap.all() or (is_gap.mean() > MOST_UNLABELLED and not is_unknown):
            return rows
        warn(f"{self.at(rows[is_gap][0])} has no label. Such rows are left out ({is_gap.sum()}).")
        return rows[~is_gap]

    def _check_recorded(self, parts: Mapping[str, Indices]) -> None:
        """Where absence is marked, a label's column that is empty throughout means unknown."""
        for site, rows in parts.items() if self._marks_absence else ():
            for label, is_filled in self._filled.items():
                if not np.concatenate(is_filled)[rows].any():
                    raise InputError(
                        f"{self.where}: {label} is empty at {site}, so it is unknown there, and "
                        "not absent. Leave that label out of --column label, or train on it with "
                        "the other sites alone. If nobody there has it, fill the column with 0."
                    )

    def _check_one_site(self) -> None:
        if "client" in self.naming.columns:
            self.require("client")
        settled = set(map(key_of, (*self.naming.ignored, *self.naming.features)))
        for key, parts in self._written.items():
            if key in settled or not names_site(name := self.header[key]):
                continue
            if len({text for _, cells in parts for text in as_text(cells)} - {""}) > 1:
                raise InputError(
                    f"{self.where}: the column {name!r} seems to name the site. "
                    f"If it does, pass {flag('--column', f'site={name}')}. To take all rows as "
                    f"one site, pass --column site={NONE}."
                )

    def _parts(self, client: str | None) -> dict[str, Indices]:
        if "client" not in self.roles:
            return {client or self.site: np.arange(len(self.rows))}
        self.check_filled("client", np.arange(len(self.rows)))
        sites = only_site(dict.fromkeys(sorted(set(self.roles["client"]))), client, self.where)
        return {name: np.flatnonzero(self.roles["client"] == name) for name in sites}

    def annotations(self, rows: Indices, names: Iterable[str]) -> list[Annotation]:
        nothing = np.full(len(self.rows), "", object)
        labels, splits, groups = (
            self.roles.get(role, nothing)[rows] for role in ("label", "split", "group")
        )
        meant = {"": ""}
        for row, split in zip(rows, splits, strict=True) if "split" in self.roles else ():
            meant[split] = meant.get(split) or (split and split_named(split, self.at(row)))
        parts = map(meant.__getitem__, splits)
        return list(map(Annotation, names, labels, parts, groups, self._subgroups_of(rows)))

    def _subgroups(self, keys: Collection[str]) -> Iterator[tuple[str, str]]:
        usual = [self.header[key] for key in USUAL_SUBGROUPS if key in keys]
        for asked in usual if self.naming.subgroups is None else self.naming.subgroups:
            if (key := key_of(name := asked.partition("=")[0])) in keys:
                yield asked, key
            elif key != NONE and self.naming.is_own:
                near = suggest(name, self.header.values())
                raise InputError(f"{self.where} has no column {name!r} for --subgroup.{near}")

    def _subgroups_of(self, rows: Indices) -> Iterator[tuple[tuple[str, str], ...]]:
        columns = np.full((len(self._traits), len(self.rows)), "", object)
        for column, parts in zip(columns, self._traits.values(), strict=True):
            for start, cells in parts:
                column[start : start + len(cells)] = cells
        named = cache(lambda *cells: tuple(zip(self._traits, cells, strict=True)))
        return map(named, *columns[:, rows]) if self._traits else repeat((), len(rows))

    def check_rows(self) -> None:
        if not len(self.rows):
            raise InputError(f"{self.where} has no rows below its header. Add one per example.")

    def check_filled(self, role: str, rows: Indices) -> None:
        what = spoken(role)

        def advice(faulty: Indices) -> str:
            later = (
                " With a --dictionary they are left out, and `unskew predict` can label them."
                * (role == "label")
            )
            return (
                f"In all, {len(faulty)} of the {len(rows)} rows lack a {what}. Fill those in, or "
                f"remove those rows.{later}"
            )

        if len(empty := rows[self.roles[role][rows] == ""]):
            raise InputError(f"{self.at(empty[0])}: the {what} is empty. {advice(empty)}")
        if role != "path" and (gaps := [v for v in set(self.roles[role][rows]) if _is_gap(v)]):
            row = (empty := rows[np.isin(self.roles[role][rows], gaps)])[0]
            said = f"{self.at(row)}: the {what} is {self.roles[role][row]!r}, which means a gap"
            if role == "label" and "path" not in self.roles:
                raise InputError(f"{said}. {advice(empty)}")
            warn(f"{said} in other columns. Here it counts as a name.")

    def _keep_written(self, start: int, cells: Mapping[str, Any]) -> None:
        for key, values in cells.items():
            column = self.others.get(key)
            if column and column.has_fractions and not (column.levels or meaning_of(column.name)):
                self._written.pop(key, None)
            else:
                self._written.setdefault(key, []).append((start, values))

    def _by_key(self, batch: Batch) -> tuple[dict[str, Any], set[str]]:
        """Also gives the keys of those that are no features: the ignored ones, and an index."""
        keys = list(map(key_of, batch.header))
        cells: dict[str, Any] = {}
        is_manifest = self.naming.column_for("path", keys)
        named = {key_of(name) for names in self.naming.candidates().values() for name in names}
        aside = set(map(key_of, (*self.naming.ignored, *batch.indices)))
        for place, (name, values) in enumerate(zip(batch.header, batch.columns, strict=True)):
            if _NAMELESS.fullmatch(key := keys[place]):
                if (place and key != "__index_level_0__") or _INDEX in (*keys, *cells):
                    continue
                aside.add(name := (key := _INDEX))
            entry = (entries := self.naming.dictionary) and entries.entries.get(key)
            if entries and not (entry and entry.role == "feature"):
                aside.add(key)
            if key in cells and (key in named or not is_manifest):
                raise InputError(f"{self.where} has two `{key}` columns. Rename or remove one.")
            self.header.setdefault(key, tidy(name))
            cells[key] = values
        return cells, aside

    def _take_roles(
        self, cells: dict[str, Any], rows: Sequence[int]
    ) -> Iterator[tuple[str, NDArray[Any]]]:
        found = {role: self.naming.column_for(role, cells) for role in self.naming.candidates()}
        for role, keys in found.items():
            if len(keys) > 1:
                marks = {self.header[key]: as_text(cells[key]) for key in keys}
                for label, texts in marks.items():
                    self._filled.setdefault(label, []).append(texts != "")
                    self._marks_absence |= any(map(is_absent, set(texts)))
                task = TASKS[self.naming.task]
                yield role, task.joined(marks, lambda row: f"{self.where}, row {rows[row]}")
            elif keys:
                yield role, as_text(cells[keys[0]])
        for key in {key for keys in found.values() for key in keys}:
            del cells[key]

    def _check_text(self, role: str) -> None:
        values = self.roles[role]
        held = set(values)
        if UNSAVED in held:
            raise InputError(
                f"{self.at(int(np.argmax(values == UNSAVED)))}: the {spoken(role)} {NO_VALUE}"
            )
        for odd in filter(CONTROL.search, held):
            where = self.at(int(np.argmax(values == odd)))
            fault = "a line break, or lacks a quote" if "\n" in odd else "a control character"
            raise InputError(f"{where}: {odd[:80]!r} holds {fault}. Correct it.")
        is_path = role == "path" or (role == "label" and TASKS[self.naming.task].has_masks)
        if not is_path and (untidy := {v: tidy(v) for v in held if v != tidy(v)}):
            self.roles[role] = np.array([untidy.get(value, value) for value in values], object)


def _is_gap(text: str) -> bool:
    """A dash may well be the negative of a `+`."""
    return key_of(text) in GAPS - {"-"}


def check_ignored(sheets: Sequence[Sheet], naming: Naming, is_whole: bool) -> None:
    """A misspelt name would leave a column among the features, and it may give the label away."""
    names = {key: name for sheet in sheets for key, name in sheet.header.items()}
    for name in (n for n in naming.ignored if key_of(n) not in names and naming.is_own):
        near = suggest(name, names.values())
        if is_whole or near:  # a real site may simply lack it
            raise InputError(f"There is no column {name!r} to ignore.{near}")
        warn(f"There is no column {name!r} to ignore.")
