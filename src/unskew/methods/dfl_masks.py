"""DFL for segmentation, which is what `dfl` is there. Both branches are decoders."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from unskew.encoders.networks import Classifier, TwoBranch
from unskew.methods.contract import Method
from unskew.methods.exchange import Exchange, Exchanges, Part
from unskew.methods.phase import Batch, Phase
from unskew.tensors import Tensors, prefixed, split_off, weights_in

SPECIFIC = "specific"
WEIGHTS = (0.0, 1.0, 4.0)
"""Of the specific branch, beside 1 for the invariant one."""
DOUBTS = (0.0, 0.05, 0.1)
"""A site with few patients learns their looks by heart, so its own branch must prove itself."""


class MaskDFL(Method):
    """The invariant branch is averaged. Each site then tunes a copy of it as its specific one."""

    personal_rounds = 1

    def network(self) -> nn.Module:
        specific = Classifier(self.task.extractor(), self.task.features, self.task.classes)
        network = TwoBranch(self.task.extractor(), specific, nn.ModuleDict(), is_ensemble=True)
        network.specific_weight.zero_()
        return network

    def is_private(self, name: str) -> bool:
        return name.startswith(SPECIFIC)

    def assemble(self, private: Tensors, message: Tensors) -> Tensors:
        return weights_in(message) | prefixed(weights_in(message), f"{SPECIFIC}.")

    def phases(self, round: int, message: Tensors) -> Sequence[Phase]:
        return [Phase("train", _invariant_loss, {"extractor": 1.0, "head": 1.0})]

    def reply(
        self, weights: Tensors, private: Tensors, class_counts: Tensor
    ) -> tuple[Tensors, Tensors]:
        return {}, split_off(weights, (SPECIFIC,))[1]

    def exchanges(self) -> Exchanges:
        return Exchanges(round=Exchange("train", {"": Part("mean")}))

    def personal_phases(self) -> Sequence[Phase]:
        return [Phase("personal", _specific_loss, {SPECIFIC: 0.1})]

    def candidates(self, model: Any, x: Tensor) -> Tensor:
        branches = model.branches(x)
        return torch.stack([model.combine(*branches, weight) for weight in WEIGHTS])

    def doubts(self) -> Sequence[float]:
        return DOUBTS

    def adopt(self, candidate: int) -> Tensors:
        return {"specific_weight": torch.tensor(WEIGHTS[candidate])}


def _invariant_loss(model: Any, batch: Batch) -> Tensors:
    return {batch.loss_name: batch.loss(model.head(model.extractor(batch.x)))}


def _specific_loss(model: Any, batch: Batch) -> Tensors:
    return {batch.loss_name: batch.loss(model.specific(batch.x))}
