"""A table whose rows are the examples, as each site's raw cells."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from unskew.data.patients.words import is_identifier
from unskew.data.sheets.columns import Floats
from unskew.data.sheets.missed_roles import check_missed_roles
from unskew.data.sheets.sheet import Sheet
from unskew.data.sources.raw import RawDataset
from unskew.errors import InputError
from unskew.inputs import INPUTS
from unskew.inputs.example import ExampleInfo, Indices
from unskew.inputs.tables import Tables
from unskew.inputs.tables.encoding import Cells, Field
from unskew.names import key_of, warn
from unskew.text import some


def read_table(sheet: Sheet, client: str | None) -> dict[str, RawDataset]:
    by_client = sheet.by_client(client)
    cells, unused, faults = cells_of(sheet, by_client)
    check_missed_roles(sheet)
    clues = sheet.clues(by_client)
    if unused and sheet.naming.is_own:
        warn(f"{sheet.where}: left out as identifiers: {some(unused)}.")
    datasets = {}
    for name, rows in by_client.items():
        annotations = sheet.annotations(rows, sheet.names(rows))
        infos = infos_of(cells[name])
        where = f"{sheet.where}, site {name}" if "client" in sheet.roles else sheet.where
        values, fields = cells[name].values, cells[name].fields
        dataset = RawDataset(where, INPUTS[Tables.name], annotations, values, infos, fields, unused)
        datasets[name] = replace(dataset, clues=clues[name], faults=faults)
        _refuse_total(cells[name], sheet.at(rows[-1]))
    return datasets


def cells_of(
    sheet: Sheet, parts: Mapping[str, Indices]
) -> tuple[dict[str, Cells], list[str], dict[str, str]]:
    """Also gives the columns that are left out by their name, and by key those that have a fault.

    A part has only the fields in which it has a value, as if it came from a file of its own.
    """
    found: dict[str, list[tuple[Field, Floats]]] = {name: [] for name in parts}
    unused, kept = [], set(map(key_of, sheet.naming.features))
    faults, marks = {}, sheet.marks
    for key, column in sheet.others.items():
        numbers, codes, fault = column.take_out(len(sheet.rows), marks)
        if is_identifier(column.name) and key_of(column.name) not in kept:
            unused.append(column.name)
            continue
        if fault:
            faults[key] = f"{sheet.at(fault[0])}: {column.name} {fault[1]}"
        for row in np.flatnonzero(np.isinf(numbers)).tolist():
            raise InputError(
                f"{sheet.at(row)}: {column.name} is infinite or too large. Correct it."
            )
        if column.levels and (~np.isnan(codes)).sum() < (~np.isnan(numbers)).sum():
            row = int(np.argmin(np.isnan(codes)))
            warn(
                f"{sheet.at(row)}: {column.name} holds numbers, but here the text "
                f"{[*column.levels][int(codes[row])]!r}. Such a cell counts as a gap in the number."
            )
        for name, rows in parts.items():
            for levels, values in ((None, numbers[rows]), _held([*column.levels], codes[rows])):
                if not np.isnan(values).all():
                    found[name].append((Field(column.name, levels), values))
    return {name: _stacked(found.pop(name), len(parts[name])) for name in parts}, unused, faults


def _refuse_total(cells: Cells, where: str) -> None:
    """A spreadsheet may end with the sums of its columns."""
    numbers = cells.values[:, [field.levels is None for field in cells.fields]]
    sums, rest = np.nansum(numbers[:-1], 0, float), np.abs(np.nan_to_num(numbers[:-1]))
    is_sum = np.isclose(numbers[-1], sums, 1e-3, 0) & (np.abs(sums) > 3 * rest.max(0, initial=0))
    if is_sum.sum() >= max(1, min(2, len(sums))):
        raise InputError(f"{where} holds the totals of the columns, and is no example. Remove it.")


def _held(levels: Sequence[str], codes: Floats) -> tuple[tuple[str, ...], Floats]:
    """Only the categories that occur, so that no site's records name another's."""
    filled = ~np.isnan(codes)
    held, codes[filled] = np.unique(codes[filled], return_inverse=True)
    return tuple(levels[int(code)] for code in held), codes


def _stacked(columns: Sequence[tuple[Field, Floats]], rows: int) -> Cells:
    values = np.stack([each for _, each in columns], 1) if columns else np.empty((rows, 0), "f")
    return Cells(values, tuple(field for field, _ in columns))


def infos_of(cells: Cells) -> list[ExampleInfo]:
    """A digest depends on a row's filled cells alone, not on the file or the order of columns."""
    total = np.zeros(len(cells.values), np.uint64)
    for field, values in zip(cells.fields, cells.values.T, strict=True):
        values = np.ascontiguousarray(values)
        bits = values.view(np.uint32).astype(np.uint64)
        if field.levels:
            hashes = np.array([*map(_hash, field.levels)], np.uint64)
            bits = hashes[np.nan_to_num(values).astype(int)]
        bits ^= np.uint64(_hash(key_of(field.column)))
        for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # SplitMix64 spreads the bits
            bits = (bits ^ (bits >> np.uint64(31))) * np.uint64(factor)
        total += (bits ^ (bits >> np.uint64(31))) * ~np.isnan(values)
    return [ExampleInfo(f"{digest:016x}", "", "table") for digest in total.tolist()]


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(ascii(text).encode()).digest()[:8])
