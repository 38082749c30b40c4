"""A site's labelled examples, from arrays or a torch data set."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from unskew.data.federation import SPLITS
from unskew.data.sources.class_names import name_labels
from unskew.data.sources.image_folders import refuse_clipping
from unskew.data.sources.raw import Annotation, RawDataset
from unskew.errors import InputError
from unskew.inputs import InputSpec
from unskew.inputs.arrays import Read, input_of_array, join, read_inputs, read_item, stack
from unskew.inputs.columns import align_columns, first_columns
from unskew.names import split_named
from unskew.tasks import TASKS
from unskew.tensors import to_numpy


def is_frame(value: Any) -> bool:
    """Of pandas, Polars or Arrow."""
    return hasattr(value, "columns") and len(getattr(value, "shape", ())) == 2


def is_frame_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and is_frame(value[0])


def parts_by_split(data: Any, where: str) -> dict[str, Any]:
    if not isinstance(data, Mapping):
        return {"": data}
    order = sorted(data, key=lambda key: SPLITS.index(split_named(str(key), where)))
    return {str(key): data[key] for key in order}


def frames_in(by_client: Mapping[str, Any]) -> list[Any]:
    """The frames, if all the data is pairs `(frame, y)`."""
    parts = _parts(by_client)
    return [frame for frame, _ in parts] if all(map(is_frame_pair, parts)) else []


def _parts(by_client: Mapping[str, Any]) -> list[Any]:
    return [p for n, d in by_client.items() for p in parts_by_split(d, f"Site {n}").values()]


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
    """One site's `(x, y)` pair or data set, or its mapping from split name to those."""
    if not isinstance(data, Mapping):
        return _read_part(data, spec, where, prefix, split="")
    parts = [
        _read_part(part, spec, f"{where}, {key}", f"{prefix}/{key}", split_named(key, where))
        for key, part in parts_by_split(data, where).items()
    ]
    parts = [part for part in parts if part.annotations]
    columns = first_columns((info for part in parts for info in part.infos), spec)
    infos = [i for p in parts for i in align_columns(p.inputs, p.infos, columns, p.where)]
    inputs = join([part.inputs for part in parts], where)
    annotations = [annotation for part in parts for annotation in part.annotations]
    return RawDataset(where, input_of_array(inputs), annotations, inputs, infos)


def _read_part(data: Any, spec: InputSpec, where: str, prefix: str, split: str) -> RawDataset:
    if isinstance(data, tuple | list) and len(data) == 2 and not isinstance(data[0], tuple):
        inputs, infos = read_inputs(data[0], spec, where)
        labels = read_labels(data[1], len(inputs), where, spec)
    else:
        (inputs, infos), labels = _read_data_set(data, spec, where)
    annotations = [Annotation(f"{prefix}[{row}]", label, split) for row, label in enumerate(labels)]
    return RawDataset(where, input_of_array(inputs), annotations, inputs, infos)


def _read_data_set(data: Any, spec: InputSpec, where: str) -> tuple[Read, list[str]]:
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
    if TASKS[spec.task].is_single_label:
        labels = name_labels(data, labels, where)
    return stack(read, where), labels


def read_labels(y: Any, rows: int, where: str, spec: InputSpec) -> list[str]:
    """As the text that a manifest would hold."""
    labels = TASKS[spec.task].texts_of_array(y, where)
    if len(labels) != rows:
        raise InputError(
            f"{where}: x has {rows} rows and y has {len(labels)}. Give one label per row."
        )
    return labels
