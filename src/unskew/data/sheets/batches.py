"""Each format of table, read some rows at a time. Cells of text files stay text."""

import csv
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain, islice
from pathlib import Path
from string import whitespace
from typing import Any, NamedTuple

import pyarrow as pa

from unskew.data.sheets.columns import as_text
from unskew.errors import InputError
from unskew.names import key_of

ROWS = 5000
HEADER_WITHIN = 100
MOST_UNPACKED = 2 << 30
_DELIMITERS = ",;\t|"

Row = tuple[int, list[str]]


class Batch(NamedTuple):
    header: Sequence[str]
    columns: Sequence[Any]
    """Arrow arrays."""
    rows: Sequence[int]
    """The number by which the user finds each row."""
    decimal_comma: bool = False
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
    columns = [
        each.astype("string") if each.dtype.kind == "O" else each for _, each in frame.items()
    ]
    arrays = [pa.array(each, from_pandas=True) for each in (*columns, *index.values())]
    return Batch([*header, *index], arrays, range(len(frame)), indices=[*index])


def _text(file: Path, known: set[str]) -> Iterator[Batch]:
    def rows(lines: Iterable[str], delimiter: str, before: int = 0) -> Iterator[Row]:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        return ((before + reader.line_num, cells) for cells in reader)

    try:
        with file.open(encoding="utf-8-sig") as lines:
            head = list(islice(lines, HEADER_WITHIN))
            readings = [
                (_fitness(next(rows([line], delimiter))[1], known), number, delimiter)
                for number, line in enumerate(head)
                for delimiter in _DELIMITERS
            ]
            _, start, delimiter = max(readings, key=lambda each: each[0], default=(0, 0, ","))
            rest = chain(head[start:], lines)
            before, header = next(rows(rest, delimiter, start), (0, []))
            while batch := _regular(block := [*islice(rest, ROWS)], header, before, delimiter):
                yield batch
                before += ROWS
            body = chain([(before, header)], rows(chain(block, rest), delimiter, before))
            yield from _batches(file, body, known, delimiter)
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except csv.Error as error:
        raise InputError(f"{file} is not valid CSV ({error}). Check its quotes.") from error


def _regular(lines: list[str], header: list[str], before: int, delimiter: str) -> Batch | None:
    """A full block with one whole row on each line, which Arrow reads many times as fast.

    It cannot say in which line a row began, so every other block is left to `_batches`.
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
    # A repeated header, in whatever order, puts some column's name into the first column.
    repeats = set(map(key_of, header)) & set(map(key_of, table[0].unique().to_pylist())) - {""}
    if len(table) != ROWS or repeats:
        return None
    return Batch(header, table.columns, range(before + 1, before + ROWS + 1), delimiter != ",")


def _workbook(file: Path, known: set[str]) -> Iterator[Batch]:
    """The worksheet with the best header is read. A formula gives its last saved value."""
    import openpyxl

    def rows(sheet: Any) -> Iterator[Row]:
        sheet.reset_dimensions()  # some programs state a wrong size
        for number, cells in enumerate(sheet.iter_rows(values_only=True), 1):
            yield number, [_cell_text(cell) for cell in cells]

    with _parsing(file, "an Excel workbook"):
        with zipfile.ZipFile(file) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MOST_UNPACKED:
                raise InputError(f"{file} unpacks to over 2 GiB. Save it as CSV or Parquet.")
        with warnings.catch_warnings(action="ignore"):  # of styles that it does not know
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        with closing(book):
            heads = [
                (_fitness(cells, known), number, sheet)
                for sheet in book.worksheets
                for number, cells in islice(rows(sheet), HEADER_WITHIN)
            ]
            if heads:
                fitness, start, sheet = max(heads, key=lambda each: each[0])
                equals = list(dict.fromkeys(s.title for f, _, s in heads if f[0] == fitness[0] > 0))
                if len(equals) > 1:
                    raise InputError(
                        f"{file} has a table on both {equals[0]!r} and {equals[1]!r}. Join the "
                        "worksheets, or save each as a file of its own."
                    )
                yield from _batches(file, islice(rows(sheet), start - 1, None), known, ",")


def _parquet(file: Path, known: set[str]) -> Iterator[Batch]:
    from pyarrow.parquet import ParquetFile

    with _parsing(file, "a Parquet file"), ParquetFile(file) as parquet:
        done = 0
        for batch in parquet.iter_batches(ROWS):
            yield Batch(batch.schema.names, batch.columns, range(done + 1, done + len(batch) + 1))
            done += len(batch)


@contextmanager
def _parsing(file: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # a damaged archive fails in any part of its parser
        raise InputError(f"{file} cannot be read as {kind} ({error}). Save it again.") from error


def _cell_text(cell: Any) -> str:
    is_whole = isinstance(cell, float) and cell.is_integer()
    return "" if cell is None else str(int(cell) if is_whole else cell)


def _fitness(cells: Sequence[str], known: set[str]) -> tuple[int, int]:
    """Where no line names a known column, the first of the widest is taken."""
    named = len(known.intersection(map(key_of, cells)))
    return named, 0 if named else sum(map(bool, cells))


def _batches(file: Path, rows: Iterator[Row], known: set[str], delimiter: str) -> Iterator[Batch]:
    """Files that were joined repeat the header, perhaps in another order."""
    _, header = next(rows, (0, []))
    marks = known.intersection(map(key_of, header))
    marks = marks & {"path", "label"} or marks
    mark, held = min(marks, default="\0"), list[Row]()

    def batch() -> Batch:
        columns = list(zip(*(cells for _, cells in held), strict=True)) or [()] * len(header)
        arrays = [pa.array(column, pa.string()) for column in columns]
        return Batch(header, arrays, [number for number, _ in held], delimiter != ",")

    for number, cells in rows:
        joined = "".join(cells)
        if mark in joined.casefold() and marks <= set(map(key_of, cells)):
            yield batch()
            header, held = cells, []
        elif joined.strip():
            if "\n" in joined and joined.count(delimiter) >= len(header) - 1:
                raise _misfit(file, number, header, delimiter)  # an open quote swallowed rows
            if len(cells) != len(header):
                if "".join(cells[len(header) :]).strip():
                    raise _misfit(file, number, header, delimiter)
                cells = (cells + [""] * len(header))[: len(header)]
            held.append((number, cells))
            if len(held) == ROWS:
                yield batch()
                held = []
    yield batch()


def _misfit(file: Path, row: int, header: Sequence[str], delimiter: str) -> InputError:
    return InputError(
        f"{file}, row {row} does not fit the header's {len(header)} columns. Put a cell that "
        f"holds {delimiter!r} in double quotes, and close every quote."
    )
