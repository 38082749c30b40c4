"""Any method that tunes a part of a pretrained backbone, between two closed forms."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unskew.encoders.adapters import Adapted
from unskew.encoders.networks import Classifier
from unskew.heads.moments import Totals
from unskew.methods.closed_form import (
    BackboneClosedForm,
    as_head,
    as_layer,
    extracted,
    head_for,
    zero_head,
)
from unskew.methods.contract import Method
from unskew.methods.exchange import Exchange, Exchanges, LocalResult, Update, nothing
from unskew.methods.wrapping import Wrapping
from unskew.tasks import TASKS
from unskew.tensors import Tensors, prefixed, section

SHARED_UNTUNED, SHARED, UNTUNED, OWN = range(4)
"""The candidates that come before the method's."""
START = 0.5
"""A head that is sure of most training examples would give the backbone little to learn from."""


class Tuning(Wrapping):
    """The rounds start from the shared head on the backbone as it was published.

    Afterwards the heads are solved on the tuned backbone. Validation can reject the tuning for a
    site's model and for the shared one, but only on clear evidence, since it has few examples.
    """

    solved_candidate = OWN

    def __init__(self, inner: Method, head: str | None = None) -> None:
        super().__init__(inner)
        task = self.task
        self.tuned = BackboneClosedForm(
            *(task, head_for(task, head), extracted, task.features),
            *("solved_invariant.head", "solved_specific.head"),
            optional=True,
        )
        self.untuned = replace(
            self.tuned,
            features=_untuned_features,
            invariant="untuned_invariant.head",
            specific="untuned_specific.head",
            name="untuned ",
        )
        self.aside = (*self.tuned.names, *self.untuned.names, "is_solved", "uses_solution")

    @staticmethod
    def suits(network: nn.Module) -> bool:
        return isinstance(getattr(network, "extractor", None), Adapted)

    def network(self) -> nn.Module:
        network = self._bare_network()
        for each in (self.tuned, self.untuned):
            for layer in (each.invariant, each.specific):
                head = zero_head(self.task.features, self.task.classes)
                network.add_module(layer.removesuffix(".head"), head)
        network.is_solved = nn.Buffer(torch.tensor(False))
        if not self._ends_in_head:
            network.uses_solution = nn.Buffer(torch.tensor(False))
            network.register_forward_hook(_or_solution)
        return network

    def shared_network(self) -> nn.Module:
        return self.inner.shared_network()

    def exchanges(self) -> Exchanges:
        solve = Exchange("solve", {}, self._send_totals, reply=self._solve)
        if self._is_alone:
            return self.around([self.untuned.solving()], [solve])
        start = replace(self.untuned.gathering(), send=nothing, update=self._start)
        is_common = not all(map(self.inner.is_private, self._changes))
        end = replace(self.tuned.gathering(), update=self._end)
        return self.around([start], [end, solve] if is_common else [solve])

    def assemble(self, private: Tensors, message: Tensors) -> Tensors:
        """Private heads start as the shared ones do. A site fine-tunes from its own solution."""
        weights = super().assemble(private, message)
        if "is_solved" not in private and any(name.startswith("untuned_") for name in weights):
            return self._starting_heads(self._head(weights, UNTUNED), weights) | weights
        if self._ends_in_head and "is_solved" in private:
            weights |= as_layer(self._head(weights, OWN), "head", weights)
        return weights

    def candidates(self, model: Any, x: Tensor) -> Tensor:
        if not model.is_solved:
            trained = self.inner.candidates(model, x)
            return torch.cat([trained[:1].expand(OWN + 1, -1, -1), trained])
        return torch.cat([self._solutions(model, x), self.inner.candidates(model, x)])

    def doubts(self) -> Sequence[float]:
        x = torch.zeros(2, *self.task.input_shape).to(next(self._bare.parameters()))
        with torch.no_grad():
            return [2, 1, 1, 0, *[0] * len(self.inner.candidates(self._bare, x))]

    def final_own(self, weights: Tensors, candidate: int) -> Tensors:
        if not 0 <= candidate <= OWN:
            return weights | self.inner.adopt(candidate - OWN - 1 if candidate > 0 else candidate)
        head = self._head(weights, candidate)
        if candidate in (SHARED_UNTUNED, UNTUNED):
            weights = weights | self._unchanged(weights)
        if self._ends_in_head:
            return weights | as_layer(head, "head", weights)
        rest = head - as_head(weights, self.tuned.invariant)
        switch = {"uses_solution": torch.tensor(True)}
        return weights | as_layer(rest, self.tuned.specific, weights) | switch

    def final_shared(self, server: Tensors, merits: Sequence[float]) -> Tensors:
        """Without the sites' moments, it keeps the head that was trained."""
        if not section(server, self.tuned.pooled):
            return {}
        totals = section(server, self.untuned.pooled)
        if not (totals and merits and merits[SHARED_UNTUNED] > merits[SHARED]):
            return as_layer(as_head(server, self.tuned.invariant), "head", server)
        head = as_head(server, self.untuned.invariant)
        heads = as_layer(head, "head", server) | as_layer(head, self.tuned.invariant, server)
        return self._unchanged(server) | heads | prefixed(totals, self.tuned.pooled)

    def _bare_network(self) -> nn.Module:
        return self.inner.network()

    @cached_property
    def _bare(self) -> nn.Module:
        with torch.random.fork_rng([]):
            return self.inner.network().eval()

    @property
    def _is_alone(self) -> bool:
        return all(map(self.inner.is_private, self._bare.state_dict()))

    @property
    def _ends_in_head(self) -> bool:
        """Whether a solution can take the place of the network's `head`."""
        is_plain = type(self._bare).forward is Classifier.forward
        return is_plain and isinstance(self._bare.head, nn.Linear)

    @property
    def _changes(self) -> list[str]:
        return [name for name in self._bare.state_dict() if name.startswith("extractor.")]

    def _unchanged(self, weights: Tensors) -> Tensors:
        changes = (name for name in self._changes if name.endswith(".up") and name in weights)
        return {name: torch.zeros_like(weights[name]) for name in changes}

    def _head(self, weights: Tensors, candidate: int) -> Tensor:
        form = self.untuned if candidate in (SHARED_UNTUNED, UNTUNED) else self.tuned
        layers = [form.invariant, form.specific][: 1 + (candidate >= UNTUNED)]
        heads = [as_head(weights, layer) for layer in layers if f"{layer}.bias" in weights]
        return torch.stack(heads).sum(0)

    def _solutions(self, model: Any, x: Tensor) -> Tensor:
        untuned, tuned = _untuned_features(model, x), model.extractor(x)
        shared = torch.stack([model.untuned_invariant(untuned), model.solved_invariant(tuned)])
        added = torch.stack([model.untuned_specific(untuned), model.solved_specific(tuned)])
        return torch.cat([shared, shared + added])

    def _starting_heads(self, head: Tensor, like: Tensors) -> Tensors:
        """Every layer that gives logits, but for one that starts at zero to add to another."""
        if TASKS[self.task.settings.task].is_single_label:
            head = START * head * head[:, :-1].any(1, keepdim=True)  # no class is ruled out
        heads: Tensors = {}
        for name, layer in self._bare.named_modules():
            fits = isinstance(layer, nn.Linear) and layer.bias is not None and layer.weight.any()
            if fits and layer.weight.shape == head[:, :-1].shape and head.any():
                heads |= as_layer(head, name, like)
        return heads

    def _start(
        self, server: Tensors, total: Tensors, each: Sequence[Update], rng: np.random.Generator
    ) -> Tensors:
        server = self.untuned.gathering().update(server, total, each, rng)
        heads = self._starting_heads(as_head(server, self.untuned.invariant), server)
        return server | {name: value for name, value in heads.items() if name in server}

    def _end(
        self, server: Tensors, total: Tensors, each: Sequence[Update], rng: np.random.Generator
    ) -> Tensors:
        server = self.tuned.gathering().update(server, total, each, rng)
        before, after = (
            Totals.of_others(section(server, form.pooled)) for form in (self.untuned, self.tuned)
        )
        if not (before and after):
            return server
        first, last = self.untuned.head.shared(before).float(), self._head(server, SHARED)
        head = self._tempered(first, last, before.covariance, after.covariance)
        return server | as_layer(head, self.tuned.invariant, server)

    def _tempered(self, untuned: Tensor, tuned: Tensor, before: Tensor, after: Tensor) -> Tensor:
        """The tuned head, with logits that vary no more than the untuned one's.

        The backbone has learned its examples by heart, so neither their sums nor their folds show
        how often it will err. `before` and `after` are the covariances of their features.
        """
        if not TASKS[self.task.settings.task].is_single_label:
            return tuned
        most, found = _spread(untuned, before), _spread(tuned, after)
        is_known = tuned[:, :-1].any(1, keepdim=True)
        return tuned.where(~is_known, tuned * most / found) if 0 < most < found else tuned

    def _send_totals(self, server: Tensors, client: str, rng: np.random.Generator) -> Tensors:
        untuned, tuned = (f.send_totals(server, client, rng) for f in (self.untuned, self.tuned))
        return untuned | tuned

    def _solve(self, result: LocalResult) -> tuple[Tensors, Tensors]:
        (untuned, before), (tuned, after) = (f.solution(result) for f in (self.untuned, self.tuned))
        weights = result.weights | untuned | tuned
        first, last = (self._head(weights, candidate) for candidate in (UNTUNED, OWN))
        own = self._tempered(first, last, before.T.cov(correction=0), after.T.cov(correction=0))
        tuned |= as_layer(own - self._head(weights, SHARED), self.tuned.specific, weights)
        return untuned | tuned | {"is_solved": torch.tensor(True)}, {}


def _spread(head: Tensor, covariance: Tensor) -> float:
    weights = head[:, :-1].double()
    return float((weights @ covariance.double() * weights).sum().sqrt())


def _untuned_features(model: Any, x: Tensor) -> Tensor:
    features: Tensor = model.extractor.trunk(x)
    return features


def _or_solution(model: Any, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
    if model.training:
        return logits
    features = model.extractor(*inputs)
    solution: Tensor = model.solved_invariant(features) + model.solved_specific(features)
    return solution.where(model.uses_solution, logits)
