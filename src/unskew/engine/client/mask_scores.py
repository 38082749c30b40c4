"""The end of a site's run on masks: its model is scored, and leaves its records."""

from collections.abc import Sequence
from itertools import combinations
from math import isqrt
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from unskew.data import Examples, Federation, group_numbers
from unskew.engine.client.appraisal import appraisal
from unskew.engine.client.inputs import Hardware
from unskew.engine.client.masks import Model, as_slices, outlines, overlaps
from unskew.errors import InputError
from unskew.evaluation.estimate import TEST, estimate
from unskew.evaluation.rule import Rule
from unskew.evaluation.structures import by_structure
from unskew.inputs import InputSpec
from unskew.inputs.stacks import spread
from unskew.metrics import Array
from unskew.metrics.overlap import overlap, rim_of
from unskew.runs.answers_file import write_answers, write_overlays
from unskew.runs.records import write_client_records
from unskew.tasks.segmentation import Segmentation, class_numbers

MOST_SAMPLED = 200
"""Pictures, which come from whole examples."""
SHARES = (0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 1.1)
"""Of the masks that mark a pixel, for a constant answer to mark it. The last leaves it empty."""
OVERLAYS, OVERLAY_SIDE = 4, 160
TRUE, PREDICTED = (0, 230, 80), (0, 200, 255)


def score_masks(
    model: Model, name: str, federation: Federation, folder: Path, hardware: Hardware
) -> tuple[dict[str, Any], Array]:
    """Returns the scores, and each test example's overlap."""
    client, classes, rule = federation.clients[name], federation.classes, Rule(Segmentation.name)
    test, task, groups = client.test, rule.kind, group_numbers(client.test)
    found, constant = (
        overlaps(each, test, federation.spec, classes, hardware)
        for each in (model, _usual_mask(_sample(client.train), len(classes)))
    )
    answer, always = rule.answer(found), rule.scores(constant, test.truth)
    write_client_records(folder, client, classes, rule, answer, "dice")
    performance = {
        "examples": len(test),
        "patients": len(np.unique(groups)),
        "scores": task.scores(*answer, test.truth),
        "always": {"answer": "the usual mask", **task.scores(*rule.answer(constant), test.truth)},
        "classes": {},
        "reliability": [],
        "structures": by_structure(found, groups, classes),
    }
    write_answers(
        folder, classes, rule, performance | appraisal(task, "dice", answer, test, classes)
    )
    headline = estimate(TEST, task, "dice", (answer, None), test.truth, groups, always["dice"])
    return rule.scores(found, test.truth) | {"estimate": headline}, found


@torch.no_grad()
def check_values(
    shared: Model, name: str, train: Examples, classes: Sequence[str], hardware: Hardware
) -> None:
    """What the sites together call one class, this one must not call another."""
    sample, counts = _sample(train), np.zeros((len(classes) + 1,) * 2)
    for row, truth in enumerate(sample.truth if len(classes) > 1 else ()):
        said = class_numbers(shared(hardware.network_input(sample, slice(row, row + 1))))
        np.add.at(counts, (truth, said.flatten().cpu().numpy()), 1)
    for a, b in combinations(range(1, len(counts)), 2):
        if counts[a, b] > counts[a].sum() / 2 and counts[b, a] > counts[b].sum() / 2:
            raise InputError(
                f"The masks of {name} seem to swap the values {classes[a - 1]} and "
                f"{classes[b - 1]}: the shared model finds each where they have the other. Correct "
                "them here or at the other sites, as --class-map can at a real one. If they are "
                f"right, pass --class-map {classes[a - 1]}={classes[a - 1]}."
            )


def draw_overlays(
    model: Model, name: str, federation: Federation, found: Array, folder: Path, hardware: Hardware
) -> None:
    """Of some typical test examples, and of the worst."""
    test, dice = federation.clients[name].test, Segmentation().by_example("dice", found)
    order, middle = dice.argsort(), max(len(test) - OVERLAYS, 0) // 2
    assert test.masks is not None
    drawn = {}
    for kind, rows in {"typical": order[middle:][:OVERLAYS], "worst": order[:OVERLAYS]}.items():
        said = outlines(model, test.take(rows), federation.spec, hardware)
        masks = ((mask.source, mask.numbers(federation.classes)) for mask in test.masks[rows])
        drawn[kind] = np.stack([_overlay(*m, each) for m, each in zip(masks, said, strict=True)])
    write_overlays(folder, drawn)


def _overlay(source: Any, true: Array, said: Array) -> Array:
    """Of a volume, the slice with most to see."""
    place, side = int(((true > 0) | (said > 0)).sum((1, 2)).argmax()), OVERLAY_SIDE
    picture = source.pictures(InputSpec((side, side, 3)), np.array([place]))[0].copy()
    for numbers, colour in ((true, TRUE), (said, PREDICTED)):
        small = np.asarray(
            Image.fromarray(numbers[place]).resize((side, side), Image.Resampling.NEAREST)
        )
        for number in np.unique(small[small > 0]):
            picture[rim_of(small == number)] = colour
    return np.asarray(picture)


def _sample(train: Examples) -> Examples:
    count = max(5, MOST_SAMPLED * len(train) // len(as_slices(train)))
    return as_slices(train.take(spread(np.arange(len(train)), count)))


def _usual_mask(sample: Examples, classes: int) -> Model:
    """The best answer of one who never looks at the picture."""
    masks, side = sample.truth, isqrt(sample.truth.shape[1])
    shares = torch.tensor(np.stack([(masks == k + 1).mean(0) for k in range(classes)], -1))

    def dice(logits: Tensor) -> float:
        said = class_numbers(logits).numpy()
        examples = (masks[sample.names == name] for name in dict.fromkeys(sample.names))
        found = np.array([overlap(np.broadcast_to(said, m.shape), m, classes) for m in examples])
        return float(Segmentation().by_example("dice", found).mean())

    best = max((shares - share for share in SHARES), key=dice).view(side, side, classes)
    return lambda x: best.expand(len(x), -1, -1, -1)
