"""Running a network over examples, and summing up what it said."""

from collections.abc import Callable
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
    logits, targets = logits.double().nan_to_num(), torch.from_numpy(labels)
    return {
        "count": len(labels),
        "metric": [score(metric_key(metric), each.softmax(1).numpy(), labels) for each in logits],
        "loss": [float(F.cross_entropy(each, targets, class_weights.double())) for each in logits],
    }
