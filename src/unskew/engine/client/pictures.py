"""From examples to the pictures that a trunk sees, and from its features back to examples."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from unskew.data import Examples
from unskew.inputs import InputSpec
from unskew.inputs.masks import Mask
from unskew.inputs.stacks import Stack, spread
from unskew.metrics import Array

MOST_PICTURES = 64
"""Of one example. Only a mask is predicted on all."""
MOST_MARKED = 40
"""Of those, the ones that a mask marks come first, up to this many."""


def places_in(stack: Stack) -> Array:
    return spread(np.arange(stack.count), MOST_PICTURES)


def on_grid(mask: Mask, classes: Sequence[str], side: int) -> tuple[Array, Array]:
    """The places of the pictures to learn from, and their masks at the model's side."""
    numbers = mask.numbers(classes)
    places, is_marked = np.arange(len(numbers)), numbers.any((1, 2))
    marked = spread(places[is_marked], max(MOST_MARKED, MOST_PICTURES - int(np.sum(~is_marked))))
    places = np.union1d(marked, spread(places[~is_marked], MOST_PICTURES - len(marked)))
    resized = (
        Image.fromarray(numbers[k]).resize((side, side), Image.Resampling.NEAREST) for k in places
    )
    return places, np.stack([np.asarray(each).ravel() for each in resized])


def blocks(
    examples: Examples, places: Sequence[Array], spec: InputSpec, size: int
) -> Iterator[Examples]:
    """The pictures at those places of each example's stack, so many at a time."""
    assert examples.stacks is not None
    held = np.empty((0, *spec.shape), np.uint8)
    for row, (stack, own) in enumerate(zip(examples.stacks, places, strict=True)):
        held = np.concatenate([held, stack.pictures(spec, own)])
        while len(held) >= size or (len(held) and row == len(examples) - 1):
            yield as_examples(held[:size], spec)
            held = held[size:]


def as_examples(pictures: Array, spec: InputSpec) -> Examples:
    rows = np.arange(len(pictures))
    return Examples(spec.input, pictures, rows, rows, rows)


def pooled(examples: Examples, places: Sequence[Array]) -> Examples:
    """The mean of each example's pictures, whose features lie in a row from its own on."""
    parts = zip(examples.rows, places, strict=True)
    means = [examples.store[start + np.arange(len(own))].mean(0) for start, own in parts]
    store = np.array(means or examples.store[examples.rows])
    return replace(examples, store=store, rows=np.arange(len(means)), stacks=None)
