"""Tells what kind of source a user gave, and reads each site's examples from it."""

import os
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from unskew.data.benchmarks import BENCHMARKS
from unskew.data.federation import Federation
from unskew.data.patients.clues import Clue
from unskew.data.patients.grouping import with_patients
from unskew.data.patients.videos import with_videos
from unskew.data.patients.words import meaning_of
from unskew.data.sources.folders import list_folder
from unskew.data.sources.in_memory import are_tables, frames_in, is_frame, read_arrays
from unskew.data.sources.npz import array_names, read_array
from unskew.data.sources.raw import NONE, Datasets, Naming, RawDataset, decoded
from unskew.data.sources.walking import Walk, npz_files, table_files
from unskew.errors import InputError, UnskewWarning
from unskew.inputs import InputSpec
from unskew.inputs.images.formats import refuse_unsupported
from unskew.names import (
    SPLIT_NAMES,
    by_tidy_name,
    find_twins,
    only_site,
    refuse_twins,
    refuse_unprintable,
    split_named,
    tidy,
    warn,
)
from unskew.text import some

Source: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | tuple[Any, Any] | Federation
"""A benchmark's name; a folder or a file; a data frame; or each site's data in memory."""


def read_datasets(
    source: Source, spec: InputSpec, client: str | None, naming: Naming
) -> dict[str, RawDataset]:
    """A user's own data by site, in name order."""
    if isinstance(source, str | os.PathLike):
        datasets = _read_path(Path(source).expanduser(), spec, client, naming)
    else:
        datasets = _read_memory(source, spec, client, naming)
    for name, dataset in datasets.items():
        refuse_unprintable([name], "site", dataset.where)
        refuse_unprintable({each.label for each in dataset.annotations}, "class", dataset.where)
    refuse_twins(places := {name: each.where for name, each in datasets.items()}, "sites")
    if twins := [f"{a!r} ({places[a]}) and {b!r} ({places[b]})" for a, b in find_twins(places)]:
        warn(
            f"The sites {some(twins, 3)} look alike, but are kept apart. If they are the same, "
            "spell them alike."
        )
    datasets = dict(sorted(datasets.items()))
    if naming.splits_anew:
        for annotation in (each for dataset in datasets.values() for each in dataset.annotations):
            annotation.split = ""

    datasets = with_patients(datasets, naming)
    if spec.has_masks and not naming.group:
        datasets = {name: with_videos(dataset) for name, dataset in datasets.items()}
    if any(dataset.beside for dataset in datasets.values()):
        from unskew.data.sheets.beside import without_doubtful

        return without_doubtful(datasets, naming, client is None)
    if not all(dataset.cells for dataset in datasets.values()):
        return datasets
    from unskew.data.sheets.selection import with_features  # Arrow is slow to import

    return with_features(datasets, naming, client is None, bool(spec.table) and not naming.is_own)


def _read_path(path: Path, spec: InputSpec, client: str | None, naming: Naming) -> Datasets:
    if not path.exists():
        raise InputError(
            f"{path} does not exist. Give a folder, a manifest, a table or a benchmark's name "
            f"({', '.join(BENCHMARKS)})."
        )
    if files := npz_files(path):
        walk = Walk()
        subfolders = walk.look(path)[0] if path.is_dir() else []
        if any(next(walk.images(subfolder), None) for subfolder in subfolders):
            raise InputError(
                f"{path} holds both folders of images and {files[0].name}. Move one kind elsewhere."
            )
        walk.others = [other for other in walk.others if other not in files]
        walk.report()
        return _read_npz(path, files, spec, client, naming)
    if files := table_files(path):
        from unskew.data.sheets.reading import read_files

        return read_files(path, files, spec, naming, client)
    if not path.is_dir():
        refuse_unsupported(str(path))
        raise InputError(
            f"{path} is not a source. Give a folder, .npz files, or a manifest or a table as CSV, "
            "xlsx or Parquet."
        )
    return decoded(list_folder(path.absolute(), client, naming), path, spec)


def _read_npz(
    path: Path, files: list[Path], spec: InputSpec, client: str | None, naming: Naming
) -> Datasets:
    if path.is_dir():
        by_client = by_tidy_name({file: file.stem for file in files})
        refuse_unprintable(by_client, "site", str(path))
    elif client is None:
        raise InputError(f"{path} is one site. Give the folder that holds a SITE.npz for each.")
    else:
        by_client = {client: path}
    return {
        n: _read_archive(f, spec, naming) for n, f in only_site(by_client, client, path).items()
    }


def _read_archive(file: Path, spec: InputSpec, naming: Naming) -> RawDataset:
    """Beside `x` and `y`, an array may hold each example's split or patient."""
    pair = read_array(file, "x"), read_array(file, "y")
    dataset = read_arrays(pair, spec, str(file), file.name)
    others = sorted(set(array_names(file)) - {"x", "y"})
    roles = {naming.columns.get(role, role): role for role in ("group", "split")}
    used = [name for name in others if name in roles or meaning_of(name)]
    if ignored := [name for name in others if name not in used]:
        warn(f"{file}: these arrays are ignored: {some(ignored)}.")
    for name in used:
        values = read_array(file, name)
        if values.size != len(dataset.annotations):
            raise InputError(f"{file}: `{name}` has {values.size} values. Give one per example.")
        clue = Clue.of(name, "column", values.ravel().astype(str).tolist())
        for annotation, text in zip(dataset.annotations, clue.texts(), strict=True):
            if roles.get(name) == "split":
                annotation.split = text and split_named(text, str(file))
            elif name in roles:
                annotation.group = text
        dataset = replace(dataset, clues=[*dataset.clues, *[clue] * (name not in roles)])
    return dataset


def _read_memory(source: Any, spec: InputSpec, client: str | None, naming: Naming) -> Datasets:
    if is_frame(source):
        return _read_frames(source, spec, client, naming)
    if not isinstance(source, Mapping) or (source and source.keys() <= SPLIT_NAMES.keys()):
        source = {} if client is None else {client: source}
    if not source:
        raise InputError('The data names no sites. Give it as {"SITE": (x, y), ...}.')
    by_client = {tidy(str(name)): data for name, data in source.items()}
    refuse_unprintable(by_client, "site", "The data")
    if "" in by_client or len(by_client) < len(source):
        raise InputError(f"The sites {list(source)} need names that differ and are not empty.")
    by_client = only_site(by_client, client, "The data")
    columns = {role for role, name in naming.columns.items() if name != NONE}
    is_asked_for = bool(spec.table or columns or naming.ignored)
    if not spec.plain_reading and (
        are_tables(by_client, is_asked_for)
        or (not spec.columns and _hold_more_than_features(by_client, spec, client, naming))
    ):
        return _read_frames(by_client, spec, client, naming)
    return {name: read_arrays(d, spec, f"Site {name}", name) for name, d in by_client.items()}


def _hold_more_than_features(
    by_client: Mapping[str, Any], spec: InputSpec, client: str | None, naming: Naming
) -> bool:
    """Whether frames of plain numbers hold a patient's ID or a running number."""
    if not frames_in(by_client):
        return False
    from unskew.data.sheets.selection import IDENTIFIERS, RUNNING, reasons_to_leave_out

    with suppress(InputError), warnings.catch_warnings(action="ignore", category=UnskewWarning):
        tables = list(with_patients(_read_frames(by_client, spec, client, naming), naming).values())
        reasons = reasons_to_leave_out(tables, is_whole=False)
        return not {IDENTIFIERS, RUNNING}.isdisjoint(reasons.values()) or any(
            table.unused or table.doubts or any(each.group for each in table.annotations)
            for table in tables
        )
    return False


def _read_frames(source: Any, spec: InputSpec, client: str | None, naming: Naming) -> Datasets:
    from unskew.data.sheets.reading import read_frames  # Arrow is slow to import

    return read_frames(source, spec, naming, client)
