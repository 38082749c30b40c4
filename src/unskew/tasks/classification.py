"""One class for each example. Outputs are logits, of which the highest wins."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from unskew import metrics
from unskew.errors import InputError, UnknownClass
from unskew.metrics import Array
from unskew.metrics.calibration import fit_classes
from unskew.metrics.uncertainty import Tested, class_influences
from unskew.names import likeness, tidy
from unskew.tasks.task import Task
from unskew.tensors import Tensors, to_numpy
from unskew.text import some

SEPARATOR = "|"
"""Between the labels of one example, and between the classes of a set."""
CERTAIN = 1e30
"""The logit with which a threshold overrules the others."""


class Classification(Task):
    name = "classification"
    shown: ClassVar[tuple[str, ...]] = metrics.METRICS
    choices: ClassVar[tuple[str, ...]] = ("balanced-accuracy", "accuracy", "auroc")
    always_defined, loss_name = "accuracy", "cross_entropy"
    head: ClassVar[str | None] = "discriminants"
    has_classes = is_single_label = True
    private_descent: ClassVar[tuple[float, float] | None] = (1.5, 4.0)

    def texts_of_array(self, y: Any, where: str) -> list[str]:
        values = to_numpy(y, where)
        if values.ndim == 2 and values.shape[1] == 1:
            values = values[:, 0]
        if values.ndim != 1:
            raise InputError(f"{where}: y has shape {values.shape}. {_advice_on_rows(values)}")
        return [_name(value, f"{where}: y[{row}]") for row, value in enumerate(values.tolist())]

    def truth_of(
        self, labels: Sequence[str], names: Sequence[str], classes: Sequence[str], where: str
    ) -> Array:
        return index_labels(labels, classes, where)

    def split_strata(self, labels: Sequence[str], names: Sequence[str], where: str) -> list[str]:
        return list(labels)

    def loss(self, outputs: Tensor, truth: Tensor, class_weights: Tensor) -> Tensor:
        return (F.cross_entropy(outputs, truth, reduction="none") * class_weights[truth]).mean()

    def validation_loss(self, outputs: Tensor, truth: Tensor, class_weights: Tensor) -> Tensor:
        return F.cross_entropy(outputs.nan_to_num(), truth, class_weights)

    def loss_of_guessing(self, class_counts: Tensor) -> float | None:
        return float(torch.special.entr(class_counts / class_counts.sum()).sum())

    def link(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1)

    def calibration(self, outputs: Array, truth: Array, weights: Array) -> dict[str, list[float]]:
        offsets = -np.log(weights)
        scale, shift = fit_classes(outputs, truth, offsets)
        # Under class weights, the rare classes' few examples must not move the decision.
        kind = "prevalence" if np.ptp(weights) else "shift"
        return {"scale": [scale], kind: (offsets + shift).tolist()}

    def predicted(self, outputs: Array) -> Array:
        with np.errstate(invalid="ignore"):
            odds = np.exp(outputs - outputs.max(-1, keepdims=True))
        return np.asarray(odds / odds.sum(-1, keepdims=True))

    def decided(self, outputs: Array) -> Array:
        return metrics.predicted_classes(outputs)

    def constant(self, truth: Array, outputs: int) -> tuple[Array, Array]:
        commonest = np.bincount(truth, minlength=outputs).argmax(0, keepdims=True)
        return np.eye(outputs)[commonest], commonest

    def score(self, metric: str, predicted: Array, decided: Array, truth: Array) -> float | None:
        return metrics.score(metric, predicted, truth, decided)

    def tested(
        self, metric: str, predicted: Array, decided: Array, truth: Array, groups: Array
    ) -> Tested | None:
        return Tested(truth, groups, class_influences(metric, predicted, decided, truth))

    def marked(self, truth: Array, outputs: int) -> NDArray[np.bool_]:
        return np.asarray(truth[:, None] == np.arange(outputs))

    def strata(self, truth: Array) -> Array:
        return truth

    def nonconformity(self, predicted: Array, truth: Array) -> Array:
        held = self.marked(truth, predicted.shape[1])
        return np.asarray(1 - predicted.min(1, where=held, initial=1))

    def texts(self, truth: Array, classes: Sequence[str]) -> list[Any]:
        return [classes[label] if label >= 0 else "" for label in truth.tolist()]

    def columns(self, classes: Sequence[str]) -> list[str]:
        return ["label", "confidence", *(f"p_{name}" for name in classes)]

    def cells(self, text: Any, predicted: Array, decided: Any) -> list[Any]:
        shares = predicted.round(6).tolist()
        return [text, shares[decided], *shares]

    def within(self, reach: float, predicted: Array, classes: Sequence[str]) -> dict[str, Any]:
        return {"set": SEPARATOR.join(compress(classes, 1 - predicted <= reach))}

    def exported(self, outputs: Tensor, prevalence: Tensor, thresholds: Tensor) -> Tensors:
        # As logarithms, since onnxruntime's small probabilities are too rough to keep a tie.
        votes = overruled(outputs, (outputs + prevalence).log_softmax(1), thresholds.log())
        probabilities = self.link(outputs + prevalence)
        return {"probabilities": probabilities, "logits": outputs, "label": votes.argmax(1)}


def overruled(logits: Tensor, evidence: Tensor, least: Tensor) -> Tensor:
    certain = torch.where(evidence >= least.float(), CERTAIN, -CERTAIN)
    return torch.where(least.isnan(), logits, certain)


def _name(value: Any, where: str) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    elif isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if not isinstance(value, int | np.integer | str) or not str(value).strip():
        is_number = isinstance(value, float) and np.isfinite(value)
        advice = ", or for regression pass --task regression" if is_number else ""
        raise InputError(f"{where} is {value!r}. Give whole numbers or class names{advice}.")
    return tidy(str(value))


def _advice_on_rows(y: NDArray[Any]) -> str:
    if y.ndim == 2 and y.dtype.kind in "buif" and np.isin(y, (0, 1)).all():
        if (y.sum(axis=1) == 1).all():
            return "Give one label per example; for these one-hot rows, that is y.argmax(1)."
        return "Some rows mark several classes or none. For that, pass --task multi-label."
    return "Give one label per example. Several targets and masks are not supported yet."


def index_labels(labels: Sequence[str], classes: Sequence[str], where: str) -> NDArray[np.int64]:
    indices = {name: index for index, name in enumerate(classes)}
    if unknown := sorted(set(labels) - indices.keys()):
        twin = next((name for name in classes if likeness(name) == likeness(unknown[0])), None)
        hint = f" to {twin!r}" if twin else ""
        raise UnknownClass(
            f"{where} has the class {unknown[0]!r}, which is not among the known classes "
            f"({some(classes)}). Rename it{hint}, as --class-map does, or leave its examples out."
        )
    return np.array([indices[label] for label in labels], np.int64)
