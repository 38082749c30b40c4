"""Data sets in which every image is labelled with the factors that generated it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unskew.config.data import DataSettings
from unskew.data.benchmarks.partition import federate, partition
from unskew.data.federation import Examples, Federation
from unskew.data.identities import identities_of_pixels
from unskew.inputs import InputSpec
from unskew.inputs.example import Indices
from unskew.inputs.images.formats import Pixels, resize_all

DEFAULT_EXAMPLES_PER_CLIENT = 500


@dataclass(frozen=True)
class FactorData:
    name: str
    classes: Sequence[str]
    labels: Indices
    factors: Mapping[str, Indices]
    slabs: Iterable[Pixels]
    """All the images in order, a few at a time. They are read only once the request is sound."""

    def federation(
        self, skew: str, settings: DataSettings, spec: InputSpec, clients: int | None = None
    ) -> Federation:
        """Sites skewed by one factor: by default one site for each of its values."""
        factor = self.factors[skew]
        parts = partition(
            self.labels,
            settings,
            clients=settings.clients or clients or len(np.unique(factor)),
            factor=factor,
            default_examples=DEFAULT_EXAMPLES_PER_CLIENT,
        )
        wanted = np.sort(np.concatenate([part.rows for part in parts]))
        images, identities = _select(self.slabs, wanted, spec)

        def examples(rows: Indices) -> Examples:
            names = np.array([f"{self.name.split()[0]}[{row}]" for row in rows], object)
            at = wanted.searchsorted(rows)
            labels, attributes = self.labels[rows], factor[rows]
            return Examples(spec.input, images, at, labels, names, attributes, identities[at])

        members = [part.client(examples(part.rows)) for part in parts]
        return federate(members, self.classes, spec, self.name, skew.replace("-", " "))


def _select(
    slabs: Iterable[Pixels], wanted: Indices, spec: InputSpec
) -> tuple[Pixels, NDArray[Any]]:
    """The wanted images, resized, and their identities."""
    identities = np.empty(len(wanted), object)
    images = np.empty((len(wanted), *spec.shape), np.uint8)
    start = 0
    for slab in slabs:
        first, last = wanted.searchsorted([start, start + len(slab)])
        chosen = slab[wanted[first:last] - start]
        images[first:last] = resize_all(chosen, spec)
        identities[first:last] = identities_of_pixels(chosen)
        start += len(slab)
    return images, identities
