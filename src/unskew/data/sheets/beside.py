"""The columns beside an image or a text. Any that is in doubt is left out, and not refused."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from unskew.data.sheets.features import cells_of, infos_of
from unskew.data.sheets.leakage import giveaways, marks_a_class
from unskew.data.sheets.selection import reasons_to_leave_out
from unskew.data.sheets.sheet import Sheet
from unskew.data.sources.raw import Datasets, Naming, RawDataset
from unskew.inputs import INPUTS
from unskew.inputs.example import Indices
from unskew.inputs.tables import Tables
from unskew.inputs.tables.encoding import Cells
from unskew.names import flag, key_of, warn
from unskew.progress import log
from unskew.text import some


def cells_beside(
    sheet: Sheet, parts: Mapping[str, Indices], inputs: str
) -> tuple[dict[str, Cells | None], list[str]]:
    """Each part's, and the names of all the columns without a role."""
    names = [column.name for column in sheet.others.values()]
    if not (names and sheet.naming.joins_columns):
        if names and sheet.naming.is_own:
            log.info("The model takes only the %s, and not the columns %s.", inputs, some(names))
        return dict.fromkeys(parts), names
    if known := sheet.naming.known:
        sheet = replace(sheet, others={k: each for k, each in sheet.others.items() if k in known})
    cells, _, faults = cells_of(sheet, parts)
    for fault in faults.values():
        warn(f"{fault} Until then it is left out.")
    return {name: _without(each, {*faults}) for name, each in cells.items()}, names


def without_doubtful(datasets: Datasets, naming: Naming, is_whole: bool) -> dict[str, RawDataset]:
    """`is_whole` says that no other site will join, at which a constant might differ."""
    tables = {name: _table(each, each.beside) for name, each in datasets.items() if each.beside}
    gone: set[str] = set()
    if not naming.known:
        gone = {*reasons_to_leave_out([*tables.values()], is_whole)}
        gone -= set(map(key_of, naming.features))
        tables = {name: _table(t, _without(t.cells, gone)) for name, t in tables.items() if t.cells}
        gone |= {*_telling(tables, naming)}
    found = {}
    for name, dataset in datasets.items():
        cells = dataset.beside and _without(dataset.beside, gone)
        used = {field.column for field in cells.fields} if cells else set()
        unused = [column for column in dataset.unused if column not in used]
        found[name] = replace(dataset, beside=cells if used else None, unused=unused)
    return found


def _telling(tables: Datasets, naming: Naming) -> Iterator[str]:
    """Such as how a diagnosis was confirmed. The image is there to fall back on."""
    fields = [field for _, field in giveaways(tables, naming)] + [*marks_a_class(tables, naming)]
    for column in dict.fromkeys(field.column for field in fields):
        warn(
            f"The column {column!r} gives labels away, so it is left out. If it is known before "
            f"the outcome is, pass {flag('--column', f'feature={column}')}."
        )
        yield key_of(column)


def _table(dataset: RawDataset, cells: Cells) -> RawDataset:
    table = replace(dataset, input=INPUTS[Tables.name], inputs=cells.values, fields=cells.fields)
    return replace(table, infos=infos_of(cells))


def _without(cells: Cells, keys: set[str]) -> Cells:
    places = np.flatnonzero([field.key[0] not in keys for field in cells.fields])
    return Cells(cells.values[:, places], tuple(cells.fields[place] for place in places))
