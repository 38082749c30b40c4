"""A client's labelled examples, from arrays or a torch data set."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unskew.data.federation import SPLITS, InputSpec
from unskew.data.images.decoding import ExampleInfo
from unskew.data.names import split_named, tidy
from unskew.data.sources.arrays import join, read_inputs, read_item, stack, to_numpy
from unskew.data.sources.class_names import name_labels
from unskew.data.sources.columns import align_columns, first_columns
from unskew.data.sources.image_folders import warn_of_clipping
from unskew.data.sources.raw import Annotation, RawDataset
from unskew.errors import InputError


def read_arrays(data: Any, spec: InputSpec, where: str, prefix: str) -> RawDataset:
    """One client's `(x, y)` pair or data set, or its mapping from split name to those."""
    if not isinstance(data, Mapping):
        return _read_part(data, spec, where, prefix, split="")
    splits = {key: split_named(str(key), where) for key in data}
    parts = [
        _read_part(data[key], spec, f"{where}, {key}", f"{prefix}/{key}", splits[key])
        for key in sorted(data, key=lambda key: SPLITS.index(splits[key]))
    ]
    parts = [part for part in parts if part.annotations]
    columns = first_columns(parts, spec)
    infos = [i for p in parts for i in align_columns(p.inputs, p.infos, columns, p.where)]
    return RawDataset(
        where,
        [annotation for part in parts for annotation in part.annotations],
        join([part.inputs for part in parts], where),
        infos,
    )


def _read_part(data: Any, spec: InputSpec, where: str, prefix: str, split: str) -> RawDataset:
    if isinstance(data, tuple | list) and len(data) == 2 and not isinstance(data[0], tuple):
        inputs, infos = read_inputs(data[0], spec, where)
        labels = _read_labels(data[1], where, spec.edition)
    else:
        inputs, infos, labels = _read_data_set(data, spec, where)
    if len(labels) != len(inputs):
        raise InputError(
            f"{where}: x has {len(inputs)} rows and y has {len(labels)}. Give one label per row."
        )
    annotations = [Annotation(f"{prefix}[{row}]", label, split) for row, label in enumerate(labels)]
    return RawDataset(where, annotations, inputs, infos)


def _read_data_set(
    data: Any, spec: InputSpec, where: str
) -> tuple[NDArray[Any], list[ExampleInfo], list[str]]:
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
        read.append(read_item(item[0], spec, f"{where}, item {row}"))
        targets.append(to_numpy(item[1], where))
    warn_of_clipping(data, where)
    labels = _read_labels(targets, where, spec.edition)
    return *stack(read, where), name_labels(data, labels, where, spec.edition)


def _read_labels(y: Any, where: str, edition: int) -> list[str]:
    values = to_numpy(y, where)
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1:
        raise InputError(f"{where}: y has shape {values.shape}. {_advice_on_rows(values)}")
    labels = []
    for row, value in enumerate(values.tolist()):
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        elif isinstance(value, bytes):
            value = value.decode(errors="surrogateescape" if edition > 1 else "replace")
        if isinstance(value, float) and np.isfinite(value):
            raise InputError(
                f"{where}: y[{row}] is {value!r}, and regression is not supported yet. Give whole "
                "numbers or class names."
            )
        if not isinstance(value, int | np.integer | str) or not str(value).strip():
            raise InputError(f"{where}: y[{row}] is {value!r}. Give whole numbers or class names.")
        labels.append(tidy(str(value)))
    return labels


def _advice_on_rows(y: NDArray[Any]) -> str:
    if y.ndim == 2 and y.dtype.kind in "buif" and np.isin(y, (0, 1)).all():
        if (y.sum(axis=1) == 1).all():
            return "Give one label per example; for these one-hot rows, that is y.argmax(1)."
        return (
            "Some rows mark several classes or none, and multi-label data is not supported yet. "
            "Train on one column at a time."
        )
    return "Give one label per example. Several targets and masks are not supported yet."
