"""The few sites and examples that diagnostics look at, so that their cost is bounded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np

from unskew.data import Examples, Federation, concatenate
from unskew.inputs.example import Indices
from unskew.randomness import generator

MOST_CLIENTS = 10
MOST_CLASSES = 20
HELD_OUT_EXAMPLES = 500

T = TypeVar("T")


def spread(items: Sequence[T], most: int) -> list[T]:
    """At most `most` items, evenly spaced."""
    count = min(most, len(items))
    return [items[place * len(items) // count] for place in range(count)]


def draw(examples: Examples, most: int) -> Examples:
    """The same random examples for every method and seed."""
    return examples.take(generator(0, "diagnostics").permutation(len(examples))[:most])


@dataclass(frozen=True)
class HeldOutSample:
    """Validation examples of a few sites. Diagnostics lead to advice, so test data stays out."""

    clients: list[str]
    examples: Examples
    owners: Indices
    """For each example, its site's place in `clients`."""
    classes: Indices
    """The commonest classes: a few hundred examples cannot cover hundreds of them."""

    @classmethod
    def of(cls, federation: Federation) -> Self | None:
        held = {name: client.validation for name, client in federation.clients.items()}
        counts = np.bincount(np.concatenate([each.labels for each in held.values()]))
        classes = np.argsort(-counts, kind="stable")[:MOST_CLASSES]
        held = {name: of_classes(each, classes) for name, each in held.items()}
        clients = spread([name for name in held if len(held[name])], MOST_CLIENTS)
        if not clients:
            return None
        parts = [draw(held[name], HELD_OUT_EXAMPLES // len(clients)) for name in clients]
        joined = concatenate(parts)
        # Every model reads them, so they are decoded once.
        examples = replace(joined, store=joined.inputs(), rows=np.arange(len(joined)), columns=None)
        owners = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        return cls(clients, examples, owners, classes)

    def rows(self, client: str) -> Indices:
        return np.flatnonzero(self.owners == self.clients.index(client))


def of_classes(examples: Examples, classes: Indices) -> Examples:
    return examples.take(np.flatnonzero(np.isin(examples.labels, classes)))
