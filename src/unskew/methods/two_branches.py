"""What the recipes of DFL that train two branches share."""

import torch
from torch import Tensor

from unskew.encoders.networks import TwoBranch
from unskew.methods.contract import Method
from unskew.tasks import TASKS
from unskew.tensors import Tensors


class TwoBranchMethod(Method):
    """Validation says how much the specific branch counts, among the option `specific_weights`."""

    tasks = TASKS

    def candidates(self, model: TwoBranch, x: Tensor) -> Tensor:
        both = model.branches(x)
        return torch.stack([model.combine(*both, w) for w in self.options.specific_weights])

    def adopt(self, candidate: int) -> Tensors:
        return {"specific_weight": torch.tensor(self.options.specific_weights[candidate])}
