"""FedSR (Nguyen, Torr and Lim, 2022), a method for sites that never trained."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import nn
from torch.distributions import Normal, kl_divergence

from unskew.encoders.networks import Classifier
from unskew.methods.contract import Method, ModelSpec
from unskew.methods.phase import Batch, Phase
from unskew.tensors import Tensors

FIRST_DEVIATION = -3.0
"""Before softplus. A pretrained network's features would drown in the usual noise."""
FLOOR = 1e-4


class Gaussians(Classifier):
    """The features are a Gaussian's mean. Each class has a Gaussian that they are drawn toward."""

    def __init__(self, task: ModelSpec) -> None:
        super().__init__(task.extractor(), task.features, task.classes)
        self.deviation = nn.Parameter(torch.full([task.features], FIRST_DEVIATION))
        self.class_means = nn.Parameter(torch.zeros(task.classes, task.features))
        self.class_deviations = nn.Parameter(torch.ones(task.classes, task.features))
        self.scale = nn.Parameter(torch.ones(()))


class FedSR(Method):
    """FedAvg on noisy features, which are kept short and told to hold nothing but the class."""

    class Options(Method.Options):
        length: float = Field(0.01, ge=0, description="Weight of the features' length (L2R).")
        information: float = Field(
            0.001, ge=0, description="Weight of what they hold beyond the class (CMI)."
        )

    def network(self) -> nn.Module:
        return Gaussians(self.task)

    def phases(self, round: int, message: Tensors) -> Sequence[Phase]:
        return [Phase("train", self.loss, noise=self.task.features)]

    def loss(self, model: Gaussians, batch: Batch) -> Tensors:
        mean, deviation = model.extractor(batch.x), F.softplus(model.deviation) + FLOOR
        features, scale = mean + deviation * batch.noise, model.scale.abs() + FLOOR
        own = Normal(scale * mean, scale * deviation, validate_args=False)
        spread = F.softplus(model.class_deviations[batch.y]) + FLOOR
        usual = Normal(model.class_means[batch.y], spread, validate_args=False)
        return {
            "cross_entropy": batch.cross_entropy(model.head(features)),
            "length": self.options.length * features.norm(dim=1).mean(),
            "information": self.options.information * kl_divergence(own, usual).sum(1).mean(),
        }
