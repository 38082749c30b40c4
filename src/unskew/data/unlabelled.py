"""Inputs without labels, for prediction and for adapting statistics."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from unskew.data.benchmarks import BENCHMARKS
from unskew.data.federation import Examples, Federation, InputSpec, Store
from unskew.data.sources.columns import align_columns
from unskew.data.sources.in_memory import is_frame
from unskew.data.sources.kinds import TABLE_SUFFIXES, npz_files, table_files
from unskew.data.sources.npz import array_names, read_array
from unskew.data.sources.raw import Naming
from unskew.data.sources.walking import contents, images_under
from unskew.data.stores import concatenate
from unskew.errors import InputError, UnskewWarning
from unskew.inputs.arrays import read_inputs
from unskew.inputs.images.cache import cached_images
from unskew.inputs.images.decoding import ExampleInfo, decode_files, refuse_unreadable
from unskew.inputs.images.formats import is_image_name, refuse_unsupported
from unskew.inputs.images.rescaling import rescale, scales_in
from unskew.inputs.images.scale_checks import check_scales
from unskew.inputs.images.scales import UNIT, Levels, common_scales
from unskew.names import key_of
from unskew.text import some

_MOST_BYTES_IN_MEMORY = 256 << 20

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
        return not is_image_name(path.name)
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
    if _are_paths(inputs) or (is_frame(inputs) and spec.is_image):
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
        _check_is_batch(inputs, spec)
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


def _check_is_batch(inputs: Any, spec: InputSpec) -> None:
    """The pixel rows or the channels of one image would pass for several grey images."""
    shape = list(getattr(inputs, "shape", ()))
    is_stack = spec.is_image and len(shape) == 3
    if isinstance(inputs, Image.Image) or (is_stack and shape[-1] in (1, 3, 4)):
        raise InputError(
            "This is a single image. Give its path, or an array with an image per row, "
            "such as numpy.asarray(image)[None]."
        )
    if is_stack and shape[0] == 3 and hasattr(inputs, "detach"):
        raise InputError(
            f"The tensor of shape {tuple(shape)} may be one colour image or three grey ones. Give "
            "x[None] for the first, or x[:, None] for the second."
        )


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

        if not spec.is_image:
            raise InputError(
                f"{given}: the model takes {_kind(spec.shape)}. Give an .npz with `x`."
            )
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
                parts.append(_from_images(list(group), spec))
        return parts

    parts = read(spec)
    infos = [info for _, part_infos in parts for info in part_infos if info.extent]
    if spec.edition > 1 and len(parts) > 1 and not spec.scales:  # each found a scale by itself
        common = common_scales([info.extent for info in infos if info.extent])
        if common != [info.scale for info in infos]:
            return read(replace(spec, scales=tuple(("", s) for s in sorted(set(common) - {UNIT}))))
    return parts


def _from_array(x: Any, spec: InputSpec, where: str, prefix: str) -> _Part:
    # A model of vectors has no image size, but images must be read before they can be refused.
    values, infos = read_inputs(x, spec if spec.is_image else replace(spec, shape=(8, 8, 3)), where)
    if not len(values):
        raise InputError(f"{where} is empty. Give at least one example.")
    infos = align_columns(values, infos, spec.columns, where)
    if values.shape[1:] != spec.shape:
        raise InputError(
            f"{where} holds {_kind(values.shape[1:])}, but the model takes {_kind(spec.shape)}. "
            "Give it those, one per row."
        )
    names = [f"{prefix}[{row}]" for row in range(len(values))]
    return _without_labels(values, names), rescale(values, infos, spec)


def _from_images(paths: list[str], spec: InputSpec) -> _Part:
    if not spec.is_image:
        raise InputError(f"{paths[0]}: the model takes {_kind(spec.shape)}. Give an .npz with `x`.")
    for path in paths:
        refuse_unsupported(path)
    if len(paths) * np.prod(spec.shape) > _MOST_BYTES_IN_MEMORY:
        pixels, infos = cached_images(f"unlabelled {Path(paths[0]).resolve().parent}", paths, spec)
    else:
        batches = list(decode_files(paths, spec))
        pixels = np.concatenate([batch for batch, _ in batches])
        infos = rescale(pixels, [info for _, some_infos in batches for info in some_infos], spec)
    return _without_labels(pixels, paths), infos


def _without_labels(store: Store, names: list[str]) -> Examples:
    return Examples(store, np.arange(len(names)), np.full(len(names), -1), np.array(names, object))


def _kind(shape: tuple[int, ...]) -> str:
    return "images" if len(shape) == 3 else f"vectors of {shape[0]} features"
