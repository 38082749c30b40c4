"""Any number of classes for each example. Each output is the logit of one of them."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from unskew import metrics
from unskew.errors import InputError
from unskew.metrics import Array
from unskew.metrics.calibration import fit_label, sigmoid
from unskew.metrics.uncertainty import Tested, class_influences
from unskew.names import key_of, tidy
from unskew.tasks.classification import SEPARATOR, Classification, index_labels, overruled
from unskew.tensors import Tensors, to_numpy

_MARKS = dict.fromkeys(["1", "1.0", "yes", "true", "y", "x"], True)
_MARKS |= dict.fromkeys(["0", "0.0", "no", "false", "n", ""], False)


class MultiLabel(Classification):
    """A score is the mean over the labels that occur."""

    name = "multi-label"
    shown: ClassVar[tuple[str, ...]] = (
        *metrics.METRICS[:4],
        "average_precision",
        "calibration_error",
    )
    choices: ClassVar[tuple[str, ...]] = (
        "auroc",
        "average-precision",
        "accuracy",
        "balanced-accuracy",
    )
    head: ClassVar[str | None] = "ridge"
    is_single_label = False
    private_descent: ClassVar[tuple[float, float] | None] = (1.5, 2.0)

    def texts_of_array(self, y: Any, where: str) -> list[str]:
        """From a column of 0 and 1 per class, or from each example's names."""
        rows = [] if hasattr(y, "columns") or np.isscalar(y) else list(y)
        groups = [[row] if isinstance(row, str) else row for row in rows]
        if rows and all(
            isinstance(g, list | tuple | set) and {*map(type, g)} <= {str, np.str_} for g in groups
        ):
            return [SEPARATOR.join(sorted(names)) for names in groups]
        values = to_numpy(y, where)
        if values.ndim != 2:
            raise InputError(
                f"{where}: y has shape {values.shape}. Give a column of 0 and 1 for each class, or "
                "a list of names for each example."
            )
        names = map(str, getattr(y, "columns", range(values.shape[1])))
        marks = dict(zip(names, values.T, strict=True))
        return list(joined_labels(marks, lambda row: f"{where}, y[{row}]"))

    def joined(self, columns: Mapping[str, Any], where: Callable[[int], str]) -> NDArray[Any]:
        return joined_labels(columns, where)

    def classes_in(self, label: str) -> list[str]:
        """`a|b` and `a; b`, or a list as Python and JSON write it."""
        if is_list := label.startswith("[") and label.endswith("]"):
            label = label[1:-1]
        parts = re.split("," if is_list else r"[|;]", label)
        return [name for part in parts if (name := tidy(part.strip(" '\"" if is_list else "")))]

    def truth_of(
        self, labels: Sequence[str], names: Sequence[str], classes: Sequence[str], where: str
    ) -> Array:
        places = {
            t: index_labels(self.classes_in(t), classes, where) for t in dict.fromkeys(labels)
        }
        truth = np.zeros((len(labels), len(classes)), np.float32)
        for row, label in enumerate(labels):
            truth[row, places[label]] = 1
        return truth

    def split_strata(self, labels: Sequence[str], names: Sequence[str], where: str) -> list[str]:
        """Each example's rarest label."""
        held = list(map(self.classes_in, labels))
        counts = Counter(name for each in held for name in each)
        return [min(each, key=lambda name: (counts[name], name), default="") for each in held]

    def loss(self, outputs: Tensor, truth: Tensor, class_weights: Tensor) -> Tensor:
        return (F.softplus(outputs) - outputs * truth).mean()

    def validation_loss(self, outputs: Tensor, truth: Tensor, class_weights: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(outputs, truth)

    def loss_of_guessing(self, class_counts: Tensor) -> float | None:
        return math.log(2)

    def link(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def calibration(self, outputs: Array, truth: Array, weights: Array) -> dict[str, list[float]]:
        lines = [fit_label(*column) for column in zip(outputs.T, truth.T > 0, strict=True)]
        return {"scale": [scale for scale, _ in lines], "shift": [shift for _, shift in lines]}

    def predicted(self, outputs: Array) -> Array:
        return sigmoid(outputs)

    def decided(self, outputs: Array) -> Array:
        return outputs > 0

    def constant(self, truth: Array, outputs: int) -> tuple[Array, Array]:
        shares = truth.mean(0, keepdims=True)
        return shares, shares > 0.5

    def score(self, metric: str, predicted: Array, decided: Array, truth: Array) -> float | None:
        is_ranking = metric not in ("accuracy", "calibration_error")
        return metrics.mean_of_defined(
            metrics.binary_score(metric, p, said, held)
            for p, said, held in zip(predicted.T, decided.T, truth.T > 0, strict=True)
            if held.any() or not is_ranking
        )

    def tested(
        self, metric: str, predicted: Array, decided: Array, truth: Array, groups: Array
    ) -> Tested | None:
        if metric == "average-precision":
            return None
        by_label = [
            class_influences(metric, np.stack([-p, p], 1), said, held.astype(int))
            for p, said, held in zip(predicted.T, decided.T, truth.T, strict=True)
            if held.any() or metric == "accuracy"
        ]
        return Tested(self.strata(truth), groups, np.mean(by_label or [np.zeros(len(truth))], 0))

    def marked(self, truth: Array, outputs: int) -> NDArray[np.bool_]:
        return truth > 0

    def strata(self, truth: Array) -> Array:
        return np.asarray((truth / truth.sum(0).clip(1)).argmax(1) + truth.any(1))

    def texts(self, truth: Array, classes: Sequence[str]) -> list[Any]:
        return [SEPARATOR.join(classes[place] for place in row.nonzero()[0]) for row in truth]

    def columns(self, classes: Sequence[str]) -> list[str]:
        return ["label", *(f"p_{name}" for name in classes)]

    def cells(self, text: Any, predicted: Array, decided: Any) -> list[Any]:
        return [text, *predicted.round(6).tolist()]

    def exported(self, outputs: Tensor, prevalence: Tensor, thresholds: Tensor) -> Tensors:
        votes = overruled(outputs, outputs, thresholds.logit())
        return {"probabilities": self.link(outputs), "logits": outputs, "label": votes > 0}


def joined_labels(marks: Mapping[str, Any], where: Callable[[int], str]) -> NDArray[Any]:
    """From a column of yes or no for each class."""
    joined = []
    for row, cells in enumerate(zip(*marks.values(), strict=True)):
        held = {name: _MARKS.get(key_of(str(c))) for name, c in zip(marks, cells, strict=True)}
        for name in (name for name in held if held[name] is None):
            cell = marks[name][row]
            raise InputError(f"{where(row)}: {name} is '{cell}'. Mark each label with 1 or 0.")
        joined.append(SEPARATOR.join(filter(held.get, held)))
    return np.array(joined, object)


def is_absent(mark: str) -> bool:
    return bool(mark) and _MARKS.get(key_of(mark)) is False
