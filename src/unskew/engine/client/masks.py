"""Masks at a site: the slices to train on, and a model's outline of a whole example."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unskew.data import Examples, Store
from unskew.engine.client.inputs import Hardware
from unskew.errors import UnskewError
from unskew.inputs import InputSpec
from unskew.inputs.stacks import Source, Stack
from unskew.metrics import Array
from unskew.metrics.overlap import overlap
from unskew.progress import advance
from unskew.tasks import TASKS
from unskew.tasks.segmentation import Segmentation, class_numbers

AT_ONCE = 8
Model = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Maps(Stack):
    """An example after the trunk. Of a long volume, only some slices' maps are stored."""

    source: Source
    store: Store
    masks: Array
    """On the model's grid, with the rows of `store`."""
    rows: Array
    compute: Callable[[Source, Array], Array]

    @property
    def count(self) -> int:
        return self.source.count

    def pictures(self, spec: InputSpec, places: Array) -> Array:
        is_whole = len(self.rows) == self.count
        return self.store[self.rows[places]] if is_whole else self.compute(self.source, places)


def as_slices(examples: Examples) -> Examples:
    """A row for each stored picture, with its mask as the target."""
    assert examples.stacks is not None
    slices = examples.take(np.arange(len(examples)).repeat([len(s.rows) for s in examples.stacks]))
    rows = np.concatenate([each.rows for each in examples.stacks])
    masks, is_a_run = examples.stacks[0].masks, (np.diff(rows) == 1).all()
    targets = masks[rows[0] : rows[-1] + 1] if is_a_run else masks[rows]  # a run stays on the disk
    return replace(slices, rows=rows, targets=targets, stacks=None, masks=None)


@torch.no_grad()
def outlines(
    model: Model, examples: Examples, spec: InputSpec, hardware: Hardware
) -> Iterator[Array]:
    """Each example's classes as (picture, row, column), on the grid of its own file."""
    assert examples.stacks is not None
    for name, stack in zip(examples.names, examples.stacks, strict=True):
        size = (stack.source if isinstance(stack, Maps) else stack).size
        numbers = np.empty((stack.count, *size), np.uint8)
        for start in range(0, stack.count, AT_ONCE):
            places = np.arange(start, min(start + AT_ONCE, stack.count))
            x = hardware.prepared(examples.input, torch.tensor(stack.pictures(spec, places)))
            if not (logits := model(x).float().movedim(-1, 1)).isfinite().all():
                raise UnskewError(f"The model gives NaN for {name}. Train it with a lower --lr.")
            logits = F.interpolate(logits, size, mode="bilinear", antialias=True)
            numbers[places] = class_numbers(logits.movedim(1, -1)).cpu().numpy()
        yield numbers


def overlaps(
    model: Model, examples: Examples, spec: InputSpec, classes: Sequence[str], hardware: Hardware
) -> Array:
    """What the task scores in place of outputs."""
    assert examples.masks is not None
    found = np.empty((len(examples), 3 * len(classes)))
    for row, numbers in enumerate(outlines(model, examples, spec, hardware)):
        mask = examples.masks[row]
        found[row] = overlap(numbers, mask.numbers(classes), len(classes), mask.source.spacing)
        if not isinstance(examples.stacks[row], Maps):  # type: ignore[index]
            advance("examples", row + 1, len(examples))
    return found


@torch.no_grad()
def validation_overlap(
    candidates: Model, examples: Examples, classes: int, hardware: Hardware
) -> dict[str, Any]:
    """Each candidate's Dice and loss, on the model's own grid, which is quicker."""
    task, found, losses = TASKS[Segmentation.name], [], []
    for row in range(len(examples)):
        slices, said = as_slices(examples.take(slice(row, row + 1))), []
        for start in range(0, len(slices), AT_ONCE):
            part = slices.take(slice(start, start + AT_ONCE))
            logits, truth = candidates(hardware.network_input(part)), torch.tensor(part.truth)
            losses.append([float(task.loss(each.cpu(), truth, torch.ones(1))) for each in logits])
            said.append(class_numbers(logits).flatten(2).cpu().numpy())
        found.append([overlap(each, slices.truth, classes) for each in np.concatenate(said, 1)])
    dice = [task.score("dice", each, each, each) for each in np.swapaxes(found, 0, 1)]
    return {"count": len(examples), "metric": dice, "loss": np.mean(losses, 0).tolist()}
