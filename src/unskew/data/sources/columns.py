"""The features of a table go by their names, wherever both sides have names."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from unskew.errors import InputError
from unskew.text import some

Columns = tuple[str, ...]


def first_columns(source: Any) -> Columns:
    """Those of the first table in a source, whose order the other tables are brought to."""
    return min(_all_columns(source), key=_are_positions, default=())


def column_order(x: Any, wanted: Columns, where: str) -> list[int] | None:
    """Where each wanted column lies in `x`. None if its columns are to be taken as they come."""
    given = _columns_of(x)
    if not given or not wanted or given == wanted:
        return None
    if set(given) != set(wanted) and (_are_positions(given) or _are_positions(wanted)):
        return None
    missing, extra = Counter(wanted) - Counter(given), Counter(given) - Counter(wanted)
    if missing or extra:
        faults = [f"lacks the columns {some(list(missing))}"] if missing else []
        faults += [f"has the extra columns {some(list(extra))}"] if extra else []
        raise InputError(f"{where} {' and '.join(faults)}. Give it exactly: {some(wanted)}.")
    places = {name: place for place, name in enumerate(given)}
    if len(places) < len(given):
        twice = Counter(given).most_common(1)[0][0]
        raise InputError(f"{where} has several columns named {twice}. Rename them.")
    return [places[name] for name in wanted]


def _all_columns(source: Any) -> Iterator[Columns]:
    if isinstance(source, Mapping):
        for key in sorted(source, key=lambda key: (key != "train", str(key))):
            yield from _all_columns(source[key])
    elif isinstance(source, tuple | list) and source and (columns := _columns_of(source[0])):
        yield columns


def _columns_of(x: Any) -> Columns:
    return tuple(map(str, getattr(x, "columns", ())))


def _are_positions(columns: Columns) -> bool:
    """A table made without names is given these."""
    return columns == tuple(map(str, range(len(columns))))
