"""Whether predictions can be taken at their word, and whether acting on them pays."""

from typing import Any

import numpy as np

from unskew.metrics import Array
from unskew.metrics.calibration import sigmoid
from unskew.metrics.uncertainty import NORMAL_95
from unskew.tasks.task import Outcome

THRESHOLDS = np.array([1, 2, 5, 10, 15, 20, 30, 40, 50, 60, 70, 80, 90]) / 100
SUREST = 1e-6
LEAST_DOUBT = 1
"""The sum of p(1 - p). Below it, a line would only compare how sure the right answers are."""
Json = dict[str, Any]


def calibration_line(outcome: Outcome, groups: Array) -> Json:
    """Cox's (1958). A slope of 1 and an intercept of 0 are right. The intercept assumes 1."""
    said = outcome.probabilities.clip(SUREST, 1 - SUREST)
    logits = np.log(said / (1 - said))
    line = _line(logits, outcome.happened, outcome.weights, groups, True)
    if intercept := line["intercept"]:
        fitted = sigmoid(logits[said != outcome.probabilities] + intercept["value"])
        if fitted @ (1 - fitted) > LEAST_DOUBT:  # it would only measure where they were clipped
            return line | {"intercept": None}
    return line


def straight_line(predicted: Array, truth: Array, groups: Array) -> Json:
    """The same for a value."""
    return _line(predicted, truth, np.ones(len(truth)), groups, False)


def decision_curve(outcome: Outcome, groups: Array, fewest: int) -> Json:
    """The net benefit of Vickers and Elkin (2006), of acting by the model and on everyone."""
    said, happened, weights = outcome
    gains = (
        weights
        / weights.mean()
        * (happened - (1 - happened) * (THRESHOLDS / (1 - THRESHOLDS))[:, None])
    )
    acted = said >= THRESHOLDS[:, None]
    # Fewer patients would be the whole of the curve there, so nobody counts as acted on.
    acted[[len(np.unique(groups[each])) < fewest for each in acted]] = False
    model = gains * acted
    errors = [np.linalg.norm(np.bincount(groups, each - each.mean())) / len(said) for each in model]
    benefit, half = model.mean(1), NORMAL_95 * np.array(errors)
    curves = {
        "benefit": benefit,
        "low": benefit - half,
        "high": benefit + half,
        "everyone": gains.mean(1),
    }
    return {
        name: each.round(5).tolist() for name, each in ({"thresholds": THRESHOLDS} | curves).items()
    }


def _line(said: Array, truth: Array, weights: Array, groups: Array, is_logit: bool) -> Json:
    def last_coefficient(x: Array, offset: Array) -> Json | None:
        """By Newton's method, with a sandwich over the patients. None where it does not settle."""
        beta = np.zeros(x.shape[1])
        for _ in range(50):
            mean = sigmoid(x @ beta + offset) if is_logit else x @ beta + offset
            information = x.T * weights * (mean * (1 - mean) if is_logit else 1) @ x
            if not np.linalg.cond(information) < 1e12:
                return None
            scores = x * (weights * (truth - mean))[:, None] @ np.linalg.inv(information)
            step = scores.sum(0)
            beta = beta + step / (max(1, np.abs(step).max()) if is_logit else 1)
            if np.abs(step).max() < 1e-8 * (1 + np.abs(beta).max()):
                if is_logit and information[0, 0] < LEAST_DOUBT * weights.mean():
                    return None
                half = NORMAL_95 * float(np.linalg.norm(np.bincount(groups, scores[:, -1])))
                return {
                    "value": float(beta[-1]),
                    "interval": [float(beta[-1] + s) for s in (-half, half)],
                }
        return None

    ones, spread = np.ones((len(said), 1)), float(said.std())
    slope = spread > 1e-9 * abs(said.mean()) and last_coefficient(
        np.column_stack([ones, (said - said.mean()) / spread]), 0 * said
    )
    if slope:
        slope = {
            "value": slope["value"] / spread,
            "interval": [end / spread for end in slope["interval"]],
        }
    return {"slope": slope or None, "intercept": last_coefficient(ones, said)}
