"""A first dictionary for a table. It goes to every site, so it holds nothing of a few patients."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from unskew.config.dictionary import Dictionary
from unskew.data import Federation
from unskew.data.disagreements import disagreements
from unskew.data.floors import rare_classes
from unskew.data.identities import group_numbers
from unskew.data.quantiles import blocks_of, pooled_quantiles
from unskew.data.scaling import sums_by_site
from unskew.data.sources.raw import NONE, Datasets, Naming
from unskew.errors import InputError
from unskew.inputs.spec import Feature
from unskew.inputs.tables.ranks import lone_value, plausible
from unskew.names import key_of, spoken
from unskew.privacy.floor import FEWEST_PATIENTS
from unskew.tasks import TASKS


def draft_dictionary(federation: Federation, datasets: Datasets, naming: Naming) -> dict[str, Any]:
    if not federation.spec.table:
        raise InputError("A dictionary describes a table of features, and this source is none.")
    fields = {key_of(field["name"]): field for field in _with_roles(federation, datasets, naming)}
    disputed = disagreements(sums_by_site(federation), naming.settled)
    for column in federation.spec.table_columns:
        features = [each for each in federation.spec.table if each.column == column]
        field = {"name": column} | _described(features, datasets)
        if key_of(column) in disputed:  # to describe it as it is would settle it
            field = {key: field[key] for key in ("name", "type") if key in field}
            field["description"] = "The sites disagree on this column."
        fields[key_of(column)] = field

    held = [f.column for each in datasets.values() for f in each.fields or ()]
    for name in (*naming.ignored, *(n for each in datasets.values() for n in each.unused), *held):
        fields.setdefault(key_of(name), {"name": name, "role": "ignore"})
    draft = {"fields": list(fields.values()), "missingValues": [""]}
    return _under(naming.dictionary, fields) if naming.dictionary else draft


def _under(given: Dictionary, drafted: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """What it states stays, and its quantiles are renewed."""
    stated = given.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    for field in stated["fields"]:
        new = drafted.pop(key_of(field["name"]), {})
        field |= {key: new[key] for key in ("role", "quantiles") if key in new}
    return stated | {"fields": [*stated["fields"], *drafted.values()]}


def _with_roles(
    federation: Federation, datasets: Datasets, naming: Naming
) -> Iterator[dict[str, Any]]:
    task, columns = TASKS[naming.task], {"label": naming.label} | naming.columns
    for each in datasets.values():
        if any(clue.name == each.grouped_by and clue.kind == "column" for clue in each.clues):
            columns.setdefault("group", each.grouped_by)
    for role, name in (each for each in columns.items() if each[1] != NONE):
        field: dict[str, Any] = {"name": name, "role": spoken(role)}
        if role == "label" and task.label_roles:
            parts = zip(name.split(","), task.label_roles, strict=True)
            yield from ({"name": each, "role": part} for each, part in parts)
        elif role == "label" and task.is_multi_label and "," in name:
            yield from (field | {"name": each, "type": "boolean"} for each in name.split(","))
        elif role == "label" and task.is_single_label:
            train = [client.train for client in federation.clients.values()]
            rare = rare_classes(train, task, len(federation.classes), FEWEST_PATIENTS)
            named = [name for place, name in enumerate(federation.classes) if place not in rare]
            yield field | {"commonValues" if len(rare) else "categories": named}
        elif role == "label" and not task.has_classes:
            train = [client.train for client in federation.clients.values()]
            blocks = [
                (blocks_of(e.truth[:, 0], group_numbers(e), FEWEST_PATIENTS), len(e)) for e in train
            ]
            yield field | {"type": "number"} | _scale(pooled_quantiles(blocks), False)
        else:
            yield field


def _described(features: list[Feature], datasets: Datasets) -> dict[str, Any]:
    key, held = key_of(features[0].column), []
    for each in datasets.values():
        held += [(f, v) for f, v in (each.cells.filled() if each.cells else ()) if f.key[0] == key]
    if number := next((f for f in features if not (f.is_text or f.marks_gap)), None):
        values = np.concatenate([values for field, values in held if field.levels is None])
        code = lone_value(values)
        if code is not None and np.count_nonzero(values == code) >= FEWEST_PATIENTS:
            return {"type": "number", "unit": "", "description": f"Does {code:g} mean unknown?"}
        return {"type": "number", "unit": ""} | _scale(number.quantiles, values.min() >= 0)
    levels = [feature.level for feature in features if feature.level]
    is_whole = {level for field, _ in held for level in field.levels or ()} <= set(levels)
    if not levels:
        return {"role": "ignore"}
    return {"type": "string", "categories" if is_whole else "commonValues": levels}


def _scale(quantiles: tuple[float, ...], is_positive: bool) -> dict[str, Any]:
    """The range is wide, so that it refuses only slips, codes and other units."""
    if len(set(quantiles)) < 2:
        return {}
    low, high = plausible(quantiles)
    step = 10 ** math.floor(math.log10(high - low) - 1)
    low, high = step * math.floor(low / step), step * math.ceil(high / step)
    limits = {
        "minimum": float(f"{max(low, 0) if is_positive else low:.9g}"),
        "maximum": float(f"{high:.9g}"),
    }
    return {"constraints": limits, "quantiles": [float(f"{value:.6g}") for value in quantiles]}
