"""The names behind the numbers that a torch data set yields, however it is wrapped or joined.

An ImageFolder numbers only the classes that it has, so numbers alone would differ by site.
"""

from collections.abc import Iterable, Mapping, Sized
from typing import Any, NamedTuple

from unskew.errors import InputError
from unskew.names import tidy, warn
from unskew.text import some


class _Origin(NamedTuple):
    """What the data set that holds an example knows of it."""

    names: Mapping[str, str]
    """By number. Empty where it has none."""
    number: str | None = None
    """The example's, before any transform."""
    is_guess: bool = False


def name_labels(data: Any, labels: list[str], where: str) -> list[str]:
    if not all(label.lstrip("-").isdigit() for label in labels):
        return labels
    origins = _origins(data, len(labels), where, frozenset())
    if not any(origin.names for origin in origins):
        return labels
    if not all(origin.names for origin in origins):
        raise InputError(
            f"{where} joins data sets that name their classes with others that only number them. "
            "Give each a `classes` list, or yield the names as labels."
        )
    rows = list(zip(origins, labels, strict=True))
    numbers = [origin.number or label for origin, label in rows]
    if odd := [n for origin, n in zip(origins, numbers, strict=True) if n not in origin.names]:
        if all(label in origin.names.values() for origin, label in rows):
            return labels  # its classes are the very numbers, such as [3, 5]
        raise InputError(
            f"{where} yields the label {odd[0]}, which its classes do not name. Correct its "
            "`classes` or `class_to_idx`, or yield the names as labels."
        )
    named = [origin.names[n] for origin, n in zip(origins, numbers, strict=True)]
    pairs = sorted(set(zip(labels, named, strict=True)))
    reading = some([f"{label} is {name}" for label, name in pairs])
    if numbers != labels:
        if not len(pairs) == len(set(labels)) == len(set(named)):
            warn(f"{where} regroups its classes, so the numbers that it yields are its labels.")
            return labels
        warn(f"{where} renumbers its classes. They keep their names, so {reading}.")
    elif any(origin.is_guess for origin in origins):
        warn(
            f"{where} may renumber its classes, which cannot be checked. It is read so that "
            f"{reading}. If that is wrong, yield the names as labels."
        )
    distinct = {id(origin.names): origin.names for origin in origins}.values()
    if any(len(set(names.values())) < len(names) for names in distinct):
        warn(f"{where} gives several classes one name, so they are read as one: {reading}.")
    return named


def _origins(data: Any, count: int, where: str, above: frozenset[int]) -> list[_Origin]:
    """One for each of the `count` examples of `data`."""
    if names := _own_names(data):
        if (numbers := _own_numbers(data, count)) is not None:
            return [_Origin(names, number) for number in numbers]
        return [_Origin(names, None, getattr(data, "target_transform", None) is not None)] * count
    above |= {id(data)}
    inner = [
        origin
        for part in parts_of(data)
        if id(part) not in above
        for origin in _origins(part, len(part), where, above)
    ]
    if not any(origin.names for origin in inner):
        return [_Origin({})] * count
    indices = getattr(data, "indices", None)
    if isinstance(indices, Iterable) and len(rows := list(map(int, indices))) == count:
        return [inner[row] for row in rows]
    is_torchs = type(data).__module__.startswith("torch.")
    if len(inner) == count and (is_torchs or _is_in_order(data, inner)):
        return inner
    if any(origin.names != inner[0].names for origin in inner):
        raise InputError(
            f"{where} draws on data sets that number their classes differently. Join them with "
            "ConcatDataset, or yield the names as labels."
        )
    return [_Origin(inner[0].names, None, is_guess=True)] * count


def _is_in_order(wrapper: Any, inner: list[_Origin]) -> bool:
    """A wrapper of the user's may shuffle. In order, each stored number gives just one label."""
    items = (
        wrapper if isinstance(wrapper, Iterable) else map(wrapper.__getitem__, range(len(inner)))
    )
    pairs = {
        (id(origin.names), origin.number, str(item[1]))
        for origin, item in zip(inner, items, strict=False)
        if origin.number is not None and isinstance(item, tuple | list)
    }
    return len(pairs) == len({pair[:2] for pair in pairs})


def parts_of(data: Any) -> list[Any]:
    """The data sets among an object's attributes."""
    from torch.utils.data import Dataset

    def is_data_set(value: Any) -> bool:
        return isinstance(value, Sized) and (isinstance(value, Dataset) or bool(_own_names(value)))

    parts = []
    for value in getattr(data, "__dict__", {}).values():
        if is_data_set(value):
            parts.append(value)
        elif isinstance(value, list | tuple | dict):
            parts += filter(is_data_set, value.values() if isinstance(value, dict) else value)
    return parts


def _own_names(data: Any) -> dict[str, str]:
    classes, indices = getattr(data, "classes", None), getattr(data, "class_to_idx", None)
    if isinstance(indices, Mapping) and not _is_renamed(data):
        names: dict[str, list[str]] = {}
        for name, number in indices.items():
            names.setdefault(str(int(number)), []).append(tidy(str(name)))
        return {number: "+".join(merged) for number, merged in names.items()}
    listed = classes if isinstance(classes, Iterable) else ()
    return {str(number): tidy(str(name)) for number, name in enumerate(listed)}


def _is_renamed(data: Any) -> bool:
    """Whether the user set `classes` anew, which then names what the data set yields."""
    classes, indices = getattr(data, "classes", None), getattr(data, "class_to_idx", None)
    is_both = isinstance(classes, list | tuple) and isinstance(indices, Mapping)
    return is_both and not set(map(str, classes or ())) <= set(map(str, indices or ()))


def _own_numbers(data: Any, count: int) -> list[str] | None:
    if _is_renamed(data):
        return None
    try:
        samples = getattr(data, "samples", None)  # an ImageFolder reads these, and not `targets`
        stored = data.targets if samples is None else [number for _, number in samples]
        return [str(int(number)) for number in stored] if len(stored) == count else None
    except (AttributeError, TypeError, ValueError):
        return None
