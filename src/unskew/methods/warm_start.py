"""Any method on a frozen backbone, which learns what to add to the closed form's logits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from unskew.methods.closed_form import ClosedForm, head_for, inputs_themselves, zero_head
from unskew.methods.contract import Method
from unskew.methods.exchange import Exchanges, LocalResult
from unskew.methods.phase import Batch, Phase
from unskew.methods.wrapping import Wrapping
from unskew.tensors import Tensors, section, weights_of


class WarmStart(Wrapping):
    """The first candidate is the site's closed form alone, and the rest are the method's."""

    def __init__(self, inner: Method) -> None:
        super().__init__(inner)
        layers = "solved_invariant.head", "solved_specific.head"
        task, self.width = self.task, self.task.input_shape[0]
        self.closed_form = ClosedForm(
            task, head_for(task), inputs_themselves, self.width, *layers, optional=True
        )
        self.aside = (*self.closed_form.names, "trained_weight")

    def network(self) -> nn.Module:
        network = self._above_solution(self.inner.network())
        network.solved_specific = zero_head(self.width, self.task.classes)
        network.trained_weight = nn.Buffer(torch.tensor(1.0))
        for name, layer in network.named_modules():
            if name.rpartition(".")[2] == "head":
                for weight in layer.parameters():
                    nn.init.zeros_(weight)
        return network

    def shared_network(self) -> nn.Module:
        return self._above_solution(self.inner.shared_network())

    def exchanges(self) -> Exchanges:
        with torch.random.fork_rng([]):
            is_alone = all(map(self.inner.is_private, weights_of(self.inner.network())))
        gather, solve = self.closed_form.exchanges()
        return self.around([solve] if is_alone else [gather, replace(solve, reply=self._solve)])

    def phases(self, round: int, message: Tensors) -> Sequence[Phase]:
        return [*map(_above_start, self.inner.phases(round, message))]

    def personal_phases(self) -> Sequence[Phase]:
        return [*map(_above_start, self.inner.personal_phases())]

    def candidates(self, model: Any, x: Tensor) -> Tensor:
        with _trained_part(model):
            trained = self.inner.candidates(model, x)
        return solved(model, x) + torch.cat([torch.zeros_like(trained[:1]), trained])

    def adopt(self, candidate: int) -> Tensors:
        trained = self.inner.adopt(candidate - 1 if candidate > 0 else candidate)
        return trained | {"trained_weight": torch.tensor(float(candidate != 0))}

    def _solve(self, result: LocalResult) -> tuple[Tensors, Tensors]:
        """Without a shared head, own ones would leave the shared network nothing to learn."""
        has_totals = section(result.message, self.closed_form.pooled)
        return self.closed_form.solve(result) if has_totals else ({}, {})

    def _above_solution(self, network: nn.Module) -> nn.Module:
        network.solved_invariant = zero_head(self.width, self.task.classes)
        network.register_forward_hook(_add_solution)
        return network


def solved(model: Any, x: Tensor) -> Tensor:
    """The logits of the site's closed form, or for the shared network of the server's."""
    logits: Tensor = model.solved_invariant(x)
    return logits + model.solved_specific(x) if hasattr(model, "solved_specific") else logits


def shared_start(model: Any, batch: Batch, x: Tensor) -> Batch:
    """For the loss of a branch that is the same at every site, and that was given `x`."""
    if not hasattr(model, "solved_specific"):
        return batch
    offsets = batch.class_offsets - solved(model, batch.x) + model.solved_invariant(x)
    return replace(batch, class_offsets=offsets)


def _add_solution(model: Any, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
    if "omits_solution" in vars(model):
        return logits
    return solved(model, *inputs) + getattr(model, "trained_weight", 1) * logits


@contextmanager
def _trained_part(model: nn.Module) -> Iterator[None]:
    vars(model)["omits_solution"] = True
    try:
        yield
    finally:
        del vars(model)["omits_solution"]


def _above_start(phase: Phase) -> Phase:
    """The solution goes into the offsets, since a loss may call the network's parts one by one."""

    def loss(model: Any, batch: Batch) -> Tensors:
        offsets = batch.class_offsets + solved(model, batch.x)
        with _trained_part(model):
            return phase.loss(model, replace(batch, class_offsets=offsets))

    return replace(phase, loss=loss)
