"""FedYogi (Reddi et al., 2021)."""

from torch import Tensor

from unskew.methods.fedadam import FedAdam


class FedYogi(FedAdam):
    """FedAdam, but the second moment moves by a step that does not depend on its own size."""

    def second_moment(self, before: Tensor | float, square: Tensor) -> Tensor:
        moment: Tensor = before + (1 - self.options.beta2) * square * (square - before).sign()
        return moment
