"""DFL on a pretrained backbone, which is what `dfl` is under `unfreeze` or `lora`."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from unskew.encoders.adapters import Adapted
from unskew.encoders.networks import Classifier, TwoBranch
from unskew.methods.closed_form import as_layer, zero_head
from unskew.methods.contract import Method, ModelSpec
from unskew.methods.exchange import Exchange, Exchanges, Part
from unskew.methods.map_styles import MapStyles
from unskew.methods.phase import Batch, Phase
from unskew.methods.styles import some_styles
from unskew.methods.tuning import OWN, UNTUNED, Tuning
from unskew.tensors import Tensors, weights_in

BOTH = OWN + 1


class InvariantBranch(Method):
    """FedAvg, on feature maps that take other sites' styles."""

    def __init__(self, options: Any, task: ModelSpec) -> None:
        super().__init__(options, task)
        transfers = options.transfer and task.input.has_pixels
        trunk = cast(Adapted, task.extractor()).trunk
        self.styles = MapStyles.of(trunk, task.input_shape) if transfers else MapStyles(())

    def exchanges(self) -> Exchanges:
        opening = [self.styles.exchange()] if self.styles.stages else []
        return Exchanges(opening, Exchange("train", {"": Part("mean")}))

    def send(self, server: Tensors, client: str, rng: np.random.Generator) -> Tensors:
        return weights_in(server) | some_styles(server, rng)

    def phases(self, round: int, message: Tensors) -> Sequence[Phase]:
        return [Phase("train", self.loss, noise=self.styles.noise)]

    def loss(self, model: Any, batch: Batch) -> Tensors:
        with self.styles.restyling(model.extractor.trunk, batch, self.options.transfer / 2):
            return {"invariant": batch.loss(model.head(model.extractor(batch.x)))}

    def personal_phases(self) -> Sequence[Phase]:
        return []


class TunedDFL(Tuning):
    """The invariant branch is tuned and averaged. The specific one is the backbone as published."""

    solved_candidate = BOTH

    def __init__(self, inner: Method) -> None:
        super().__init__(inner)
        self.aside += ("specific",)

    def _bare_network(self) -> nn.Module:
        task, invariant = self.task, cast(Adapted, self.task.extractor())
        specific: Classifier = zero_head(task.features, task.classes)
        specific.extractor = Adapted(invariant.trunk, 0, None)
        network = TwoBranch(invariant, specific, nn.ModuleDict(), is_ensemble=True)
        network.specific_weight.zero_()
        return network

    def candidates(self, model: Any, x: Tensor) -> Tensor:
        if not model.is_solved:
            logits: Tensor = model.head(model.extractor(x))
            return logits.expand(BOTH + 1, -1, -1)
        solutions = self._solutions(model, x)
        return torch.cat([solutions, solutions[[UNTUNED, OWN]].mean(0, keepdim=True)])

    def final_own(self, weights: Tensors, candidate: int) -> Tensors:
        weights = weights | as_layer(self._head(weights, UNTUNED), "specific.head", weights)
        if 0 <= candidate <= OWN:
            return super().final_own(weights, candidate)
        return weights | {"specific_weight": torch.tensor(1.0)}

    def doubts(self) -> Sequence[float]:
        return [2, 1, 1, 0.5, 0]
