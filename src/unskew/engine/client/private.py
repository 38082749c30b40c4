"""Differential privacy around all that a site sends. Each release is drawn once, and kept."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from unskew.data.federation import Examples
from unskew.data.identities import units_of
from unskew.engine.client.inputs import Hardware, chunks
from unskew.engine.client.runtime import ClientRuntime
from unskew.engine.messages import Reply, Request, merits
from unskew.engine.stages.exchange import ExchangeStage
from unskew.errors import InputError
from unskew.methods.exchange import LocalResult
from unskew.privacy.frame import FRAME_SHARE, Frame, Sample
from unskew.privacy.gaussian import Guarantee
from unskew.privacy.sgd import Descent, noise_for
from unskew.runs.ledger import Account
from unskew.runs.snapshots import START
from unskew.tasks import TASKS
from unskew.tensors import Tensors, prefixed, section

STEPS = 10
"""Of a round. They cannot follow the number of examples, which is private."""
_LAYER = ("centre", "scale", "weight")


@dataclass(frozen=True)
class Releases:
    guarantee: Guarantee
    accounts: Mapping[str, Account]
    form: str
    """Tells the classes, the scale and the trunk that the releases are made for."""
    sites: int
    """The number in the run."""

    def once(
        self, client: str, name: str, message: Tensors, make: Callable[[], tuple[Tensors, Tensors]]
    ) -> tuple[Tensors, Tensors]:
        """`make` gives what is kept and what is sent."""

        def release() -> Tensors:
            kept, sent = make()
            return prefixed(kept, "kept/") | prefixed(sent, "sent/")

        content = safetensors.torch.save({n: v.contiguous().clone() for n, v in message.items()})
        asked = hashlib.sha256(self.form.encode() + content).digest()
        found = self.accounts[client].once(name, asked, release)
        return section(found, "kept/"), section(found, "sent/")


class PrivateRuntime(ClientRuntime):
    """No reply depends on the data but through the noise, apart from the test scores.

    The stages that send something have equal parts of the run's one budget. The server gets no
    validation score, so each site chooses its own model.
    """

    def __init__(self, releases: Releases, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.releases, self.guarantee = releases, releases.guarantee
        self.parts = sum(stage.gathers for stage in self.stages.order)

    def train(self, stage: ExchangeStage, requests: Sequence[Request]) -> list[Reply]:
        values = {"losses": {}, "steps": self._steps}
        return [self._reply(each, values=values, tensors=self._descend(each)) for each in requests]

    def validate(self, request: Request) -> Reply:
        return self._reply(request)

    def personalise(self, requests: Sequence[Request]) -> list[Reply]:
        return [self._reply(request, values={"steps": 0}) for request in requests]

    def test(self, request: Request) -> Reply:
        (tried,) = super().personalise([request])
        rounds = int(np.argmax(merits(tried.values["validation"]))) if len(tried.values) > 1 else 0
        return super().test(replace(request, version=request.round + rounds if rounds else START))

    def _size(self, client: str) -> int:
        return 1

    def _conclude(
        self, stage: ExchangeStage, client: str, result: LocalResult
    ) -> tuple[Tensors, Tensors]:
        if not stage.gathers:
            return super()._conclude(stage, client, result)

        @torch.no_grad()
        def release() -> tuple[Tensors, Tensors]:
            budget = self.guarantee.budget(self.parts)
            units, whole = torch.from_numpy(units_of(self.trainer.data[client])), budget.left
            data = replace(self._training_data(client, result.weights), units=units, budget=budget)
            kept, sent = stage.kept_and_sent(replace(result, data=lambda: data))
            if budget.left == whole or stage.exchange.measure:
                raise InputError(
                    f"The exchange {stage.name!r} adds no noise, so leave out --epsilon."
                )
            return kept, sent

        return self.releases.once(client, stage.name, result.message, release)

    def _descend(self, request: Request) -> Tensors:
        """One round of DP-SGD, on a linear head behind a `Standardise` layer.

        In the first round that layer is the site's own, and afterwards the mean of all.
        """
        client, weights = request.client, self._start(request).weights
        examples, cpu = self.trainer.data[client], Hardware(torch.device("cpu"))
        units = torch.from_numpy(units_of(examples))
        sample = Sample(lambda: chunks(examples, cpu), torch.tensor(examples.labels), units)
        classes, features = weights["head.weight"].shape
        root = features**0.5  # the layer gives a deviation of 1, and a frame a length of 1

        def measure() -> tuple[Tensors, Tensors]:
            kinds = classes if examples.targets is None else 1
            return vars(Frame.of(sample, kinds, self.guarantee.budget(self.parts))), {}

        def descend() -> tuple[Tensors, Tensors]:
            state, size = {n: v.double() for n, v in weights.items()}, own.counts.sum()[None]
            if request.round == 1:
                layer = {"weight": 1, "centre": own.centre, "scale": own.scale / root}
                state = {name: 0 * value for name, value in state.items()}
                state |= {f"extractor.{n}": v * (size + 1e-9) for n, v in layer.items()}
            if self._sharers > 1:  # all must step alike, so they wait for the sizes of all
                size = state["extractor.weight"] * (request.round > 1) * self.releases.sites
            if size > 1:
                centre, scale, weight = (state[f"extractor.{name}"] for name in _LAYER)
                frame = Frame(own.counts, centre / weight, scale / weight * root)
                noise, rate = self._noise_and_rate(root / float(size))
                descent = Descent(sample, frame, self._errors(examples, frame), noise)
                head = state["head.weight"] * root, state["head.bias"]
                weight, bias = descent.run(*head, self._steps, rate)
                state |= {"head.weight": weight / root, "head.bias": bias}
            return {}, {name: value.to(weights[name]) for name, value in state.items()}

        own = Frame(**self.releases.once(client, "frame", {}, measure)[0])
        return self.releases.once(client, f"round {request.round}", weights, descend)[1]

    @property
    def _steps(self) -> int:
        """A step after the first would follow the site's own share of the noise."""
        return 1 if self._sharers > 1 else self.settings.local_steps or STEPS

    @property
    def _sharers(self) -> int:
        return self.settings.trusted_sites or 1

    def _noise_and_rate(self, root_over_size: float) -> tuple[float, float]:
        steps, guarantee = self._steps * self.settings.rounds, self.guarantee
        for_steps = (guarantee.budget().left - FRAME_SHARE) / self.parts
        spent = guarantee.mu * (1 - for_steps) ** 0.5
        noise = noise_for(guarantee.epsilon, guarantee.gaussian_delta, steps, spent)
        drift, fastest = TASKS[self.settings.task].private_descent or (0, 0)
        # The mean over the sites divides a step that they take together.
        together = 1
        if self._sharers > 1:  # no mean of several sites' paths steadies it
            together, fastest = self.releases.sites, fastest / 2
        total = noise * (together / self._sharers) ** 0.5
        rate = min(drift / total / steps**0.5, fastest * root_over_size)
        return noise / self._sharers**0.5, rate * together

    def _errors(self, examples: Examples, frame: Frame) -> Callable[[Tensor, Tensor], Tensor]:
        """Classes are balanced by their noisy counts, as offsets on the logits."""
        task, truth = TASKS[self.settings.task], torch.tensor(examples.truth)
        offsets = (frame.counts + 1).log() * (self.settings.class_weights == "balanced")

        def errors(outputs: Tensor, rows: Tensor) -> Tensor:
            wanted = F.one_hot(truth[rows], len(offsets)) if task.is_single_label else truth[rows]
            return task.link(outputs + offsets) - wanted

        return errors
