"""A client's releases under differential privacy. Each is drawn once, and kept in its ledger."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import safetensors.torch
import torch
from torch import Tensor

from unskew.config.training import Settings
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
DRIFT = {"classification": 2.0, "multi-label": 2.0, "regression": 0.3}
"""How far the noise of all steps together may move an output. That sets the learning rate."""
FASTEST = {"classification": 2.0, "multi-label": 2.0, "regression": 0.25}
"""The highest stable rate on the mean gradient, over the root of the number of features."""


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
        self, client: str, round: int, head: Tensors, examples: Examples, settings: Settings
    ) -> Tensors:
        """One round of DP-SGD on the linear `head`."""
        weight, bias = head["head.weight"], head["head.bias"]
        cpu, units = Hardware(torch.device("cpu")), torch.from_numpy(units_of(examples))
        sample = Sample(lambda: chunks(examples, cpu), torch.tensor(examples.labels), units)
        classes = len(bias) if examples.targets is None else 1

        def measure() -> tuple[Tensors, Tensors]:
            return vars(Frame.of(sample, classes, self.guarantee.budget())), {}

        frame = Frame(**self.once(client, "frame", {}, measure)[0])

        def descend() -> tuple[Tensors, Tensors]:
            if not (size := float(frame.counts.sum())):
                return {}, head
            steps, guarantee = steps_of(settings), self.guarantee
            total = steps * settings.rounds
            spent = guarantee.mu * (1 - guarantee.budget().left + FRAME_SHARE) ** 0.5
            noise = noise_for(guarantee.epsilon, guarantee.gaussian_delta, total, spent)
            fastest = FASTEST[settings.task] * weight.shape[1] ** 0.5 / size
            rate = min(DRIFT[settings.task] / noise / total**0.5, fastest)
            descent = Descent(sample, frame, _errors(examples, frame, settings), noise)
            found = descent.run(weight.double(), bias.double(), steps, rate)
            return {}, {"head.weight": found[0].to(weight), "head.bias": found[1].to(bias)}

        return self.once(client, f"round {round}", head, descend)[1]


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
