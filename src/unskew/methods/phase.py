"""Local training as a method describes it: phases, each with a loss over batches."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from unskew.errors import InputError
from unskew.tasks import TASKS
from unskew.tensors import Tensors


@dataclass(frozen=True)
class Batch:
    """Some of a site's training examples, and all else that a loss may depend on.

    Attributes:
        x: The inputs. Images are RGB in [0, 1], with the shape (example, 3, side, side).
        y: The number of each example's class. It is 0 where there are `targets`.
        class_weights: The weight of each class in the loss.
        message: What the server sent.
        frozen: For these examples, the features that the phase declared.
        noise: Standard normal values, `Phase.noise` of them per example.
        private: The sections of the site's private state, as they were when the round began.
            It is empty in a site's first round. Private weights are in the model.
        class_offsets: What `cross_entropy` adds to the logits, to balance very rare classes.
        targets: For multi-label data, 1 for each label of each example. For regression, a column
            of standardised values. Otherwise it is None.
        task: The name of the run's task.
    """

    x: Tensor
    y: Tensor
    class_weights: Tensor
    message: Tensors
    frozen: Tensors
    noise: Tensor
    private: Tensors = field(default_factory=dict)
    class_offsets: Tensor | float = 0.0
    targets: Tensor | None = None
    task: str = "classification"

    def loss(self, outputs: Tensor) -> Tensor:
        """The task's mean loss: cross-entropy, binary cross-entropy, or half the squared error."""
        truth = self.y if self.targets is None else self.targets
        return TASKS[self.task].loss(outputs + self.class_offsets, truth, self.class_weights)

    @property
    def loss_name(self) -> str:
        """What `loss` is logged as."""
        return TASKS[self.task].loss_name

    def cross_entropy(self, logits: Tensor) -> Tensor:
        """The mean cross-entropy of `logits` against `y`, with the run's class weights."""
        if self.targets is not None:
            raise InputError(f"`cross_entropy` needs classes. For {self.task}, call `batch.loss`.")
        return self.loss(logits)


Loss = Callable[[Any, Batch], Tensors]
FrozenFeatures = Callable[[Any, Tensors, Tensor], Tensor]


@dataclass(frozen=True)
class Phase:
    """One stretch of local training. The engine supplies the batches and a new optimiser.

    Attributes:
        name: The name under which its losses are logged.
        loss: `(model, batch)` to named terms, whose sum is minimised. It has no side effects.
        trains: The submodules that train, each with a factor on the learning rate. The name
            `""` is the whole model.
        frozen: Named functions from `(model, message, x)` to features, of weights that the phase
            does not train. They are computed once a round and before restyling, so one name must
            mean one thing in all of a round's phases.
        noise: How many standard normal values `Batch.noise` holds per example.
        restyled: Whether the `restyle` setting applies to this phase's inputs.
    """

    name: str
    loss: Loss
    trains: Mapping[str, float] = field(default_factory=lambda: {"": 1.0})
    frozen: Mapping[str, FrozenFeatures] = field(default_factory=dict)
    noise: int = 0
    restyled: bool = True


def classification_loss(model: nn.Module, batch: Batch) -> Tensors:
    return {batch.loss_name: batch.loss(model(batch.x))}
