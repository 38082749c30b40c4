"""Inputs without labels, for prediction and for adapting statistics."""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np

from unskew.data.benchmarks import BENCHMARKS
from unskew.data.federation import Examples, Store
from unskew.data.later_groups import groups_of, one_per_group
from unskew.data.scaling import NO_CELLS
from unskew.data.sources.in_memory import is_frame
from unskew.data.sources.mask_folders import images_among
from unskew.data.sources.npz import array_names, read_array
from unskew.data.sources.raw import Listed, Naming
from unskew.data.sources.series import folder_of
from unskew.data.sources.walking import (
    TABLE_SUFFIXES,
    contents,
    images_under,
    npz_files,
    table_files,
)
from unskew.data.stores import concatenate
from unskew.errors import InputError
from unskew.inputs import InputSpec
from unskew.inputs.arrays import check_is_batch, conform, input_of_array, read_inputs
from unskew.inputs.example import ExampleInfo, Levels, stacks_in
from unskew.inputs.files import claimed_by, input_of_files, is_input_name
from unskew.inputs.images.decoding import refuse_unreadable
from unskew.inputs.images.rescaling import scales_in
from unskew.inputs.images.scale_checks import check_scales
from unskew.inputs.images.scales import UNIT, common_scales
from unskew.inputs.stacks import Stored
from unskew.inputs.tables.encoding import Encoded
from unskew.inputs.volumes import are_dicom_volumes
from unskew.names import key_of, warn
from unskew.text import some

_Part = tuple[Examples, list[ExampleInfo]]


def has_labels(source: Any, label: str = "label") -> bool:
    """False for image files, a flat folder of them, .npz files without `y`, and a bare array."""
    if isinstance(source, str) and source in BENCHMARKS:
        return True
    if is_frame(source):
        names = set(map(key_of, ["label", *label.split(",")]))
        return any(key_of(str(column)) in names for column in source.columns)
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if path.exists() and (files := npz_files(path)):
            return any("y" in array_names(file) for file in files)
        if path.is_dir() and not table_files(path):
            return any(next(images_under(subfolder), None) for subfolder in contents(path)[0])
        return not is_input_name(path.name)
    if hasattr(source, "shape") or _are_paths(source):
        return False
    return not isinstance(source, list) or (bool(source) and isinstance(source[0], tuple))


def load_unlabelled(
    inputs: Any, spec: InputSpec, *, skip_unreadable: bool = False, naming: Naming | None = None
) -> Examples:
    """Images, their folders or manifests, .npz files, tables or an array. Every label is -1."""
    return read_unlabelled(inputs, spec, skip_unreadable, naming)[0]


def read_unlabelled(
    inputs: Any, spec: InputSpec, skip_unreadable: bool, naming: Naming | None = None
) -> tuple[Examples, list[Levels]]:
    """`load_unlabelled`, with the scales that the images were read at."""
    naming = naming or Naming(skip_missing=skip_unreadable, is_own=False)
    if isinstance(inputs, str | os.PathLike):
        inputs = [inputs]
    if spec.input.is_in_tables or spec.table:
        return _from_tables(inputs, spec, naming), []
    listed: list[Listed] = []
    if _are_paths(inputs) or (is_frame(inputs) and spec.input.suffixes):
        given = [inputs] if is_frame(inputs) else list(map(os.fspath, inputs))
        where = "The data frame" if is_frame(inputs) else some(given, most=1)
        listed = [_listed(each, spec, naming) for each in given]
        paths = [path for each in listed for path in each.paths]
        parts = _from_paths(paths, spec)
        names = dict(zip(paths, (name for each in listed for name in each.names), strict=True))
        for examples, _ in parts:
            examples.names[:] = [names.get(name, name) for name in examples.names]
    else:
        where = "The array"
        check_is_batch(inputs, spec)
        parts = [_from_array(inputs, spec, where, "")]
    infos = [info for _, part_infos in parts for info in part_infos]
    if not skip_unreadable:
        refuse_unreadable(infos)
    problems = [info.problem for info in infos if info.problem]
    if len(problems) == len(infos):
        raise InputError(f"No image in {where} can be read. The first: {problems[0]}")
    if problems:
        warn(f"Unreadable images were skipped: {len(problems)}. The first: {problems[0]}")
    examples = parts[0][0] if len(parts) == 1 else concatenate([part for part, _ in parts])
    check_scales({where: (examples.names, infos, spec)})
    readable = np.flatnonzero([not info.problem for info in infos])
    if spec.beside:
        examples = replace(examples, columns=_columns(listed, len(examples), spec, where))
    examples = examples.take(readable)
    if spec.per_group:
        groups = groups_of(listed, infos, naming)
        examples = one_per_group(examples, [groups[row] for row in readable])
    return examples, scales_in(infos, spec)


def _columns(listed: Sequence[Listed], count: int, spec: InputSpec, where: str) -> Stored:
    given = [each.columns for each in listed if each.columns]
    if not given or len(given) < len(listed):
        if needed := list(dict.fromkeys(f.column for f in spec.beside if not f.optional)):
            raise InputError(
                f"{where}: this model also takes the columns {some(needed)}. Give a table that "
                "has them too, or train again with an --ignore-column for each."
            )
        return Stored(Encoded(NO_CELLS, spec.beside), np.zeros(count, np.int64))
    if len(given) == 1:
        return given[0]
    return Stored(np.concatenate([each.store[each.rows] for each in given]), np.arange(count))


def _are_paths(inputs: Any) -> bool:
    is_filled_list = isinstance(inputs, list | tuple) and len(inputs) > 0
    return is_filled_list and all(isinstance(item, str | os.PathLike) for item in inputs)


def _from_tables(inputs: Any, spec: InputSpec, naming: Naming) -> Examples:
    from unskew.data.sheets.reading import encoded_rows  # Arrow is slow to import

    tables = [inputs] if is_frame(inputs) else []
    if _are_paths(inputs):
        found = [table_files(path) if path.exists() else [] for path in map(Path, inputs)]
        tables = list(chain(*found)) if all(found) else []
    if not tables:
        wanted = (
            f"the columns {some(spec.table_columns)}" if spec.table else f"a column of {spec.kind}"
        )
        raise InputError(
            f"The model takes a table with {wanted}. Give a data "
            "frame, or a CSV, xlsx or Parquet file that exists."
        )
    parts, groups = [], []
    for store, names, own, columns in (encoded_rows(each, spec, naming) for each in tables):
        parts.append(replace(_without_labels(store, names, spec), columns=columns))
        groups += own
    return one_per_group(concatenate(parts), groups) if spec.per_group else concatenate(parts)


def _listed(given: Any, spec: InputSpec, naming: Naming) -> Listed:
    if is_frame(given) or (given.lower().endswith(TABLE_SUFFIXES) and Path(given).is_file()):
        from unskew.data.sheets.reading import listed_images

        if not spec.input.suffixes:
            raise _other_kind(given, spec)
        return listed_images(given, spec, naming)
    if not (path := Path(given)).exists():
        raise InputError(f"{given} does not exist. Give images, folders of them, or .npz files.")
    found = [given]
    if path.is_dir():
        folders = images_among(path) if spec.has_masks else [path]
        found = [*chain(*map(images_under, folders)), *map(str, npz_files(path))]
        if spec.input.has_slices:
            found = list(dict.fromkeys(map(_volume_of, found)))
    if not found:
        raise InputError(f"{given} holds no images. Give JPEG, PNG, TIFF, BMP, WebP or .npz files.")
    return Listed(found, found, [], None)


def _volume_of(file: str) -> str:
    """A slice stands for its folder."""
    return file if claimed_by(file) or are_dicom_volumes([file]) else folder_of(file)


def _from_paths(paths: list[str], spec: InputSpec) -> list[_Part]:
    def read(spec: InputSpec) -> list[_Part]:
        parts: list[_Part] = []
        for is_npz, group in groupby(paths, key=lambda path: path.lower().endswith(".npz")):
            if is_npz:
                parts += (_from_array(read_array(Path(p), "x"), spec, p, p) for p in group)
            else:
                parts.append(_from_files(list(group), spec))
        return parts

    parts = read(spec)
    infos = [info for _, part_infos in parts for info in part_infos if info.extent]
    if len(parts) > 1 and not (spec.scales or spec.plain_reading):  # each found its own scale
        common = common_scales([info.extent for info in infos if info.extent])
        if common != [info.scale for info in infos]:
            return read(replace(spec, scales=tuple(("", s) for s in sorted(set(common) - {UNIT}))))
    return parts


def _from_array(x: Any, spec: InputSpec, where: str, prefix: str) -> _Part:
    if spec.has_masks or spec.input.has_slices:
        raise InputError(f"{where}: this model reads files. Save the inputs, and give their paths.")
    # A model of vectors has no image size, but images must be read before they can be refused.
    sized = spec if spec.input.has_pixels else replace(spec, shape=(8, 8, 3))
    values, infos = read_inputs(x, sized, where)
    if not len(values):
        raise InputError(f"{where} is empty. Give at least one example.")
    infos = conform(values, infos, spec, where)
    if values.shape[1:] != spec.shape:
        raise InputError(
            f"{where} holds {input_of_array(values).describe(values.shape[1:])}, but the model "
            f"takes {spec.input.describe(spec.shape)}. Give it those, one per row."
        )
    names = [f"{prefix}[{row}]" for row in range(len(values))]
    return _without_labels(values, names, spec), infos


def _from_files(paths: list[str], spec: InputSpec) -> _Part:
    found = input_of_files(paths)
    is_dicom = found.has_slices and not claimed_by(paths[0])  # the reader says what is wrong
    if not (
        found is spec.input
        or (spec.input.has_slices and found.has_slices)
        or (spec.input.has_pixels and is_dicom)
    ):
        raise _other_kind(paths[0], spec)
    values, infos = spec.input.read_files(paths, spec)
    if values.shape[1:] != spec.shape and not (spec.has_masks or all(i.problem for i in infos)):
        raise _other_kind(paths[0], spec)
    stacks = stacks_in(infos, range(len(paths)))
    return replace(_without_labels(values, paths, spec), stacks=stacks), infos


def _other_kind(where: str, spec: InputSpec) -> InputError:
    advice = "Give it those" if spec.input.suffixes else "Give an .npz with `x`"
    return InputError(f"{where}: the model takes {spec.input.describe(spec.shape)}. {advice}.")


def _without_labels(store: Store, names: list[str], spec: InputSpec) -> Examples:
    rows = np.arange(len(names))
    return Examples(spec.input, store, rows, np.full(len(rows), -1), np.array(names, object))
