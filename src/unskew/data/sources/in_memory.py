"""A client's labelled examples, from arrays or a torch data set."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unskew.data.federation import SPLITS, InputSpec
from unskew.data.sources.class_names import name_labels
from unskew.data.sources.columns import align_columns, first_columns
from unskew.data.sources.image_folders import refuse_clipping
from unskew.data.sources.raw import Annotation, RawDataset
from unskew.data.targets import joined_labels
from unskew.errors import InputError
from unskew.inputs.arrays import join, read_inputs, read_item, stack, to_numpy
from unskew.inputs.images.decoding import ExampleInfo
from unskew.names import split_named, tidy
from unskew.objectives import SEPARATOR


def is_frame(value: Any) -> bool:
    """Of pandas, Polars or Arrow."""
    return hasattr(value, "columns") and len(getattr(value, "shape", ())) == 2


def parts_by_split(data: Any, where: str) -> dict[str, Any]:
    if not isinstance(data, Mapping):
        return {"": data}
    order = sorted(data, key=lambda key: SPLITS.index(split_named(str(key), where)))
    return {str(key): data[key] for key in order}


def frames_in(by_client: Mapping[str, Any]) -> list[Any]:
    """The frames, if all the data is pairs `(frame, y)`."""
    parts = _parts(by_client)
    frames = [p[0] for p in parts if isinstance(p, tuple | list) and len(p) == 2 and is_frame(p[0])]
    return frames if len(frames) == len(parts) else []


def _parts(by_client: Mapping[str, Any]) -> list[Any]:
    return [p for n, d in by_client.items() for p in parts_by_split(d, f"Client {n}").values()]


def are_tables(by_client: Mapping[str, Any], is_asked_for: bool) -> bool:
    """Frames of plain numbers beside `y` are taken as they are, like arrays."""
    if any(map(is_frame, _parts(by_client))):
        return True
    if not (frames := frames_in(by_client)):
        return False
    headers = [frozenset(map(str, frame.columns)) for frame in frames]
    lacks_columns = len(set(headers)) > 1 and bool(frozenset.intersection(*headers))
    arrays = map(np.asarray, frames)
    is_raw = any(x.dtype.kind not in "buif" or np.isnan(x).any() for x in arrays)
    return is_asked_for or lacks_columns or is_raw


def read_arrays(data: Any, spec: InputSpec, where: str, prefix: str) -> RawDataset:
    """One client's `(x, y)` pair or data set, or its mapping from split name to those."""
    if not isinstance(data, Mapping):
        return _read_part(data, spec, where, prefix, split="")
    parts = [
        _read_part(part, spec, f"{where}, {key}", f"{prefix}/{key}", split_named(key, where))
        for key, part in parts_by_split(data, where).items()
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
        labels = read_labels(data[1], len(inputs), where, spec)
    else:
        inputs, infos, labels = _read_data_set(data, spec, where)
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
    refuse_clipping(data, where)
    labels = read_labels(targets, len(read), where, spec)
    if spec.task == "classification":
        labels = name_labels(data, labels, where, spec.edition)
    return *stack(read, where), labels


def read_labels(y: Any, rows: int, where: str, spec: InputSpec) -> list[str]:
    """As the text that a manifest would hold."""
    if spec.task == "multi-label":
        labels = _several_labels(y, where)
    elif spec.task == "regression":
        values = to_numpy(y, where)
        if values.ndim == 0 or values.size != len(values):
            raise InputError(f"{where}: y has shape {values.shape}. Give one number per example.")
        labels = list(map(str, values.ravel().tolist()))
    else:
        labels = _class_labels(y, where, spec.edition)
    if len(labels) != rows:
        raise InputError(
            f"{where}: x has {rows} rows and y has {len(labels)}. Give one label per row."
        )
    return labels


def _several_labels(y: Any, where: str) -> list[str]:
    """From a column of 0 and 1 per class, or from each example's names."""
    rows = [] if is_frame(y) or np.isscalar(y) else list(y)
    groups = [[row] if isinstance(row, str) else row for row in rows]
    if rows and all(
        isinstance(g, list | tuple | set) and {*map(type, g)} <= {str, np.str_} for g in groups
    ):
        return [SEPARATOR.join(sorted(names)) for names in groups]
    values = to_numpy(y, where)
    if values.ndim != 2:
        raise InputError(
            f"{where}: y has shape {values.shape}. Give a column of 0 and 1 for each class, or a "
            "list of names for each example."
        )
    names = map(str, y.columns if is_frame(y) else range(values.shape[1]))
    marks = dict(zip(names, values.T, strict=True))
    return list(joined_labels(marks, lambda row: f"{where}, y[{row}]"))


def _class_labels(y: Any, where: str, edition: int) -> list[str]:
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
                f"{where}: y[{row}] is {value!r}. Give whole numbers or class names, or for "
                "regression pass --task regression."
            )
        if not isinstance(value, int | np.integer | str) or not str(value).strip():
            raise InputError(f"{where}: y[{row}] is {value!r}. Give whole numbers or class names.")
        labels.append(tidy(str(value)))
    return labels


def _advice_on_rows(y: NDArray[Any]) -> str:
    if y.ndim == 2 and y.dtype.kind in "buif" and np.isin(y, (0, 1)).all():
        if (y.sum(axis=1) == 1).all():
            return "Give one label per example; for these one-hot rows, that is y.argmax(1)."
        return "Some rows mark several classes or none. For that, pass --task multi-label."
    return "Give one label per example. Several targets and masks are not supported yet."
