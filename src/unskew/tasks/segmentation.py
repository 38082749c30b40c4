"""A class for each pixel, or none. Each output is a map of one class's logits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unskew.errors import InputError
from unskew.metrics import Array, mean_of_defined
from unskew.metrics.overlap import ABSENT
from unskew.metrics.uncertainty import Tested
from unskew.tasks.multi_label import MultiLabel
from unskew.tasks.task import Outcome
from unskew.tensors import Tensors

SMOOTHING = 16.0
"""In pixels. It gives an empty mask a soft Dice."""


class Segmentation(MultiLabel):
    """An example's truth says which classes its mask holds, as with several labels.

    Masks are too large to keep, so each is measured as it is predicted. What is scored, in place of
    outputs, is an example's `overlap`.
    """

    name = "segmentation"
    shown, choices, errors = ("dice", "hd95"), ("dice",), ("hd95",)
    always_defined, loss_name, head = "dice", "dice_and_cross_entropy", None
    has_masks, private_descent = True, None

    def texts_of_array(self, y: Any, where: str) -> list[str]:
        raise InputError(
            f"{where}: segmentation reads files. Save them as SITE/images/NAME.png and "
            "SITE/masks/NAME.png, or give a data frame of their paths."
        )

    def loss(self, outputs: Tensor, truth: Tensor, class_weights: Tensor) -> Tensor:
        """Dice is taken for each picture, as it is scored, and over the batch, for empty ones."""
        logits = outputs.flatten(1, 2).float()
        numbers = torch.arange(1, logits.shape[-1] + 1, device=truth.device)
        held, said = (truth[..., None] == numbers).float(), logits.sigmoid()
        common, both = 2 * (said * held).sum(1), (said + held).sum(1)
        each = (common + SMOOTHING) / (both + SMOOTHING)
        whole = (common.sum(0) + SMOOTHING) / (both.sum(0) + SMOOTHING)
        return F.binary_cross_entropy_with_logits(logits, held) + 1 - (each + whole).mean() / 2

    def loss_of_guessing(self, class_counts: Tensor) -> float | None:
        return None

    def predicted(self, outputs: Array) -> Array:
        return outputs

    def decided(self, outputs: Array) -> Array:
        return np.split(outputs, 3, 1)[2] > 0

    def by_example(self, metric: str, predicted: Array) -> Array:
        """The mean over its classes, or NaN. An empty mask that is found empty has a Dice of 1."""
        measures = np.ma.masked_equal(np.split(predicted, 3, 1)[self.shown.index(metric)], ABSENT)
        return np.asarray(np.ma.filled(measures.mean(1), 1.0 if metric == "dice" else np.nan))

    def score(self, metric: str, predicted: Array, decided: Array, truth: Array) -> float | None:
        values = self.by_example(metric, predicted)
        return mean_of_defined(values[~np.isnan(values)].tolist())

    def tested(
        self, metric: str, predicted: Array, decided: Array, truth: Array, groups: Array
    ) -> Tested | None:
        dice, count = self.by_example("dice", predicted), max(len(truth), 1)
        return Tested(np.zeros(len(truth), np.int64), groups, (dice - dice.sum() / count) / count)

    def strata(self, truth: Array) -> Array:
        return np.asarray(truth.any(1), np.int64)

    def outcomes(
        self, predicted: Array, truth: Array, classes: Sequence[str]
    ) -> dict[str, Outcome]:
        return {}

    def columns(self, classes: Sequence[str]) -> list[str]:
        return ["label", *self.shown]

    def cells(self, text: Any, predicted: Array, decided: Any) -> list[Any]:
        values = (self.by_example(metric, predicted[None])[0] for metric in self.shown)
        return [text, *("" if np.isnan(value) else round(float(value), 4) for value in values)]

    def exported(self, outputs: Tensor, prevalence: Tensor, thresholds: Tensor) -> Tensors:
        return {"mask": class_numbers(outputs), "probabilities": self.link(outputs)}


def class_numbers(logits: Tensor) -> Tensor:
    """The likeliest class, counted from 1, or 0 where none is more likely there than not."""
    most, place = logits.max(-1)
    return ((place + 1) * (most > 0)).to(torch.uint8)
