"""The closed form as the start of training: two branches then learn what to add to its logits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from unskew.encoders.networks import Classifier, TwoBranch
from unskew.methods.closed_form import MOST_FEATURES, ClosedForm, head_for, zero_head
from unskew.methods.contract import ModelSpec
from unskew.methods.exchange import Exchange
from unskew.methods.phase import Batch, Loss
from unskew.tasks import TASKS
from unskew.tensors import Tensors


class WarmTwoBranch(TwoBranch):
    trained_weight: Tensor

    def __init__(self, network: TwoBranch, inputs: int) -> None:
        super().__init__(network.extractor, network.specific, network.critics, network.is_ensemble)
        self.solved_invariant = zero_head(inputs, self.head.out_features)
        self.solved_specific = zero_head(inputs, self.head.out_features)
        self.register_buffer("trained_weight", torch.tensor(1.0))
        for weight in (*self.head.parameters(), *self.specific.head.parameters()):
            nn.init.zeros_(weight)

    def solved(self, x: Tensor) -> Tensor:
        logits: Tensor = self.solved_invariant(x) + self.solved_specific(x)
        return logits

    def forward(self, x: Tensor) -> Tensor:
        return self.solved(x) + self.trained_weight * super().forward(x)


class WarmClassifier(Classifier):
    def __init__(self, network: Classifier, inputs: int) -> None:
        super().__init__(network.extractor, network.head.in_features, network.head.out_features)
        self.solved_invariant = zero_head(inputs, self.head.out_features)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.solved_invariant(x) + super().forward(x)
        return logits


@dataclass(frozen=True)
class WarmStart:
    task: ModelSpec

    @classmethod
    def of(cls, task: ModelSpec) -> Self | None:
        """Only a frozen backbone's features suit it."""
        suits = task.settings.freeze and TASKS[task.settings.task].head
        return cls(task) if suits and task.input_shape[0] <= MOST_FEATURES else None

    def network(self, network: TwoBranch) -> TwoBranch:
        return WarmTwoBranch(network, self.task.input_shape[0])

    def shared_network(self, network: Any) -> nn.Module:
        return WarmClassifier(network, self.task.input_shape[0])

    def exchanges(self) -> list[Exchange]:
        """If a site withholds its moments, training starts from nothing."""
        layers = "solved_invariant.head", "solved_specific.head"
        return ClosedForm(
            self.task, head_for(self.task), lambda _, x: x, *layers, optional=True
        ).exchanges()

    def loss(self, loss: Loss) -> Loss:
        def above_start(model: Any, batch: Batch) -> Tensors:
            offsets = batch.class_offsets + model.solved(batch.x)
            return loss(model, replace(batch, class_offsets=offsets))

        return above_start

    def candidates(self, model: Any, x: Tensor, trained: Tensor) -> Tensor:
        """The first is the closed form alone."""
        logits: Tensor = model.solved(x) + torch.cat([torch.zeros_like(trained[:1]), trained])
        return logits

    def adopt(self, candidate: int, specific_weights: Sequence[float]) -> Tensors:
        specific, trained = [(0.0, 0.0), *((weight, 1.0) for weight in specific_weights)][candidate]
        return {"specific_weight": torch.tensor(specific), "trained_weight": torch.tensor(trained)}
