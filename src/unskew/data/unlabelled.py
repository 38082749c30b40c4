"""Inputs without labels, for prediction and for adapting statistics."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from unskew.data.benchmarks import BENCHMARKS
from unskew.data.federation import Examples, Federation, Store
from unskew.data.sources.columns import align_columns
from unskew.data.sources.in_memory import is_frame
from unskew.data.sources.kinds import TABLE_SUFFIXES, npz_files, table_files
from unskew.data.sources.npz import array_names, read_array
from unskew.data.sources.raw import Naming
from unskew.data.sources.walking import contents, images_under
from unskew.data.stores import concatenate
from unskew.errors import InputError, UnskewWarning
from unskew.inputs import InputSpec
from unskew.inputs.arrays import check_is_batch, input_of_array, read_inputs
from unskew.inputs.example import ExampleInfo, Levels
from unskew.inputs.files import input_of_files, is_input_name
from unskew.inputs.images.decoding import refuse_unreadable
from unskew.inputs.images.rescaling import rescale, scales_in
from unskew.inputs.images.scale_checks import check_scales
from unskew.inputs.images.scales import UNIT, common_scales
from unskew.names import key_of
from unskew.text import some

_Part = tuple[Examples, list[ExampleInfo]]


def has_labels(source: Any, label: str = "label") -> bool:
    """False for image files, a flat folder of them, .npz files without `y`, and a bare array."""
    if (
        isinstance(source, Federation | Mapping)
        or _names_labels(source, label)
        or (isinstance(source, str) and source in BENCHMARKS)
    ):
        return True
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if path.exists() and (files := npz_files(path)):
            return any("y" in array_names(file) for file in files)
        if path.is_dir() and not table_files(path):
            return any(next(images_under(subfolder), None) for subfolder in contents(path)[0])
        return not is_input_name(path.name)
    if hasattr(source, "shape") or _are_paths(source):
        return False
    if isinstance(source, list):
        return bool(source) and isinstance(source[0], tuple)
    return True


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
    if spec.table:
        return _from_tables(inputs, spec, naming), []
    if _are_paths(inputs) or (is_frame(inputs) and spec.input.suffixes):
        given = [inputs] if is_frame(inputs) else list(map(os.fspath, inputs))
        where = "The data frame" if is_frame(inputs) else some(given, most=1)
        paths, names = zip(*(pair for g in given for pair in _listed(g, spec, naming)), strict=True)
        parts = _from_paths(list(paths), spec)
        if paths != names:
            known = dict(zip(paths, names, strict=True))
            for examples, _ in parts:
                examples.names[:] = [known.get(name, name) for name in examples.names]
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
        message = f"Unreadable images were skipped: {len(problems)}. The first: {problems[0]}"
        warnings.warn(message, UnskewWarning, stacklevel=3)
    examples = parts[0][0] if len(parts) == 1 else concatenate([part for part, _ in parts])
    check_scales({where: (examples.names, infos, spec)})
    readable = np.flatnonzero([not info.problem for info in infos])
    return examples.take(readable), scales_in(infos, spec)


def _are_paths(inputs: Any) -> bool:
    is_filled_list = isinstance(inputs, list | tuple) and len(inputs) > 0
    return is_filled_list and all(isinstance(item, str | os.PathLike) for item in inputs)


def _names_labels(source: Any, label: str) -> bool:
    return is_frame(source) and any(
        key_of(str(c)) in map(key_of, ["label", *label.split(",")]) for c in source.columns
    )


def _from_tables(inputs: Any, spec: InputSpec, naming: Naming) -> Examples:
    from unskew.data.sheets.reading import unlabelled_rows  # Arrow is slow to import

    tables = [inputs] if is_frame(inputs) else []
    for given in inputs if _are_paths(inputs) else ():
        if not (Path(given).exists() and (files := table_files(Path(given)))):
            tables = []
            break
        tables += files
    if not tables:
        raise InputError(
            f"The model takes a table with the columns {some(spec.table_columns)}. Give a data "
            "frame, or a CSV, xlsx or Parquet file that exists."
        )
    return concatenate([unlabelled_rows(table, spec, naming) for table in tables])


def _listed(given: Any, spec: InputSpec, naming: Naming) -> list[tuple[str, str]]:
    """The path of each file, and what the user calls it."""
    if is_frame(given) or (given.lower().endswith(TABLE_SUFFIXES) and Path(given).is_file()):
        from unskew.data.sheets.reading import listed_images

        if not spec.input.suffixes:
            raise _other_kind(given, spec)
        return listed_images(given, spec, naming)
    return [(path, path) for path in _expand(given)]


def _expand(given: str) -> list[str]:
    path = Path(given)
    if not path.exists():
        raise InputError(f"{given} does not exist. Give images, folders of them, or .npz files.")
    if not path.is_dir():
        return [given]
    if found := [*images_under(path), *map(str, npz_files(path))]:
        return found
    raise InputError(f"{given} holds no images. Give JPEG, PNG, TIFF, BMP, WebP or .npz files.")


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
    # A model of vectors has no image size, but images must be read before they can be refused.
    values, infos = read_inputs(
        x, spec if spec.input.has_pixels else replace(spec, shape=(8, 8, 3)), where
    )
    if not len(values):
        raise InputError(f"{where} is empty. Give at least one example.")
    infos = align_columns(values, infos, spec.columns, where)
    if values.shape[1:] != spec.shape:
        raise InputError(
            f"{where} holds {input_of_array(values).describe(values.shape[1:])}, but the model "
            f"takes {spec.input.describe(spec.shape)}. Give it those, one per row."
        )
    names = [f"{prefix}[{row}]" for row in range(len(values))]
    return _without_labels(values, names, spec), rescale(values, infos, spec)


def _from_files(paths: list[str], spec: InputSpec) -> _Part:
    if input_of_files(paths) is not spec.input:
        raise _other_kind(paths[0], spec)
    values, infos = spec.input.read_files(paths, spec)
    if values.shape[1:] != spec.shape and not all(info.problem for info in infos):
        raise _other_kind(paths[0], spec)
    return _without_labels(values, paths, spec), infos


def _other_kind(where: str, spec: InputSpec) -> InputError:
    advice = "Give it those" if spec.input.suffixes else "Give an .npz with `x`"
    return InputError(f"{where}: the model takes {spec.input.describe(spec.shape)}. {advice}.")


def _without_labels(store: Store, names: list[str], spec: InputSpec) -> Examples:
    return Examples(
        spec.input, store, np.arange(len(names)), np.full(len(names), -1), np.array(names, object)
    )
