"""What the two ways of putting the closed form around a method have in common."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from unskew.methods.contract import Method
from unskew.methods.exchange import Exchange, Exchanges, Update
from unskew.methods.phase import Phase
from unskew.tensors import Tensors, split_off, weights_in


class Wrapping(Method):
    """It does as the method `inner` does, which never sees the weights that lie `aside`."""

    aside: tuple[str, ...]

    def __init__(self, inner: Method) -> None:
        super().__init__(inner.options, inner.task)
        self.inner, self.personal_rounds = inner, inner.personal_rounds
        vars(self)["pools_data"] = inner.pools_data

    @property
    def unwrapped(self) -> Method:
        return self.inner

    def around(self, opening: Sequence[Exchange], closing: Sequence[Exchange] = ()) -> Exchanges:
        own = self.inner.exchanges()
        return replace(
            own,
            opening=[*opening, *own.opening],
            closing=[*own.closing, *closing],
            aside=own.aside + self.aside,
        )

    def is_private(self, name: str) -> bool:
        return name.startswith(self.aside) or self.inner.is_private(name)

    def start(self, weights: Tensors) -> Tensors:
        return self.inner.start(split_off(weights, self.aside)[1])

    def send(self, server: Tensors, client: str, rng: np.random.Generator) -> Tensors:
        return self.inner.send(server, client, rng)

    def merge(
        self, server: Tensors, updates: Sequence[Update], rng: np.random.Generator
    ) -> Tensors:
        return self.inner.merge(server, updates, rng)

    def assemble(self, private: Tensors, message: Tensors) -> Tensors:
        (kept, private), (sent, message) = (split_off(t, self.aside) for t in (private, message))
        return self.inner.assemble(private, message) | weights_in(sent | kept)

    def phases(self, round: int, message: Tensors) -> Sequence[Phase]:
        return self.inner.phases(round, message)

    def reply(
        self, weights: Tensors, private: Tensors, class_counts: Tensor
    ) -> tuple[Tensors, Tensors]:
        return self.inner.reply(weights, private, class_counts)

    def disclose(self, weights: Tensors) -> Tensors:
        return self.inner.disclose(split_off(weights, self.aside)[1])

    def personal_phases(self) -> Sequence[Phase]:
        return self.inner.personal_phases()
