"""The rule by which one model's outputs become probabilities and a decision."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from unskew.evaluation.conformal import one_per_group
from unskew.evaluation.thresholds import Cases
from unskew.metrics import Array, confusion
from unskew.tasks import TASKS, Task
from unskew.tasks.classification import CERTAIN

MOST_KEPT = 5000
"""Of the held-out examples' strangeness, from which conformal answers are made."""
MOST_CLAIMED = 0.05
"""The share of a site's examples that may be taken for classes which they lack."""


class Answer(NamedTuple):
    predicted: Array
    decided: Array


@dataclass(frozen=True)
class HeldOut:
    """Outputs on examples that the model which gave them did not train on."""

    outputs: Array
    truth: Array
    groups: Array
    final: Array
    """The outputs of the model that will answer. Under cross-validation that is another one."""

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
    were and those `needed`, and the `threshold`. In format 2 that is None if they were too few."""
    strangeness: list[float] | None = None
    """One value for each held-out group. None for a model that belongs to no site."""
    baseline: dict[str, list[float]] = field(default_factory=dict)
    """What `Task.baseline_of` gave."""

    @classmethod
    def plain(cls, task: str, target: tuple[float, float] | None) -> Self:
        """It only brings a regression back to its units, from the `target`'s mean and deviation."""
        return cls(task, [target[1]], [target[0]]) if target else cls(task)

    @property
    def kind(self) -> Task:
        return TASKS[self.task].at_site(self.baseline)

    def beyond_reach(self, times: Sequence[float]) -> list[float]:
        """Those at which too few of the site's patients were still followed."""
        return [time for time in times if time > self.baseline.get("end", [0])[0]]

    def at_times(self, times: Sequence[float]) -> Self:
        return (
            replace(self, baseline=self.baseline | {"times": [*times]}) if self.baseline else self
        )

    @property
    def thresholds(self) -> dict[int, float]:
        points = self.operating_points
        return {p["class"]: p["threshold"] for p in points if p["threshold"] is not None}

    def answer(self, outputs: Array) -> Answer:
        with np.errstate(invalid="ignore"):
            outputs = outputs * self.scale + self.shift
        predicted = self.kind.predicted(outputs + self.prevalence)
        for place, threshold in self.thresholds.items():
            outputs[:, place] = np.where(predicted[:, place] >= threshold, CERTAIN, -CERTAIN)
        return Answer(predicted, self.kind.decided(outputs))

    def scores(self, outputs: Array, truth: Array) -> dict[str, Any]:
        predicted, decided = self.answer(outputs)
        matrix = confusion(decided, truth, outputs.shape[1]) if self.kind.is_single_label else None
        scores = self.kind.scores(predicted, decided, truth) | {"confusion": matrix}
        return scores | {"balanced_accuracy": None} if is_one_class(truth) else scores

    def calibrated(self, held_out: HeldOut, weights: Array, known: Array) -> Self:
        """`weights` are those that the classes had in training, and `known` is the truth there."""
        outputs = held_out.outputs
        if not np.isfinite(outputs).all():
            return self
        changes: dict[str, Any] = self.kind.calibration(outputs, held_out.truth, weights)
        rule = replace(self, **changes)
        rule = replace(
            rule, baseline=self.kind.baseline_of(outputs * rule.scale + rule.shift, known)
        )
        strangeness = self.kind.nonconformity(rule.answer(outputs).predicted, held_out.truth)
        strangeness = one_per_group(strangeness, held_out.groups)
        stride = -(-len(strangeness) // MOST_KEPT) or 1
        return replace(rule, strangeness=strangeness[::-stride].tolist())

    def sparing(self, outputs: Array, truth: Array, most_lift: float) -> Self:
        """The classes that some examples lack are moved until they claim just a few of those."""
        is_absent = np.bincount(truth, minlength=outputs.shape[1]) == 0
        logits = outputs * self.scale + self.shift
        leads = logits[:, is_absent].max(1, initial=-np.inf) - logits[:, ~is_absent].max(1)
        lift = is_absent * min(most_lift, -np.quantile(leads, 1 - MOST_CLAIMED, method="lower"))
        prevalence = self.prevalence - lift.clip(min=0)  # naming them sooner makes them no likelier
        return replace(self, shift=(self.shift + lift).tolist(), prevalence=prevalence.tolist())

    def cases(self, held_out: HeldOut) -> Cases:
        """Each gets the lower of its two probabilities.

        Where inputs take few values, a slight difference between the two models would otherwise
        carry all the cases of one value across the threshold.
        """
        (predicted, decided), count = self.answer(held_out.outputs), held_out.outputs.shape[1]
        held, said = (self.kind.marked(each, count) for each in (held_out.truth, decided))
        lower = np.minimum(predicted, self.answer(held_out.final).predicted)[:, :count]
        return Cases.of(lower, held, said, held_out.groups)

    def operating_at(self, sensitivities: Mapping[int, float], cases: Cases) -> Self:
        points = [cases.operating_point(*asked) for asked in sensitivities.items()]
        return replace(self, operating_points=points)


def is_one_class(truth: Array) -> bool:
    """There a constant answer would have a perfect balanced accuracy, so none is given."""
    return truth.ndim == 1 and len(np.unique(truth)) < 2
