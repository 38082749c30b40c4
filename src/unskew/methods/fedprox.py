"""FedProx (Li et al., 2020)."""

from collections.abc import Sequence

import torch
from pydantic import Field
from torch import nn

from unskew.methods.contract import Method
from unskew.methods.phase import Batch, Phase, classification_loss
from unskew.tasks import TASKS
from unskew.tensors import Tensors


class FedProx(Method):
    """FedAvg with `(mu / 2) * |w - w_global|^2` added to the local loss."""

    tasks, segments = TASKS, True

    class Options(Method.Options):
        mu: float = Field(0.01, ge=0, description="Pull toward the global weights.")

    def phases(self, round: int, message: Tensors) -> Sequence[Phase]:
        return [Phase("train", self.loss)]

    def loss(self, model: nn.Module, batch: Batch) -> Tensors:
        distances = [
            (w - batch.message[name]).square().sum() for name, w in model.named_parameters()
        ]
        proximal = self.options.mu / 2 * torch.stack(distances).sum()
        return classification_loss(model, batch) | {"proximal": proximal}
