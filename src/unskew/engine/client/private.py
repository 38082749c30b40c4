"""A client's releases under differential privacy. Each is drawn once, and kept in its ledger."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import safetensors.torch
import torch
from torch import Tensor

from unskew.config.settings import Settings
from unskew.data import Examples
from unskew.data.identities import units_of
from unskew.engine.client.inputs import Hardware, chunks
from unskew.privacy.frame import FRAME_SHARE, Frame, Sample
from unskew.privacy.gaussian import Guarantee
from unskew.privacy.sgd import Descent, noise_for
from unskew.runs.ledger import Account
from unskew.tensors import Tensors, prefixed, section

STEPS = 10
"""Of a round. They cannot follow the number of examples, which is private."""
DRIFT = {"classification": 1.5, "multi-label": 1.5, "regression": 0.3}
"""How far the noise of all steps together may move an output. That sets the learning rate."""
FASTEST = {"classification": 4.0, "multi-label": 2.0, "regression": 0.25}
"""The highest stable rate on the mean gradient, over the root of the number of features."""
_LAYER = ("centre", "scale", "weight")


@dataclass(frozen=True)
class Releases:
    guarantee: Guarantee
    accounts: Mapping[str, Account]
    form: str
    """Tells the classes, the scale and the trunk that the releases are made for."""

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

    def train(
        self, client: str, round: int, weights: Tensors, examples: Examples, settings: Settings
    ) -> Tensors:
        """One round of DP-SGD, on a linear head behind a `Standardise` layer.

        In the first round that layer is the client's own, and afterwards the mean of all.
        """
        cpu, units = Hardware(torch.device("cpu")), torch.from_numpy(units_of(examples))
        sample = Sample(lambda: chunks(examples, cpu), torch.tensor(examples.labels), units)
        classes, features = weights["head.weight"].shape
        root = features**0.5  # the layer gives a deviation of 1, and a frame a length of 1

        def measure() -> tuple[Tensors, Tensors]:
            kinds = classes if examples.targets is None else 1
            return vars(Frame.of(sample, kinds, self.guarantee.budget())), {}

        def descend() -> tuple[Tensors, Tensors]:
            state, size = {n: v.double() for n, v in weights.items()}, own.counts.sum()[None]
            if round == 1:
                layer = {"weight": 1, "centre": own.centre, "scale": own.scale / root}
                state = {name: 0 * value for name, value in state.items()}
                state |= {f"extractor.{n}": v * (size + 1e-9) for n, v in layer.items()}
            if size:
                centre, scale, weight = (state[f"extractor.{name}"] for name in _LAYER)
                frame = Frame(own.counts, centre / weight, scale / weight * root)
                noise, rate = self._noise_and_rate(settings, root / float(size))
                descent = Descent(sample, frame, _errors(examples, frame, settings), noise)
                head = state["head.weight"] * root, state["head.bias"]
                weight, bias = descent.run(*head, steps_of(settings), rate)
                state |= {"head.weight": weight / root, "head.bias": bias}
            return {}, {name: value.to(weights[name]) for name, value in state.items()}

        own = Frame(**self.once(client, "frame", {}, measure)[0])
        return self.once(client, f"round {round}", weights, descend)[1]

    def _noise_and_rate(self, settings: Settings, root_over_size: float) -> tuple[float, float]:
        steps, guarantee = steps_of(settings) * settings.rounds, self.guarantee
        spent = guarantee.mu * (1 - guarantee.budget().left + FRAME_SHARE) ** 0.5
        noise = noise_for(guarantee.epsilon, guarantee.gaussian_delta, steps, spent)
        fastest = FASTEST[settings.task] * root_over_size
        return noise, min(DRIFT[settings.task] / noise / steps**0.5, fastest)


def steps_of(settings: Settings) -> int:
    return settings.local_steps or STEPS


def _errors(
    examples: Examples, frame: Frame, settings: Settings
) -> Callable[[Tensor, Tensor], Tensor]:
    """Classes are balanced by their noisy counts, as offsets on the logits."""
    truth = torch.tensor(examples.truth)
    offsets = (frame.counts + 1).log() * (settings.class_weights == "balanced")

    def errors(outputs: Tensor, rows: Tensor) -> Tensor:
        if settings.task == "classification":
            return (outputs + offsets).softmax(1) - torch.eye(len(offsets))[truth[rows]]
        predicted = outputs if settings.task == "regression" else outputs.sigmoid()
        return predicted - truth[rows].double()

    return errors
