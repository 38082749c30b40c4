"""What a federated method is: a server half and a site half over named tensors."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from unskew.config import base
from unskew.config.settings import Settings
from unskew.encoders.networks import Classifier
from unskew.heads.head import Head
from unskew.inputs import Input
from unskew.inputs.spec import Feature
from unskew.inputs.vectors import Vectors
from unskew.methods.exchange import Exchange, Exchanges, Part, Update, reduce
from unskew.methods.phase import Phase, classification_loss
from unskew.tasks import TASKS
from unskew.tensors import Tensors, weights_in


@dataclass(frozen=True)
class ModelSpec:
    """What a method builds its network from. A method has it as `self.task`.

    Attributes:
        extractor: Makes a new feature extractor at each call.
        features: The length of an extractor's output.
        classes: The number of classes.
        input_shape: Of one input to the network: (3, side, side) for images, and (length,) for
            vectors and for the features of a frozen backbone.
        settings: The run's settings, as attributes such as `settings.momentum`.
        input: The kind of input that the network takes.
        reference: A function that gives the correlations of a frozen backbone's features on
            made-up pictures, or None for other inputs.
        table: For a table, what each of the network's inputs is.
        beside: How many of the last inputs come from the columns beside an image or a text.
    """

    extractor: Callable[[], nn.Module]
    features: int
    classes: int
    input_shape: tuple[int, ...] = ()
    settings: Settings = field(default_factory=Settings)
    input: Input = field(default_factory=Vectors)
    reference: Callable[[], Tensor | None] = lambda: None
    table: tuple[Feature, ...] = ()
    beside: int = 0


class Method:
    """The base of every method. As it stands it is FedAvg, so override only what differs.

    States and messages are dictionaries of tensors. A network's weights keep their PyTorch names,
    and anything else lies in a section, as `section/name`. A method keeps no state on `self`: its
    functions may run in any process, and again after an interruption.

    Attributes:
        options: The values of its `Options`.
        task: The `ModelSpec` that it was made for.
    """

    class Options(base.Options):
        """The method's own settings, as pydantic fields. Users give them under `methods.NAME`."""

    defaults: ClassVar[Mapping[str, Any]] = {}
    """Values for general settings, which apply where the user gives none."""
    pools_data: ClassVar[bool] = False
    """Whether one site trains on everybody's data. Such a method cannot be deployed."""
    freezes: ClassVar[bool] = False
    """Whether a pretrained backbone is frozen unless the user says otherwise."""
    tasks: ClassVar[Collection[str]] = ("classification",)
    """Add `multi-label` and `regression` if every loss goes through `Batch.loss`."""
    segments: ClassVar[bool] = False
    """Whether it also copes with outputs for each pixel. It then measures nothing."""
    takes_epsilon: ClassVar[bool] = False
    """For built-in methods, and not inherited: under `epsilon` its exchanges add their own noise,
    and its rounds become DP-SGD on a linear head."""
    final_head: Head | None = None
    """The head, if the models follow from the sites' features alone, without any training."""
    personal_rounds: int = 0
    """Local rounds of `personal_phases` after the federation. Validation says how many count."""

    def __init__(self, options: Any, task: ModelSpec) -> None:
        self.options = options
        self.task = task

    @classmethod
    def can_do(cls, task: str) -> bool:
        return cls.segments if TASKS[task].has_masks else task in cls.tasks

    def network(self) -> nn.Module:
        """A site's network, from inputs to logits. By default it is `shared_network()`."""
        return self.shared_network()

    def shared_network(self) -> nn.Module:
        """The network that a new site gets, with its weights named as in `network`.

        By default it has an `extractor` and a linear `head`. A run has a shared model only if the
        server ends up with all of this network's weights.
        """
        return Classifier(self.task.extractor(), self.task.features, self.task.classes)

    def is_private(self, name: str) -> bool:
        """Whether a weight stays with its site. The others are the shared weights."""
        return False

    def exchanges(self) -> Exchanges:
        """All that passes between the server and the sites.

        By default there is only the round, in which the shared weights are averaged.
        """
        return Exchanges(round=Exchange("train", {"": Part("mean")}))

    # The server half

    def start(self, weights: Tensors) -> Tensors:
        """The server's first state, from the network's initial weights."""
        return {name: value for name, value in weights.items() if not self.is_private(name)}

    def send(self, server: Tensors, client: str, rng: np.random.Generator) -> Tensors:
        """A round's message to a site, which is also validated and tested on its weights."""
        return weights_in(server)

    def merge(
        self, server: Tensors, updates: Sequence[Update], rng: np.random.Generator
    ) -> Tensors:
        """The server's next state, from the whole replies of a round in name order.

        It reduces the replies and calls the round's `update`. Prefer to declare that: a method
        that overrides `merge` needs every site's own tensors at the server.
        """
        round = self.exchanges().round
        assert round is not None
        total, each = reduce(updates, lambda name: round.part_of(name) or Part("each"))
        return round.update(server, total, each, rng)

    # The site half

    def assemble(self, private: Tensors, message: Tensors) -> Tensors:
        """A site's weights. Those that this leaves out keep their initial values.

        To validate or test, it gets only the message's weights, without its sections.
        """
        return weights_in(message) | weights_in(private)

    def phases(self, round: int, message: Tensors) -> Sequence[Phase]:
        """What a site trains in a round, counted from 1.

        Look at the names in the message and not at its values, since sites may train together.
        """
        return [Phase("train", classification_loss)]

    def reply(
        self, weights: Tensors, private: Tensors, class_counts: Tensor
    ) -> tuple[Tensors, Tensors]:
        """From a round's trained weights: the site's next private state, and what it sends.

        By default it keeps the private weights and sends the shared ones.
        """
        kept = {name: value for name, value in weights.items() if self.is_private(name)}
        return kept, {name: value for name, value in weights.items() if name not in kept}

    # The finished models

    def disclose(self, weights: Tensors) -> Tensors:
        """Private weights that the shared model needs. They are averaged once, at the end.

        A real site sends them only under `--share statistics`.
        """
        return {}

    def personal_phases(self) -> Sequence[Phase]:
        """What a site trains alone: after the federation, or when it joins a finished run."""
        return [Phase("personal", classification_loss)]

    def candidates(self, model: Any, x: Tensor) -> Tensor:
        """Logits (candidate, example, class) of the variants that validation chooses among."""
        logits: Tensor = model(x)[None]
        return logits

    def adopt(self, candidate: int) -> Tensors:
        """The weights to overwrite so that a site's model is that candidate."""
        return {}

    # What only the closed form around a method has use for

    solved_candidate = 0
    """The one that is a site's own closed form."""

    @property
    def unwrapped(self) -> "Method":
        return self

    def doubts(self) -> Sequence[float]:
        """For each candidate, the lead that it needs on n examples, in units of 1 / sqrt(n)."""
        return ()

    def final_own(self, weights: Tensors, candidate: int) -> Tensors:
        return weights | self.adopt(candidate)

    def final_shared(self, server: Tensors, merits: Sequence[float]) -> Tensors:
        """What to overwrite of the server's state, given how the candidates validated."""
        return {}


def overrides(method: Method, hook: str, since: str | None = None) -> bool:
    """Whether a class defines `hook` below `Method`, or below the class that defines `since`."""
    classes = type(method.unwrapped).__mro__

    def depth(name: str) -> int:
        return next(index for index, each in enumerate(classes) if name in vars(each))

    return depth(hook) < (depth(since) if since else classes.index(Method))
