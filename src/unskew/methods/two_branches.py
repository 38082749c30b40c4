"""What every recipe of DFL shares: validation says how much the specific branch counts."""

from typing import Any

import torch
from torch import Tensor

from unskew.encoders.networks import TwoBranch
from unskew.methods.contract import Method, ModelSpec
from unskew.methods.warm_start import WarmStart
from unskew.tasks import TASKS
from unskew.tensors import Tensors


class TwoBranchMethod(Method):
    """Its options have `closed_form` and `specific_weights`."""

    tasks = TASKS

    def __init__(self, options: Any, task: ModelSpec) -> None:
        super().__init__(options, task)
        self.warm_start = WarmStart.of(task) if options.closed_form else None

    def candidates(self, model: TwoBranch, x: Tensor) -> Tensor:
        both = model.branches(x)
        trained = torch.stack([model.combine(*both, w) for w in self.options.specific_weights])
        return self.warm_start.candidates(model, x, trained) if self.warm_start else trained

    def adopt(self, candidate: int) -> Tensors:
        weights = self.options.specific_weights
        if self.warm_start:
            return self.warm_start.adopt(candidate, weights)
        return {"specific_weight": torch.tensor(weights[candidate])}
