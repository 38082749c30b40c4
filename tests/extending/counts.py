"""A task from outside: a count for each example, as in Poisson regression."""

import numpy as np
import torch.nn.functional as F

import unskew


class Counts(unskew.Task):
    name = "counts"
    shown, choices = ("deviance_explained", "mae"), ("deviance-explained",)
    errors, always_defined, outputs = ("mae",), "mae", ("count",)

    def loss(self, outputs, truth, class_weights):
        return (self.link(outputs) - truth * self.link(outputs).log()).mean()

    def link(self, outputs):
        return F.softplus(outputs) + 1e-6

    def score(self, metric, predicted, decided, truth):
        def deviance(means):
            return np.sum(truth * np.log(truth.clip(1e-9) / means) - truth + means)

        if metric == "mae":
            return float(np.abs(predicted - truth).mean())
        return float(1 - deviance(predicted) / deviance(truth.mean())) if np.ptp(truth) else None
