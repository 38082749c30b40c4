"""Ditto (Li, Hu, Beirami and Smith, 2021)."""

from collections.abc import Sequence

import torch
from pydantic import Field
from torch import Tensor, nn

from unskew.encoders.networks import Classifier
from unskew.methods.contract import Method, ModelSpec
from unskew.methods.phase import Batch, Phase
from unskew.tasks import TASKS
from unskew.tensors import Tensors, prefixed, weights_in


class WithPersonalModel(Classifier):
    """`extractor` and `head` are the global model, which only trains. `personal` predicts."""

    def __init__(self, task: ModelSpec) -> None:
        super().__init__(task.extractor(), task.features, task.classes)
        self.personal = Classifier(task.extractor(), task.features, task.classes)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.personal(x)
        return logits


class Ditto(Method):
    """Beside FedAvg, each site trains a model of its own, which is pulled toward the global."""

    tasks, segments = TASKS, True

    class Options(Method.Options):
        weight: float = Field(0.1, ge=0, description="Pull toward the global weights.")

    def network(self) -> nn.Module:
        return WithPersonalModel(self.task)

    def is_private(self, name: str) -> bool:
        return name.startswith("personal.")

    def assemble(self, private: Tensors, message: Tensors) -> Tensors:
        """A personal model starts as the first global one that its site sees."""
        return prefixed(weights_in(message), "personal.") | super().assemble(private, message)

    def phases(self, round: int, message: Tensors) -> Sequence[Phase]:
        return [Phase("train", self.loss)]

    def loss(self, model: WithPersonalModel, batch: Batch) -> Tensors:
        distances = [
            (w - batch.message[name]).square().sum()
            for name, w in model.personal.named_parameters()
        ]
        return {
            "global": batch.loss(model.head(model.extractor(batch.x))),
            batch.loss_name: batch.loss(model(batch.x)),
            "proximal": self.options.weight / 2 * torch.stack(distances).sum(),
        }
