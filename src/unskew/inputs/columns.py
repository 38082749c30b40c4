"""The features of a table go by their names, wherever both sides have names."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from numpy.typing import NDArray

from unskew.errors import InputError
from unskew.inputs.example import ExampleInfo, digest
from unskew.inputs.spec import InputSpec
from unskew.text import some

Columns = tuple[str, ...]


def first_columns(infos: Iterable[ExampleInfo], spec: InputSpec) -> Columns:
    """The order that all tables are brought to: the model's, or else the first table's."""
    if spec.columns or spec.plain_reading:
        return spec.columns
    found = dict.fromkeys(info.columns for info in infos)
    return min(filter(None, found), key=_are_positions, default=())


def align_columns(
    vectors: NDArray[Any], infos: Sequence[ExampleInfo], wanted: Columns, where: str
) -> list[ExampleInfo]:
    """Write over the rows of `vectors` whose columns are not in the wanted order yet."""
    infos, by_columns = list(infos), defaultdict(list)
    for row, info in enumerate(infos):
        if info.columns:
            by_columns[info.columns].append(row)
    for given, rows in by_columns.items():
        if order := _order(given, wanted, where):
            for row in rows:
                vectors[row] = vectors[row, order]
                anew = digest(vectors[row].tobytes())
                infos[row] = infos[row]._replace(digest=anew, columns=wanted)
    return infos


def _order(given: Columns, wanted: Columns, where: str) -> list[int] | None:
    """Where each wanted column lies. None if the columns are to be taken as they come."""
    if not wanted or given == wanted:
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


def _are_positions(columns: Columns) -> bool:
    """A table made without names is given these."""
    return columns == tuple(map(str, range(len(columns))))
