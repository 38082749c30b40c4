"""A table's features from its dictionary alone, so that sites need not tell of their columns."""

from collections.abc import Iterator
from dataclasses import replace

from unskew.config.data import DataSettings
from unskew.config.dictionary import Entry
from unskew.data.scaling import robust
from unskew.data.sources.raw import Naming
from unskew.inputs import InputSpec
from unskew.inputs.spec import Feature
from unskew.names import code_of, key_of
from unskew.tasks import TASKS


def declared(spec: InputSpec, settings: DataSettings) -> InputSpec | None:
    """None if the dictionary leaves something open.

    A range is a poor scale, so it stands in for quantiles only where those would cost privacy.
    """
    naming, task = Naming.of(settings), TASKS[settings.task]
    if not (dictionary := naming.dictionary):
        return None
    roles = {key_of(name) for names in naming.columns.values() for name in names.split(",")}
    entries = [e for e in dictionary.fields if e.role == "feature" and key_of(e.name) not in roles]
    label = naming.label_entry
    is_private = settings.epsilon is not None
    scaled = [*entries, label] if task.is_standardised else entries
    if not entries or not all(each and _is_settled(each, is_private) for each in scaled):
        return None
    if label and task.is_standardised:
        scale = _number(label, False)
        spec = replace(spec, target=(scale.centre, scale.deviation))
    entries.sort(key=lambda entry: key_of(entry.name))
    table = tuple(feature for each in entries for feature in _features(each, task.has_classes))
    columns = tuple(feature.name for feature in table)
    return replace(spec, shape=(len(table),), columns=columns, table=table, is_declared=True)


def _is_settled(entry: Entry, is_private: bool) -> bool:
    if not entry.is_number:
        return bool(entry.levels)

    return len(set(entry.quantiles)) > 1 or (
        entry.has_range and (is_private or bool(entry.quantiles))
    )


def _features(entry: Entry, ranks: bool) -> Iterator[Feature]:
    if entry.is_number:
        yield _number(entry, ranks)
    for level in sorted(map(code_of, entry.levels)):
        yield Feature(entry.name, True, level, False, 1 / len(entry.levels), 1.0, False)
    if not entry.constraints.required:
        yield Feature(entry.name, not entry.is_number, "", True, 0.0, 1.0, False)


def _number(entry: Entry, ranks: bool) -> Feature:
    low, high = entry.constraints.minimum or 0.0, entry.constraints.maximum or 0.0
    plain = Feature(entry.name, False, "", False, (low + high) / 2, (high - low) / 4, False)
    return robust(plain, entry.quantiles, ranks)
