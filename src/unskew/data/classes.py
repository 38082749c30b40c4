"""The list of classes that a user's labels make."""

from collections.abc import Mapping, Sequence

from unskew.data.names import order_classes, refuse_case_twins
from unskew.data.raw import RawDataset


def settle_classes(
    datasets: Mapping[str, RawDataset], known: Sequence[str] | None
) -> tuple[str, ...]:
    """The `known` classes of a trained model, or else those that the data holds."""
    if known is not None:
        return tuple(known)
    places: dict[str, str] = {}
    for dataset in datasets.values():
        for row in dataset.readable:
            places.setdefault(dataset.annotations[row].label, dataset.annotations[row].name)
    refuse_case_twins(places, "classes")
    return order_classes(places)
