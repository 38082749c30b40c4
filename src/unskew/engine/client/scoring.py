"""Running a network over examples, and summing up what it said."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from unskew.config.settings import Settings
from unskew.data import Examples
from unskew.encoders.normalisation import reestimate
from unskew.engine.client.inputs import Hardware, chunks
from unskew.metrics import metric_key
from unskew.randomness import generator
from unskew.tasks import TASKS

STATISTICS_FEWEST = 8
STATISTICS_MOST = 1024
WORST_LOSS = 1e6
"""Of a candidate that gives NaN, which also scores worst, so that any other is preferred."""


@torch.no_grad()
def outputs(forward: Callable[[Tensor], Tensor], examples: Examples, hardware: Hardware) -> Tensor:
    """`forward` over one or more examples; they are its last dimension but one."""
    return torch.cat([forward(x) for x in chunks(examples, hardware)], dim=-2).cpu()


def raw_outputs(
    model: nn.Module, examples: Examples, count: int, hardware: Hardware
) -> NDArray[np.float64]:
    """`count` is the number of the model's outputs."""
    if not len(examples):
        return np.empty((0, count))
    return outputs(model.eval(), examples, hardware).double().numpy()


def fit_statistics(model: nn.Module, examples: Examples, hardware: Hardware) -> None:
    """Re-estimate BatchNorm statistics on a fixed sample. Too few examples would do harm."""
    if len(examples) >= STATISTICS_FEWEST:
        sample = generator(0, "statistics").permutation(len(examples))[:STATISTICS_MOST]
        reestimate(model, chunks(examples.take(sample), hardware))


def validation_scores(
    candidates: Tensor, examples: Examples, class_weights: Tensor, settings: Settings
) -> dict[str, Any]:
    """The metric and the loss of each candidate, from outputs (candidate, example, output)."""
    task, metric = TASKS[settings.task], metric_key(settings.metric)
    truth, metrics, losses = torch.from_numpy(examples.truth), [], []
    truth = truth.double() if truth.is_floating_point() else truth
    worst = 0.0 if task.has_classes else -WORST_LOSS
    for each in candidates.double():
        loss = task.validation_loss(each, truth, class_weights.double())
        predicted, decided = task.predicted(each.numpy()), task.decided(each.numpy())
        is_sound = np.isfinite(predicted).all() and not loss.isnan()
        found = (
            task.scores(predicted, decided, examples.truth, metric)[metric] if is_sound else worst
        )
        metrics.append(found and max(found, worst))
        losses.append(min(float(loss), WORST_LOSS) if is_sound else WORST_LOSS)
    return {"count": len(examples), "metric": metrics, "loss": losses}


def joined_validations(stages: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Several validations as one, whose candidates are theirs end to end."""
    if not stages[0]:
        return {}
    lists = {
        key: [value for stage in stages for value in stage["validation"][key]]
        for key in ("metric", "loss")
    }
    return {"validation": stages[0]["validation"] | lists}
