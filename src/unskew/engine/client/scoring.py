"""Running a network over examples, and summing up what it said."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from unskew.data import Examples
from unskew.engine.client.inputs import Hardware, chunks
from unskew.metrics import all_scores, confusion, metric_key, score
from unskew.models.normalisation import reestimate
from unskew.randomness import generator

STATISTICS_FEWEST = 8
STATISTICS_MOST = 1024
WORST_LOSS = 1e6
"""Of a candidate that gives NaN, which also scores 0, so that any other is preferred."""


@torch.no_grad()
def outputs(forward: Callable[[Tensor], Tensor], examples: Examples, hardware: Hardware) -> Tensor:
    """`forward` over one or more examples; they are its last dimension but one."""
    return torch.cat([forward(x) for x in chunks(examples, hardware)], dim=-2).cpu()


def probabilities(
    model: nn.Module, examples: Examples, classes: int, hardware: Hardware
) -> NDArray[np.float64]:
    if not len(examples):
        return np.empty((0, classes))
    return outputs(model.eval(), examples, hardware).double().softmax(1).numpy()


def scores_of(predicted: NDArray[np.float64], labels: NDArray[np.int64]) -> dict[str, Any]:
    return {**all_scores(predicted, labels), "confusion": confusion(predicted, labels)}


def fit_statistics(model: nn.Module, examples: Examples, hardware: Hardware) -> None:
    """Re-estimate BatchNorm statistics on a fixed sample. Too few examples would do harm."""
    if len(examples) >= STATISTICS_FEWEST:
        sample = generator(0, "statistics").permutation(len(examples))[:STATISTICS_MOST]
        reestimate(model, chunks(examples.take(sample), hardware))


def validation_scores(
    logits: Tensor, labels: NDArray[np.int64], class_weights: Tensor, metric: str
) -> dict[str, Any]:
    """The metric and the loss of each candidate, from logits (candidate, example, class)."""
    targets, weights = torch.from_numpy(labels), class_weights.double()
    metrics, losses = [], []
    for each in logits.double():
        loss = float(F.cross_entropy(each.nan_to_num(), targets, weights))
        predicted = each.softmax(1).numpy()
        is_sound = np.isfinite(predicted).all()
        metrics.append(score(metric_key(metric), predicted, labels) if is_sound else 0.0)
        losses.append(min(loss, WORST_LOSS) if is_sound else WORST_LOSS)
    return {"count": len(labels), "metric": metrics, "loss": losses}


def joined_validations(stages: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Several validations as one, whose candidates are theirs end to end."""
    if not stages[0]:
        return {}
    lists = {
        key: [value for stage in stages for value in stage["validation"][key]]
        for key in ("metric", "loss")
    }
    return {"validation": stages[0]["validation"] | lists}
