"""FedRoD (Chen and Chao, 2022), with the linear personal head."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from unskew.encoders.networks import Classifier
from unskew.methods.contract import Method, ModelSpec
from unskew.methods.exchange import Exchange, Exchanges, LocalResult, Part, nothing
from unskew.methods.phase import Batch, Phase
from unskew.tensors import Tensors

ABSENT_COUNT = 1e-4
"""What a class without examples counts as, since the logarithm of 0 is not finite."""


class TwoHeads(Classifier):
    def __init__(self, task: ModelSpec) -> None:
        super().__init__(task.extractor(), task.features, task.classes)
        self.personal = nn.Linear(task.features, task.classes)
        for weight in self.personal.parameters():
            nn.init.zeros_(weight)
        self.class_counts = nn.Buffer(torch.ones(task.classes))

    def forward(self, x: Tensor) -> Tensor:
        features = self.extractor(x)
        logits: Tensor = self.head(features) + self.personal(features)
        return logits


class FedRoD(Method):
    """The shared model learns as if all classes were as common. A private head adds the rest."""

    def network(self) -> nn.Module:
        return TwoHeads(self.task)

    def is_private(self, name: str) -> bool:
        return name.startswith("personal.") or name == "class_counts"

    def exchanges(self) -> Exchanges:
        count = Exchange("count", {}, send=nothing, reply=_keep_counts)
        return Exchanges([count], Exchange("train", {"": Part("mean")}))

    def phases(self, round: int, message: Tensors) -> Sequence[Phase]:
        return [Phase("train", self.loss)]

    def loss(self, model: TwoHeads, batch: Batch) -> Tensors:
        features = model.extractor(batch.x)
        generic = model.head(features)
        # Class weights have balanced the loss already, as far as they go.
        prior = (model.class_counts * batch.class_weights).clamp(min=ABSENT_COUNT)
        personal = generic.detach() + model.personal(features.detach())
        return {
            "balanced_softmax": batch.cross_entropy(generic + prior.log()),
            "cross_entropy": batch.cross_entropy(personal),
        }


def _keep_counts(result: LocalResult) -> tuple[Tensors, Tensors]:
    return {"class_counts": result.class_counts.to(result.weights["class_counts"])}, {}
