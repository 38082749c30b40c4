"""Arrays and torch data sets, checked and brought to the form that a model takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from unskew.data.decoding import Facts, digest
from unskew.data.federation import SPLITS, InputSpec
from unskew.data.holding import Entry, Holding
from unskew.data.images import Pixels, resize_all, to_pixels
from unskew.data.names import split_named, tidy
from unskew.errors import InputError

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def hold_arrays(data: Any, spec: InputSpec, where: str, prefix: str) -> Holding:
    """One client's `(x, y)` pair or data set, or its mapping from split name to those."""
    if not isinstance(data, Mapping):
        return _hold_part(data, spec, where, prefix, split="")
    splits = {key: split_named(str(key), where) for key in data}
    parts = [
        _hold_part(data[key], spec, f"{where}, {key}", f"{prefix}/{key}", splits[key])
        for key in sorted(data, key=lambda key: SPLITS.index(splits[key]))
    ]
    parts = [part for part in parts if part.entries]
    return Holding(
        where,
        [entry for part in parts for entry in part.entries],
        _join([part.inputs for part in parts], where),
        [fact for part in parts for fact in part.facts],
    )


def read_inputs(x: Any, spec: InputSpec, where: str) -> tuple[NDArray[Any], list[Facts]]:
    """Images become uint8 in the spec's shape. Vectors become float32, whatever the spec."""
    if isinstance(x, list | tuple) and x and (isinstance(x[0], Image.Image) or np.ndim(x[0]) > 1):
        return _stack(
            [_read_item(item, spec, f"{where}, item {i}") for i, item in enumerate(x)], where
        )
    values = _to_numpy(x, where)
    if values.dtype.kind not in "buif" or values.ndim == 0 or 0 in values.shape[1:]:
        raise InputError(
            f"{where}: x has type {values.dtype} and shape {values.shape}. Give numbers, with one "
            "row per example."
        )
    if values.ndim <= 2:
        with np.errstate(over="ignore"):
            vectors = (values[:, None] if values.ndim == 1 else values).astype(np.float32)
        _refuse_non_finite(vectors, where)
        return vectors, _describe(vectors, str(vectors.shape[1]), "vector")
    _refuse_non_finite(values, where)
    images = _to_eight_bits(_channels_last(values, where), where)
    _, height, width, channels = images.shape
    facts = _describe(images, f"{width}x{height}", _MODES[channels])
    return resize_all(images[..., 0] if channels == 1 else images, spec), facts


def _hold_part(data: Any, spec: InputSpec, where: str, prefix: str, split: str) -> Holding:
    if isinstance(data, tuple | list) and len(data) == 2 and not isinstance(data[0], tuple):
        inputs, facts = read_inputs(data[0], spec, where)
        labels = _read_labels(data[1], where)
    else:
        inputs, facts, labels = _read_data_set(data, spec, where)
    if len(labels) != len(inputs):
        raise InputError(
            f"{where}: x has {len(inputs)} rows and y has {len(labels)}. Give one label per row."
        )
    entries = [Entry(f"{prefix}[{row}]", label, split) for row, label in enumerate(labels)]
    return Holding(where, entries, inputs, facts)


def _read_data_set(
    data: Any, spec: InputSpec, where: str
) -> tuple[NDArray[Any], list[Facts], list[str]]:
    if hasattr(data, "batch_sampler"):
        raise InputError(f"{where} is a DataLoader. Give its `.dataset`.")
    if hasattr(data, "__iter__") and not isinstance(data, str | bytes):
        items = iter(data)
    elif hasattr(data, "__len__") and not isinstance(data, str | bytes):
        items = (data[row] for row in range(len(data)))
    else:
        raise InputError(f"{where} is a {type(data).__name__}. Give (x, y) arrays or a data set.")
    read, targets = [], []
    for row, item in enumerate(items):
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise InputError(f"{where}: item {row} has no label. Give (x, y) pairs.")
        read.append(_read_item(item[0], spec, f"{where}, item {row}"))
        targets.append(_to_numpy(item[1], where))
    labels = _read_labels(targets, where)
    while not hasattr(data, "classes") and hasattr(data, "dataset"):  # a Subset
        data = data.dataset
    # An ImageFolder numbers only the classes that it has, so numbers would differ by client.
    names = {str(index): tidy(str(name)) for index, name in enumerate(getattr(data, "classes", ()))}
    return *_stack(read, where), [names.get(label, label) for label in labels]


def _read_item(item: Any, spec: InputSpec, where: str) -> tuple[NDArray[Any], list[Facts]]:
    if isinstance(item, Image.Image):
        facts = Facts(digest(item.tobytes()), f"{item.width}x{item.height}", item.mode)
        return to_pixels(item, spec)[None], [facts]
    return read_inputs(_to_numpy(item, where)[None], spec, where)


def _stack(
    read: list[tuple[NDArray[Any], list[Facts]]], where: str
) -> tuple[NDArray[Any], list[Facts]]:
    return _join([inputs for inputs, _ in read], where), [facts for _, (facts,) in read]


def _join(parts: list[NDArray[Any]], where: str) -> NDArray[Any]:
    if len(shapes := {part.shape[1:] for part in parts}) > 1:
        raise InputError(f"{where} mixes inputs of shapes {sorted(shapes)}. Give them one shape.")
    return np.concatenate(parts) if parts else np.empty(0)


def _read_labels(y: Any, where: str) -> list[str]:
    values = _to_numpy(y, where)
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1:
        raise InputError(
            f"{where}: y has shape {values.shape}. Give one label per example; for one-hot rows, "
            "that is y.argmax(1)."
        )
    labels = []
    for row, value in enumerate(values.tolist()):
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        elif isinstance(value, bytes):
            value = value.decode(errors="replace")
        if not isinstance(value, int | np.integer | str) or not str(value).strip():
            raise InputError(f"{where}: y[{row}] is {value!r}. Give whole numbers or class names.")
        labels.append(tidy(str(value)))
    return labels


def _to_numpy(values: Any, where: str) -> NDArray[Any]:
    if hasattr(values, "detach"):  # a torch tensor, wherever it lies
        values = values.detach().cpu()
        return np.asarray((values.float() if values.is_floating_point() else values).numpy())
    try:
        return np.asarray(values)
    except ValueError:
        raise InputError(f"{where} has rows of different lengths. Give them one shape.") from None


def _refuse_non_finite(values: NDArray[Any], where: str) -> None:
    if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        row = np.unravel_index(finite.argmin(), finite.shape)[0]
        raise InputError(f"{where}: x[{row}] holds NaN or infinity. Fill it in, or drop that row.")


def _channels_last(images: NDArray[Any], where: str) -> NDArray[Any]:
    if images.ndim == 3:
        return images[..., None]
    if images.ndim == 4 and images.shape[3] in _MODES:
        return images
    if images.ndim == 4 and images.shape[1] in _MODES:
        return images.transpose(0, 2, 3, 1)
    raise InputError(
        f"{where}: x has shape {images.shape}, and 3-D data is not supported yet. Give 2-D slices "
        "as (N, H, W), (N, H, W, C) or (N, C, H, W), with 1, 3 or 4 channels."
    )


def _to_eight_bits(images: NDArray[Any], where: str) -> Pixels:
    if images.dtype == np.uint8 or not len(images):
        return np.ascontiguousarray(images, np.uint8)
    low, high = float(images.min()), float(images.max())
    if images.dtype.kind == "u" and images.dtype.itemsize == 2:
        scale = 1 / 257
    elif images.dtype.kind in "bf" and low >= -1e-3 and high <= 1 + 1e-3:
        scale = 255
    elif low >= 0 and high <= 255:
        scale = 1
    else:
        raise InputError(
            f"{where}: pixel values run from {low:g} to {high:g}. Give them unnormalised: from 0 "
            "to 1, from 0 to 255, or as uint16."
        )
    return np.ascontiguousarray((images.astype(np.float32) * scale).round(), np.uint8)


def _describe(rows: NDArray[Any], size: str, mode: str) -> list[Facts]:
    return [Facts(digest(row.tobytes()), size, mode) for row in rows]
