"""What differs between the tasks: how a model's outputs are read, and how they are scored.

The truth is a class number per example, or for the other tasks a row with a value per output.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from unskew import metrics

Array = NDArray[Any]
SEPARATOR = "|"
"""Between the labels of one example, and between the classes of a set."""


class Objective:
    """Classification. Outputs are logits, of which the highest wins."""

    shown: tuple[str, ...] = metrics.METRICS
    """The metrics that the task defines."""
    choices: tuple[str, ...] = ("balanced-accuracy", "accuracy", "auroc")
    """What `--metric` may be. The first is the default."""
    always_defined = "accuracy"
    """On any examples whose outputs are finite."""

    @property
    def stored(self) -> tuple[str, ...]:
        """Results keep the keys of classification under every task."""
        return tuple(dict.fromkeys([*metrics.METRICS, *self.shown]))

    def predicted(self, outputs: Array) -> Array:
        """Probabilities, or the values of a regression."""
        with np.errstate(invalid="ignore"):
            odds = np.exp(outputs - outputs.max(-1, keepdims=True))
        return np.asarray(odds / odds.sum(-1, keepdims=True))

    def decided(self, outputs: Array) -> Array:
        """In the form of the truth."""
        return metrics.predicted_classes(outputs)

    def score(self, metric: str, predicted: Array, decided: Array, truth: Array) -> float | None:
        return metrics.score(metric, predicted, truth, decided)

    def scores(self, predicted: Array, decided: Array, truth: Array) -> dict[str, Any]:
        found = {metric: self.score(metric, predicted, decided, truth) for metric in self.shown}
        return dict.fromkeys(self.stored) | found

    def confusion(self, decided: Array, truth: Array, classes: int) -> list[list[int]] | None:
        return metrics.confusion(decided, truth, classes)

    def marked(self, truth: Array, classes: int) -> NDArray[np.bool_]:
        """Whether each example has each class."""
        return np.asarray(truth[:, None] == np.arange(classes))

    def strangeness(self, predicted: Array, truth: Array) -> Array:
        """How far a conformal answer must reach to hold each example's truth."""
        held = self.marked(truth, predicted.shape[1])
        return np.asarray(1 - predicted.min(1, where=held, initial=1))

    def strata(self, truth: Array) -> Array:
        """A number for each example, which is equal for those that are alike in their truth."""
        return truth

    def texts(self, truth: Array, classes: tuple[str, ...]) -> list[Any]:
        """As a CSV shows them."""
        return [classes[label] if label >= 0 else "" for label in truth.tolist()]


class MultiLabel(Objective):
    """Each output is the logit of one label. A score is the mean over the labels that occur."""

    shown = (*metrics.METRICS[:4], "average_precision", "calibration_error")
    choices = ("auroc", "average-precision", "accuracy", "balanced-accuracy")

    def predicted(self, outputs: Array) -> Array:
        return np.asarray(np.exp(-np.logaddexp(0, -outputs)))

    def decided(self, outputs: Array) -> Array:
        return outputs > 0

    def score(self, metric: str, predicted: Array, decided: Array, truth: Array) -> float | None:
        if not len(truth) or not np.isfinite(predicted).all():
            return None
        is_ranking = metric not in ("accuracy", "calibration_error")
        return metrics.mean_of_defined(
            metrics.binary_score(metric, p, said, held)
            for p, said, held in zip(predicted.T, decided.T, truth.T > 0, strict=True)
            if held.any() or not is_ranking
        )

    def confusion(self, decided: Array, truth: Array, classes: int) -> None:
        return None

    def marked(self, truth: Array, classes: int) -> NDArray[np.bool_]:
        return truth > 0

    def strata(self, truth: Array) -> Array:
        """Each example's rarest label."""
        return np.asarray((truth / truth.sum(0).clip(1)).argmax(1) + truth.any(1))

    def texts(self, truth: Array, classes: tuple[str, ...]) -> list[Any]:
        return [SEPARATOR.join(classes[place] for place in row.nonzero()[0]) for row in truth]


class Regression(Objective):
    shown = ("r2", "rmse")
    choices = ("r2",)
    always_defined = "rmse"

    def predicted(self, outputs: Array) -> Array:
        return outputs

    def decided(self, outputs: Array) -> Array:
        return outputs

    def score(self, metric: str, predicted: Array, decided: Array, truth: Array) -> float | None:
        if not len(truth) or not np.isfinite(predicted).all():
            return None
        error = float(np.mean(np.square(predicted - truth)))
        if metric == "rmse":
            return float(error**0.5)
        return 1 - error / float(truth.var()) if np.ptp(truth) else None

    def confusion(self, decided: Array, truth: Array, classes: int) -> None:
        return None

    def marked(self, truth: Array, classes: int) -> NDArray[np.bool_]:
        return np.ones(truth.shape, bool)

    def strangeness(self, predicted: Array, truth: Array) -> Array:
        return np.asarray(np.abs(predicted - truth)[:, 0])

    def strata(self, truth: Array) -> Array:
        return np.zeros(len(truth), np.int64)

    def texts(self, truth: Array, classes: tuple[str, ...]) -> list[Any]:
        return list(truth[:, 0].tolist())


OBJECTIVES: dict[str, Objective] = {
    "classification": Objective(),
    "multi-label": MultiLabel(),
    "regression": Regression(),
}
