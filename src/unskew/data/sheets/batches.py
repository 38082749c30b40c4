"""Each format of table, read some rows at a time. Cells of text files stay text."""

import csv
import os
import re
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain, islice
from pathlib import Path
from string import whitespace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from unskew.data.sheets.columns import as_text
from unskew.data.sheets.worksheets import cells_of_sheet
from unskew.errors import InputError
from unskew.names import key_of

ROWS = 5000
HEADER_WITHIN = 100
MOST_UNPACKED = 2 << 30
_DELIMITERS = ",;\t|"
_HAS_LETTER = re.compile(r"[^\d.,+-]")
_NUMBER = re.compile(r"[-+]?\d[\d.,]*")


class Row(NamedTuple):
    number: int
    cells: list[str]
    source: Any = None
    """Of a row that may be the header: its worksheet, or the delimiter that it was split at."""


class Batch(NamedTuple):
    header: Sequence[str]
    columns: Sequence[Any]
    """Arrow arrays."""
    rows: Sequence[int]
    """The number by which the user finds each row."""
    may_have_commas: bool = False
    """Whether the file's separator leaves room for decimal commas."""
    indices: Sequence[str] = ()
    """The columns that were a frame's index."""


def read_batches(file: Path, known: Collection[str]) -> Iterator[Batch]:
    """The header is the line that names most of the `known` columns."""
    read = {".xlsx": _workbook, ".parquet": _parquet}.get(file.suffix.lower(), _text)
    try:
        yield from read(file, {key_of(name) for name in known})
    except OSError as error:
        raise InputError(f"{file} cannot be read ({error.strerror or error}). Check it.") from error


def read_records(file: Path, needed: Collection[str]) -> Iterator[dict[str, str]]:
    """Each row's cells as text, by the key of their column."""
    for batch in read_batches(file, needed):
        header = [key_of(name) for name in batch.header]
        for name in (name for name in needed if key_of(name) not in header):
            raise InputError(f"{file} has no `{name}` column.")
        spelt = {key_of(name): name for name in needed}
        for cells in zip(*map(as_text, batch.columns), strict=True):
            yield {spelt.get(key, key): cell for key, cell in zip(header, cells, strict=True)}


def frame_batch(frame: Any) -> Batch:
    """From pandas, or from any table that Arrow can take."""
    if not hasattr(frame, "iloc"):
        table = pa.table(frame)
        return Batch(table.column_names, table.columns, range(len(table)))
    header, index = list(map(str, frame.columns)), {}
    for level, name in enumerate(frame.index.names):
        if name is None or key_of(str(name)) not in map(key_of, header):
            values = frame.index.get_level_values(level).to_series()
            called = f"__index_level_{level}__" if name is None else str(name)
            index[called] = values if values.dtype.kind in "iuf" else values.astype("string")
    columns = [_for_arrow(each) for _, each in frame.items()]
    arrays = [pa.array(each, from_pandas=True) for each in (*columns, *index.values())]
    return Batch([*header, *index], arrays, range(len(frame)), indices=[*index])


def _for_arrow(column: Any) -> Any:
    if hasattr(column, "sparse"):
        column = column.sparse.to_dense()
    if column.dtype.kind != "O" or hasattr(column, "cat"):
        return column
    # An array would be printed without commas, and so be one label.
    return column.map(lambda cell: cell.tolist() if isinstance(cell, np.ndarray) else cell).astype(
        "string"
    )


def _text(file: Path, known: set[str]) -> Iterator[Batch]:
    def rows(lines: Iterable[str], delimiter: str, before: int) -> Iterator[Row]:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        return (Row(before + reader.line_num, cells, delimiter) for cells in reader)

    try:
        with file.open(encoding="utf-8-sig") as lines:
            head = list(islice(lines, HEADER_WITHIN)) or [""]
            heads = [next(rows([x], d, n)) for n, x in enumerate(head) for d in _DELIMITERS]
            start, _, delimiter = _header_among(heads, known)
            rest = chain(head[start - 1 :], lines)
            before, header, _ = next(rows(rest, delimiter, start - 1))
            while batch := _regular(block := [*islice(rest, ROWS)], header, before, delimiter):
                yield batch
                before += ROWS
            body = rows(chain(block, rest), delimiter, before)
            yield from _batches(file, header, _whole(file, body, len(header)), known, delimiter)
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except csv.Error as error:
        raise InputError(f"{file} is not valid CSV ({error}). Check its quotes.") from error


def _whole(file: Path, rows: Iterator[Row], width: int) -> Iterator[Row]:
    """A copy that was cut short ends in a narrow row, with no line end."""
    narrow, last = 0, None
    for last in rows:
        narrow += 0 < len(last.cells) < width
        yield last
    if last and narrow == 1 and 0 < len(last.cells) < width:
        with file.open("rb") as content:
            content.seek(-1, os.SEEK_END)
            if content.read() not in b"\r\n":
                raise InputError(
                    f"{file} ends in the middle of row {last.number}, so it may have been cut "
                    "short. Export it again, or complete that row."
                )


def _regular(lines: list[str], header: list[str], before: int, delimiter: str) -> Batch | None:
    """A full block with one whole row on each line, which Arrow reads five times as fast.

    It takes no rows of another width and cannot say in which line a row began, so every other
    block is left to `_batches`.
    """
    from pyarrow import csv as arrow

    text, padding = "".join(lines), f'{delimiter}"{whitespace}'
    if len(lines) < ROWS or ' "' in text or lines[-1].count('"') % 2:
        return None
    if not all(line.strip(padding) for line in lines):
        return None
    names = [str(place) for place in range(len(header))]
    try:
        table = arrow.read_csv(
            pa.BufferReader(text.encode()),
            arrow.ReadOptions(column_names=names, use_threads=False, block_size=4 * len(text)),
            arrow.ParseOptions(delimiter=delimiter),
            arrow.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    # A repeated header has the old names, in whatever order, among its first cells.
    firsts = (cell for column in table.columns[:3] for cell in column.unique().to_pylist())
    if len(table) != ROWS or _keys(header) & _keys(filter(_HAS_LETTER.search, firsts)):
        return None
    return Batch(header, table.columns, range(before + 1, before + ROWS + 1), delimiter != ",")


def _workbook(file: Path, known: set[str]) -> Iterator[Batch]:
    """The worksheet with the best header is read. A formula gives its last saved value."""
    import openpyxl

    def rows(sheet: Any) -> Iterator[Row]:
        return (Row(number, cells, sheet) for number, cells in enumerate(cells_of_sheet(sheet), 1))

    with _parsing(file, "an Excel workbook"):
        with zipfile.ZipFile(file) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MOST_UNPACKED:
                raise InputError(f"{file} unpacks to over 2 GiB. Save it as CSV or Parquet.")
        with warnings.catch_warnings(action="ignore"):  # of styles that it does not know
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        with closing(book):
            heads = [row for each in book.worksheets for row in islice(rows(each), HEADER_WITHIN)]
            if not book.worksheets:
                raise InputError(
                    f"{file} has no worksheet that can be read, as in the format Strict Open XML. "
                    "Save it as an ordinary Excel workbook."
                )
            if not heads:
                return
            start, header, sheet = _header_among(heads, known)
            most = len(known & _keys(header))
            equals = {row.source.title: 0 for row in heads if len(known & _keys(row.cells)) == most}
            if most and len(equals) > 1:
                first, second, *_ = equals
                raise InputError(
                    f"{file} has a table on both {first!r} and {second!r}. Join the "
                    "worksheets, or save each as a file of its own."
                )
            yield from _batches(file, header, islice(rows(sheet), start, None), known, ",")


def _parquet(file: Path, known: set[str]) -> Iterator[Batch]:
    from pyarrow.parquet import ParquetFile

    with _parsing(file, "a Parquet file"), ParquetFile(file) as parquet:
        done = 0
        for batch in parquet.iter_batches(ROWS):
            columns = [
                pc.binary_join(c, "|") if _is_list_of_text(c.type) else c for c in batch.columns
            ]
            yield Batch(batch.schema.names, columns, range(done + 1, done + len(batch) + 1))
            done += len(batch)


def _is_list_of_text(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) and pa.types.is_string(kind.value_type))


@contextmanager
def _parsing(file: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # a damaged archive fails in any part of its parser
        raise InputError(f"{file} cannot be read as {kind} ({error}). Save it again.") from error


def _keys(cells: Iterable[str]) -> set[str]:
    return set(map(key_of, cells)) - {""}


def _header_among(rows: Sequence[Row], known: set[str]) -> Row:
    """The row that names most known columns. Where none names any, the first of the widest."""

    def fitness(row: Row) -> tuple[int, int]:
        named = len(known & _keys(row.cells))
        return named, 0 if named else sum(map(bool, row.cells))

    best = max(rows, key=fitness)
    names, width = _keys(best.cells), sum(map(bool, best.cells[1:]))
    for row in (each for each in rows if each.source == best.source and each.number < best.number):
        keys = _keys(row.cells)
        # The best may be an example whose cells are spelt like roles. Unlike a title, its header
        # is as wide, but for the first cell, which is empty above an index.
        is_wide = sum(map(bool, row.cells[1:])) >= width
        is_joined = len(keys) > 1 and keys <= names  # the best heads a file with more columns
        if (is_wide or is_joined) and keys & known & {"label", *names}:
            return row
    return best


def _is_next_header(cells: Sequence[str], header: Sequence[str], where: str) -> bool:
    """Whether a row that names the label's column starts another file, or is an example."""
    names, keys = _keys(header), _keys(cells)
    if names <= keys or {"path", "label"} <= names & keys:
        return True
    if len(names & keys) < 2 or any(map(_NUMBER.fullmatch, keys)):
        return False
    raise InputError(
        f"{where} names some of the columns, so it may be an example or the header of a file "
        "that was joined. If it is a header, give the joined files the same columns. If it is "
        "an example, rename the columns that are spelt like its cells."
    )


def _batches(
    file: Path, header: list[str], rows: Iterator[Row], known: set[str], delimiter: str
) -> Iterator[Batch]:
    """Files that were joined repeat the header, perhaps in another order."""
    marks = known & _keys(header)
    marks = marks & {"path", "label"} or marks
    mark, held = min(marks, default="\0"), list[tuple[int, list[str]]]()

    def batch() -> Batch:
        columns = list(zip(*(cells for _, cells in held), strict=True)) or [()] * len(header)
        arrays = [pa.array(column, pa.string()) for column in columns]
        return Batch(header, arrays, [number for number, _ in held], delimiter != ",")

    for number, cells, _ in rows:
        joined = "".join(cells)
        is_marked = mark in joined.casefold() and marks <= _keys(cells)
        if is_marked and _is_next_header(cells, header, f"{file}, row {number}"):
            yield batch()
            header, held = cells, []
        elif joined.strip():
            if "\n" in joined and _has_swallowed(cells, len(header), delimiter):
                raise _misfit(file, number, header, delimiter)
            if len(cells) != len(header):
                if "".join(cells[len(header) :]).strip():
                    raise _misfit(file, number, header, delimiter)
                cells = (cells + [""] * len(header))[: len(header)]
            held.append((number, cells))
            if len(held) == ROWS:
                yield batch()
                held = []
    yield batch()


def _has_swallowed(cells: list[str], width: int, delimiter: str) -> bool:
    """Whether an open quote took in rows. A note with line breaks does not fill the columns."""
    for place, cell in enumerate(cells):
        first, *rest = (line.count(delimiter) for line in cell.split("\n"))
        if rest and first >= width - 1 - place and (rest[0] >= width - 1 or rest[-1] >= place > 0):
            return True
    return False


def _misfit(file: Path, row: int, header: Sequence[str], delimiter: str) -> InputError:
    return InputError(
        f"{file}, row {row} does not fit the header's {len(header)} columns. Put a cell that "
        f"holds {delimiter!r} in double quotes, and close every quote."
    )
