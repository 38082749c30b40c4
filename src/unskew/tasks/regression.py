"""One number for each example."""

import numpy as np
from torch import Tensor

from unskew.metrics import Array
from unskew.metrics.uncertainty import Tested
from unskew.tasks.task import Task


class Regression(Task):
    name = "regression"
    shown, choices, always_defined = ("r2", "rmse"), ("r2",), "rmse"
    errors = ("rmse",)
    loss_name, head = "squared_error", "ridge"
    is_standardised = True
    private_descent = (0.3, 0.25)

    def loss(self, outputs: Tensor, truth: Tensor, class_weights: Tensor) -> Tensor:
        return (outputs - truth).square().mean() / 2

    def loss_of_guessing(self, class_counts: Tensor) -> float | None:
        return 0.5

    def score(self, metric: str, predicted: Array, decided: Array, truth: Array) -> float | None:
        error = float(np.mean(np.square(predicted - truth)))
        if metric == "rmse":
            return float(error**0.5)
        return 1 - error / float(truth.var()) if np.ptp(truth) else None

    def tested(
        self, metric: str, predicted: Array, decided: Array, truth: Array, groups: Array
    ) -> Tested | None:
        influences = np.zeros(len(truth))
        if len(truth) and np.ptp(truth):
            errors, spread = (
                np.square(predicted - truth)[:, 0],
                np.square(truth - truth.mean())[:, 0],
            )
            influences = (spread * errors.sum() / spread.sum() - errors) / spread.sum()
        return Tested(self.strata(truth), groups, influences)
