"""A worksheet's cells as they are shown.

openpyxl's quick mode tells neither merged cells nor formulas, so those are found in the XML.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from unskew.data.sheets.columns import UNSAVED

_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+)(\d+):[A-Z]+(\d+)"')
_UNSAVED = re.compile(
    rb'<c r="([A-Z]+)(\d+)"(?![^>]*t="str")[^>]*><f\b[^>]*(?:/>|>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>'
)


def cells_of_sheet(sheet: Any) -> Iterator[list[str]]:
    """A merged cell's value fills its first column in every row that it spans."""
    from openpyxl.utils import column_index_from_string

    with sheet._get_source() as source:
        content = source.read()
    merged, unsaved = defaultdict(list), defaultdict(list)
    for column, first, last in _MERGED.findall(content):
        merged[int(first)].append((column_index_from_string(column.decode()) - 1, int(last)))
    for column, row in _UNSAVED.findall(content):
        unsaved[int(row)].append(column_index_from_string(column.decode()) - 1)
    del content
    sheet.reset_dimensions()  # some programs state a wrong size
    spans: dict[int, tuple[str, int]] = {}
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        cells = defaultdict(str, enumerate(map(_text, values)))
        cells |= dict.fromkeys(unsaved.get(number, ()), UNSAVED)
        if any(cells.values()):
            cells |= {place: text for place, (text, last) in spans.items() if number <= last}
        spans |= {place: (cells[place], last) for place, last in merged.get(number, ())}
        yield [cells[place] for place in range(max(cells, default=-1) + 1)]


def _text(cell: Any) -> str:
    is_whole = isinstance(cell, float) and cell.is_integer()
    return "" if cell is None else str(int(cell) if is_whole else cell)
