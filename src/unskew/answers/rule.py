"""The rule by which one model's outputs become probabilities and a decision."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from unskew.answers.calibration import fit_classes, fit_label
from unskew.answers.promises import needed_for_sensitivity, threshold_for
from unskew.objectives import OBJECTIVES, Array, Objective

MOST_KEPT = 5000
"""Of the held-out examples' strangeness, from which conformal answers are made."""


class Answer(NamedTuple):
    predicted: Array
    decided: Array


@dataclass(frozen=True)
class HeldOut:
    """A model's outputs on examples that it did not train on."""

    outputs: Array
    truth: Array
    groups: Array

    def __add__(self, other: "HeldOut") -> "HeldOut":
        return HeldOut(*(np.concatenate([v, vars(other)[key]]) for key, v in vars(self).items()))


@dataclass(frozen=True)
class Rule:
    """The decision goes by `outputs * scale + shift`, unless a threshold overrules it."""

    task: str
    scale: list[float] = field(default_factory=lambda: [1.0])
    shift: list[float] = field(default_factory=lambda: [0.0])
    prevalence: list[float] = field(default_factory=lambda: [0.0])
    """Added for the probabilities alone. It undoes the class weights, which the decision keeps."""
    operating_points: list[dict[str, Any]] = field(default_factory=list)
    """Each has a `class` number, the `sensitivity` asked for, the held-out `examples` that there
    were and those `needed`, and a `threshold` if they were enough."""
    strangeness: list[float] | None = None
    """None for a model that belongs to no site."""

    @classmethod
    def plain(cls, task: str, target: tuple[float, float] | None) -> Self:
        """It only brings a regression back to its units, from the `target`'s mean and deviation."""
        return cls(task, [target[1]], [target[0]]) if target else cls(task)

    @property
    def objective(self) -> Objective:
        return OBJECTIVES[self.task]

    @property
    def thresholds(self) -> dict[int, float]:
        points = self.operating_points
        return {p["class"]: p["threshold"] for p in points if p["threshold"] is not None}

    def answer(self, outputs: Array) -> Answer:
        with np.errstate(invalid="ignore"):
            outputs = outputs * self.scale + self.shift
        predicted = self.objective.predicted(outputs + self.prevalence)
        for place, threshold in self.thresholds.items():
            outputs[:, place] = np.where(predicted[:, place] >= threshold, 1e30, -1e30)
        return Answer(predicted, self.objective.decided(outputs))

    def scores(self, outputs: Array, truth: Array) -> dict[str, Any]:
        predicted, decided = self.answer(outputs)
        confusion = self.objective.confusion(decided, truth, outputs.shape[1])
        return self.objective.scores(predicted, decided, truth) | {"confusion": confusion}

    def calibrated(self, held_out: HeldOut, weights: Array) -> Self:
        """`weights` are those that the classes had in training."""
        outputs, rule = held_out.outputs, self
        if not np.isfinite(outputs).all():
            return self
        if self.task == "multi-label":
            columns = zip(outputs.T, held_out.truth.T > 0, strict=True)
            scales, shifts = zip(*(fit_label(*column) for column in columns), strict=True)
            rule = replace(self, scale=list(scales), shift=list(shifts))
        elif self.task == "classification":
            offsets = -np.log(weights)
            scale, shift = fit_classes(outputs, held_out.truth, offsets)
            # Under class weights, the rare classes' few examples must not move the decision.
            kind = "prevalence" if np.ptp(weights) else "shift"
            changes: dict[str, Any] = {kind: (offsets + shift).tolist()}
            rule = replace(self, scale=[scale], **changes)
        strangeness = self.objective.strangeness(rule.answer(outputs).predicted, held_out.truth)
        stride = -(-len(strangeness) // MOST_KEPT) or 1
        return replace(rule, strangeness=np.sort(strangeness)[::-stride].tolist())

    def operating_at(self, sensitivities: Mapping[int, float], held_out: HeldOut) -> Self:
        points = []
        for place, sensitivity in sensitivities.items():
            held = self.objective.marked(held_out.truth, held_out.outputs.shape[1])[:, place]
            probabilities = self.answer(held_out.outputs[held]).predicted[:, place]
            groups = len(np.unique(held_out.groups[held])) * bool(np.isfinite(probabilities).all())
            point = {"class": place, "sensitivity": sensitivity, "examples": groups}
            threshold = threshold_for(sensitivity, probabilities, groups)
            needed = needed_for_sensitivity(sensitivity)
            points.append(point | {"needed": needed, "threshold": threshold})
        return replace(self, operating_points=points)
