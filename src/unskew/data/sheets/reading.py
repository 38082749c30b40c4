"""The ways in: a file, a folder with a file per site, and data frames."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from unskew.data.disagreements import refuse_other_notation
from unskew.data.federation import Store
from unskew.data.patients.judging import meaning
from unskew.data.sheets.batches import Batch, frame_batch
from unskew.data.sheets.features import cells_of, read_table
from unskew.data.sheets.manifest import Manifest
from unskew.data.sheets.missed_roles import refuse_manifest, refuse_masks
from unskew.data.sheets.sheet import Sheet, check_ignored
from unskew.data.sheets.texts import embedded, read_texts, text_column
from unskew.data.sources.in_memory import is_frame, is_frame_pair, parts_by_split, read_labels
from unskew.data.sources.raw import Group, Listed, Naming, RawDataset, decoded
from unskew.errors import InputError
from unskew.inputs import InputSpec
from unskew.inputs.example import Indices
from unskew.inputs.stacks import Stored
from unskew.inputs.tables.encoding import Encoded, check_cells, require_columns
from unskew.names import by_tidy_name, only_site

_IN_MEMORY = Path("The data frame")
"""Stands for a manifest's file, so that its paths start from the working folder."""
_ADDED = {"label": "\0label", "split": "\0split"}
"""The columns that a pair `(frame, y)` and its split become, under names that no frame has."""


def read_files(
    source: Path, files: Sequence[Path], spec: InputSpec, naming: Naming, client: str | None
) -> dict[str, RawDataset]:
    """`source` is the one file, or the folder in which each file is named after its site."""
    owners: dict[Any, Path] = {client: source}
    if source.is_dir():
        owners = only_site(by_tidy_name({file: file.stem for file in files}), client, source)
    sheets = {n: Sheet.of_file(file, naming, spec.table_columns) for n, file in owners.items()}
    check_ignored(list(sheets.values()), naming, client is None)
    return _read_sheets(sheets, owners, spec)


def read_frames(
    source: Any, spec: InputSpec, naming: Naming, client: str | None
) -> dict[str, RawDataset]:
    """One frame with a column of sites, or each site's frames by its name."""
    if is_frame(source):
        sheets = {client: _open(source, spec, naming)}
    else:
        sheets = {name: _client_sheet(name, data, spec, naming) for name, data in source.items()}
    check_ignored(list(sheets.values()), naming, client is None)
    return _read_sheets(sheets, dict.fromkeys(sheets, _IN_MEMORY), spec)


def encoded_rows(
    source: Any, spec: InputSpec, naming: Naming
) -> tuple[Store, list[str], list[Group], Stored | None]:
    """The features that a model takes, the name of each row, and what lies beside a text."""
    sheet = _open(source, spec, naming.for_model(spec.table or spec.beside))
    rows = np.arange(len(sheet.rows))
    if key := not spec.table and text_column(sheet, spec):
        vectors = embedded(sheet, sheet.take_texts(key), rows, spec)[0]
        return vectors, sheet.names(rows), *_beside(sheet, spec, naming)
    return _encoded(sheet, rows, spec, naming), sheet.names(rows), [], None


def listed_images(source: Any, spec: InputSpec, naming: Naming) -> Listed:
    sheet = _open(source, spec, naming.for_model(spec.beside))
    sheet.require("path")
    sheet.check_filled("path", rows := np.arange(len(sheet.rows)))
    manifest = Manifest(_IN_MEMORY if is_frame(source) else Path(source), sheet)
    paths = list(map(manifest.path, rows.tolist()))
    return Listed(paths, manifest.written, *_beside(sheet, spec, naming))


def _beside(sheet: Sheet, spec: InputSpec, naming: Naming) -> tuple[list[Group], Stored | None]:
    """Each row's group and its encoded columns, if the model takes those."""
    rows = np.arange(len(sheet.rows))
    groups = _groups(sheet, rows) if spec.per_group else []
    require_columns(sheet.header, spec.beside, sheet.where)
    return groups, Stored(_encoded(sheet, rows, spec, naming), rows) if spec.beside else None


def _groups(sheet: Sheet, rows: Indices) -> list[Group]:
    """Each site and each file may number its own."""
    names = sheet.roles.get("group")
    if names is None:
        named = [c for c in sheet.clues({"": rows})[""] if meaning(c) in ("patient", "part")]
        if len(named) != 1:
            raise InputError(
                f"{sheet.where}: the model gives each group one answer. Say which column holds "
                "the groups, as in --column group=NAME."
            )
        names = np.array(named[0].texts())
    sites = sheet.roles.get("client", [""] * len(rows))
    return [
        Group(f"{sheet.where} {site}", str(name)) for site, name in zip(sites, names, strict=True)
    ]


def _encoded(sheet: Sheet, rows: Indices, spec: InputSpec, naming: Naming) -> Encoded:
    table, is_all, known = spec.table or spec.beside, bool(spec.table), sheet.naming.known.keys()
    sheet.others = {key: each for key, each in sheet.others.items() if is_all or key in known}
    parts, _, faults = cells_of(sheet, {"": rows})
    for key in faults.keys() & known:
        raise InputError(faults[key])
    refuse_other_notation(cells := parts[""], table, sheet.where, naming.features)
    if is_all or cells.fields:
        check_cells(cells, table, sheet.where, header=sheet.header)
    return Encoded(cells, table)


def _open(source: Any, spec: InputSpec, naming: Naming) -> Sheet:
    if is_frame(source):
        sheet = Sheet("The data frame", naming, "[{}]".format).filled([frame_batch(source)])
    else:
        sheet = Sheet.of_file(Path(source), naming, spec.table_columns)
    sheet.check_rows()
    return sheet


def _read_sheets(
    sheets: Mapping[str | None, Sheet], files: Mapping[str | None, Path], spec: InputSpec
) -> dict[str, RawDataset]:
    """A sheet that stands under None may hold several sites."""
    datasets: dict[str, RawDataset] = {}
    for name, sheet in sheets.items():
        if spec.has_masks:
            sheet.require("path")
        elif "label" not in sheet.roles and "label" not in sheet.naming.columns:
            refuse_masks(sheet)
        if "path" in sheet.roles:
            file = files[name].absolute()
            datasets |= decoded(Manifest(file, sheet).listings(name), file, spec)
        elif key := text_column(sheet, spec):
            datasets |= read_texts(sheet, key, spec, name)
        else:
            if not spec.table:
                refuse_manifest(sheet)
            datasets |= read_table(sheet, name)
    return datasets


def _client_sheet(name: str, data: Any, spec: InputSpec, naming: Naming) -> Sheet:
    where, parts = f"Site {name}", parts_by_split(data, f"Site {name}")
    has_pairs = not all(map(is_frame, parts.values()))
    added = {"label": has_pairs, "split": isinstance(data, Mapping)}
    columns = naming.columns | {role: _ADDED[role] for role in added if added[role]}

    def batches() -> Iterator[Batch]:
        done = 0
        for split, part in parts.items():
            if has_pairs and not is_frame_pair(part):
                raise InputError(
                    f"{where} is no pair (frame, y), as other data here is. Make it one."
                )
            batch = frame_batch(part[0] if has_pairs else part)
            count = len(batch.rows)
            extra = {"split": [split] * count} if split else {}
            if has_pairs:
                extra["label"] = read_labels(part[1], count, where, spec)
            yield Batch(
                [*batch.header, *(_ADDED[role] for role in extra)],
                [*batch.columns, *(pa.array(cells, pa.string()) for cells in extra.values())],
                range(done, done + count),
                indices=batch.indices,
            )
            done += count

    sheet = Sheet(where, replace(naming, columns=columns), lambda row: f"{name}[{row}]")
    return sheet.filled(batches())
