"""What a federated method is: a server half and a client half over named tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from unskew.config import base
from unskew.models.networks import Classifier
from unskew.tensors import Tensors, weighted_mean, weights_in


@dataclass(frozen=True)
class ModelSpec:
    """What a method builds its network from."""

    extractor: Callable[[], nn.Module]
    """Makes a new feature extractor at each call."""
    features: int
    classes: int


Task = ModelSpec  # its released name


@dataclass(frozen=True)
class Batch:
    """Everything besides the weights that a loss may depend on."""

    x: Tensor
    y: Tensor
    class_weights: Tensor
    message: Tensors
    """What the server sent this round."""
    frozen: Tensors
    """For these examples, the features that the phase declared."""
    noise: Tensor
    """Standard normal values, `Phase.noise` of them per example."""

    def cross_entropy(self, logits: Tensor) -> Tensor:
        return (
            F.cross_entropy(logits, self.y, reduction="none") * self.class_weights[self.y]
        ).mean()


Loss = Callable[[Any, Batch], Tensors]
"""(model, batch) to named terms, whose sum is minimised. It must have no side effects."""
FrozenFeatures = Callable[[Any, Tensors, Tensor], Tensor]
"""(model, message, inputs) to features, from weights that the phase does not train."""


@dataclass(frozen=True)
class Phase:
    """One stretch of local training. The engine supplies the batches and the optimiser."""

    name: str
    loss: Loss
    trains: Mapping[str, float] = field(default_factory=lambda: {"": 1.0})
    """The submodules that train ("" is the whole model), each with a factor on the rate."""
    frozen: Mapping[str, FrozenFeatures] = field(default_factory=dict)
    """Computed once a round, before restyling, so one name must mean one thing all round."""
    noise: int = 0
    restyled: bool = True
    """Whether the `restyle` setting applies to this phase's inputs."""


@dataclass(frozen=True)
class Update:
    """What one client sent back after training."""

    client: str
    examples: int
    tensors: Tensors


def classification_loss(model: nn.Module, batch: Batch) -> Tensors:
    return {"cross_entropy": batch.cross_entropy(model(batch.x))}


class Method:
    """The base of every method. As it stands it is FedAvg: override what differs.

    A method keeps no state of its own. Its functions may run in any process, and again after an
    interruption; they must not change the tensors that they are given.
    """

    class Options(base.Options):
        """The method's own settings, given under [methods.NAME]."""

    defaults: ClassVar[Mapping[str, Any]] = {}
    """Values for general settings, used where the user gives none."""
    pools_data: ClassVar[bool] = False
    """Train one client that holds everybody's data."""
    personal_rounds: int = 0
    """Local rounds of `personal_phases` after the federation; validation says how many count."""

    def __init__(self, options: Any, task: ModelSpec) -> None:
        self.options = options
        self.task = task

    def network(self) -> nn.Module:
        """A new network from inputs to logits, with an `extractor` and a `head`."""
        return self.shared_network()

    def shared_network(self) -> nn.Module:
        """The network that a stranger gets. Its weights are named as in `network`."""
        return Classifier(self.task.extractor(), self.task.features, self.task.classes)

    def is_private(self, name: str) -> bool:
        """Whether a weight stays with its client and is never averaged."""
        return False

    # The server half

    def start(self, weights: Tensors) -> Tensors:
        """The server's first state, from the network's initial weights."""
        return {name: value for name, value in weights.items() if not self.is_private(name)}

    def send(self, server: Tensors, client: str, rng: np.random.Generator) -> Tensors:
        """The message to a client that trains this round."""
        return weights_in(server)

    def merge(
        self, server: Tensors, updates: Sequence[Update], rng: np.random.Generator
    ) -> Tensors:
        """The server's next state. Updates come in the order of the clients' names."""
        return server | weighted_mean(
            [weights_in(update.tensors) for update in updates],
            [update.examples for update in updates],
        )

    # The client half

    def assemble(self, private: Tensors, message: Tensors) -> Tensors:
        """A client's weights. Those that this leaves out keep their initial values."""
        return weights_in(message) | weights_in(private)

    def phases(self, round: int, message: Tensors) -> Sequence[Phase]:
        """What a client trains in a round (from 1). Look at the message's names, not its values."""
        return [Phase("train", classification_loss)]

    def reply(
        self, weights: Tensors, private: Tensors, class_counts: Tensor
    ) -> tuple[Tensors, Tensors]:
        """From the trained weights: the client's next private state, and what it sends."""
        kept = {name: value for name, value in weights.items() if self.is_private(name)}
        return kept, {name: value for name, value in weights.items() if name not in kept}

    # The finished models

    def disclose(self, weights: Tensors) -> Tensors:
        """Private weights that the shared model needs, sent once at the end and averaged."""
        return {}

    def personal_phases(self) -> Sequence[Phase]:
        """What a client trains alone: after the federation, or when it joins a finished run."""
        return [Phase("personal", classification_loss)]

    def candidates(self, model: Any, x: Tensor) -> Tensor:
        """Logits (candidate, example, class) of the variants that validation chooses among."""
        logits: Tensor = model(x)[None]
        return logits

    def adopt(self, candidate: int) -> Tensors:
        """The weights to overwrite so that a client's model is that candidate."""
        return {}
