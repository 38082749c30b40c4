"""FedAdam (Reddi et al., 2021)."""

from collections.abc import Sequence

import numpy as np
from pydantic import Field
from torch import Tensor

from unskew.methods.contract import Method, ModelSpec
from unskew.methods.exchange import Exchange, Exchanges, Part, Update
from unskew.tasks import TASKS
from unskew.tensors import Tensors


class FedAdam(Method):
    """The server takes a step of Adam, with the change that averaging would make as the gradient.

    As published, there is no correction of bias. Buffers are measured, so they are only averaged.
    """

    tasks, segments = TASKS, True

    class Options(Method.Options):
        server_lr: float = Field(0.01, gt=0, description="The server's learning rate.")
        beta1: float = Field(0.9, ge=0, lt=1, description="Decay of the first moment.")
        beta2: float = Field(0.99, ge=0, lt=1, description="Decay of the second moment.")
        tau: float = Field(1e-3, gt=0, description="Added to the root of the second moment.")

    def __init__(self, options: Options, task: ModelSpec) -> None:
        super().__init__(options, task)
        self.trained = [name for name, _ in self.network().named_parameters(remove_duplicate=False)]

    def exchanges(self) -> Exchanges:
        return Exchanges(round=Exchange("train", {"": Part("mean")}, update=self._update))

    def second_moment(self, before: Tensor | float, square: Tensor) -> Tensor:
        moment: Tensor = before + (1 - self.options.beta2) * (square - before)
        return moment

    def _update(
        self, server: Tensors, total: Tensors, each: Sequence[Update], rng: np.random.Generator
    ) -> Tensors:
        options, state = self.options, server | total
        for name in self.trained:
            change = total[name] - server[name]
            first = options.beta1 * server.get(f"first/{name}", 0) + (1 - options.beta1) * change
            second = self.second_moment(server.get(f"second/{name}", options.tau**2), change**2)
            step = options.server_lr * first / (second.sqrt() + options.tau)
            state |= {name: server[name] + step, f"first/{name}": first, f"second/{name}": second}
        return state
