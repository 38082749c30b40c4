"""What a task must say: how its labels are read, learned, scored and written."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unskew.errors import InputError
from unskew.metrics import METRICS, Array
from unskew.metrics.uncertainty import Tested
from unskew.names import key_of
from unskew.registry import Registry
from unskew.tensors import Tensors, to_numpy

RANGES = 4
"""Splits are stratified by this many ranges of a value."""


class Outcome(NamedTuple):
    """Something that happens or does not, with the probability that a model gave it."""

    probabilities: Array
    happened: Array
    weights: Array


class Task:
    """The base of every task. A subclass with a `name` can be used as `task=NAME`.

    As it stands, an example has one number and a model one output, so a task of that kind needs
    only its metrics, `loss` and `score`. An example's *truth* is a row with a value per output, or
    with `is_single_label` the number of its class.
    """

    name: ClassVar[str]
    shown: ClassVar[tuple[str, ...]]
    """The metrics that `score` knows."""
    choices: ClassVar[tuple[str, ...]]
    """Those that `--metric` may be, the default first. Each is at most 1, and better if higher."""
    errors: ClassVar[tuple[str, ...]] = ()
    """Those that are in the label's units, and better if lower. The rest are shown in %."""
    always_defined: ClassVar[str]
    """One that has a value on any examples whose outputs are finite, or empty."""
    loss_name: ClassVar[str] = "loss"
    head: ClassVar[str | None] = None
    """The head that solves it in closed form. Without one it is trained, and `assess` refuses."""
    outputs: ClassVar[tuple[str, ...]] = ("value",)
    """Their names, unless it `has_classes`."""
    label_roles: ClassVar[tuple[str, ...]] = ()
    """Those of `--column`, where a label takes several columns that `joined` makes one."""
    has_classes: ClassVar[bool] = False
    """Whether each output stands for a class that the labels name, and gives its probability."""
    is_single_label: ClassVar[bool] = False
    """Whether an example has just one of those."""
    has_masks: ClassVar[bool] = False
    """Whether the classes are marked pixel by pixel."""
    is_standardised: ClassVar[bool] = False
    """Whether models learn the value less the federation's mean, and over its deviation."""
    private_descent: ClassVar[tuple[float, float] | None] = None
    """For DP-SGD on a linear head: how far the noise of all steps may move an output, and the
    highest stable rate over the root of the number of features. It needs a canonical `link`."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            TASKS.add(cls.name, cls())

    @property
    def is_multi_label(self) -> bool:
        return self.has_classes and not self.is_single_label

    # Reading labels

    def texts_of_array(self, y: Any, where: str) -> list[str]:
        """From labels in memory to the text that a table would hold."""
        values = to_numpy(y, where)
        if values.ndim == 0 or values.size != len(values):
            raise InputError(f"{where}: y has shape {values.shape}. Give one number per example.")
        return list(map(str, values.ravel().tolist()))

    def joined(self, columns: Mapping[str, Any], where: Callable[[int], str]) -> NDArray[Any]:
        """The labels' texts, from those of several columns. `where` names a row."""
        raise NotImplementedError

    def respelt(self, label: str, spellings: Mapping[str, str]) -> str:
        """Under `class_map`, whose old spellings are given as keys."""
        return "|".join(spellings.get(key_of(name), name) for name in self.classes_in(label))

    def classes_in(self, label: str) -> list[str]:
        """The classes that a label's text names."""
        return [label]

    def truth_of(
        self, labels: Sequence[str], names: Sequence[str], classes: Sequence[str], where: str
    ) -> Array:
        """From the labels' texts. `names` and `where` are for errors."""
        pairs = zip(labels, names, strict=True)
        return np.array([self._number(*pair, where) for pair in pairs]).reshape(-1, 1)

    def split_strata(self, labels: Sequence[str], names: Sequence[str], where: str) -> list[str]:
        """For each example, a text that it shares with those that splits must spread evenly."""
        values = self.truth_of(labels, names, (), where)[:, 0]
        cuts = np.quantile(values, np.arange(1, RANGES) / RANGES)
        return list(map(str, cuts.searchsorted(values)))

    # Learning

    def learned(self, truth: Array) -> Array:
        """One site's truth as models get it. A head fits the last columns, one for each output."""
        return truth

    def loss(self, outputs: Tensor, truth: Tensor, class_weights: Tensor) -> Tensor:
        """The mean over a batch."""
        raise NotImplementedError

    def validation_loss(self, outputs: Tensor, truth: Tensor, class_weights: Tensor) -> Tensor:
        return self.loss(outputs, truth, class_weights)

    def loss_of_guessing(self, class_counts: Tensor) -> float | None:
        """That of a model which ignores its input, if it is known and a perfect one has 0."""
        return None

    def link(self, outputs: Tensor) -> Tensor:
        """From a model's outputs to its probabilities or values."""
        return outputs

    def calibration(self, outputs: Array, truth: Array, weights: Array) -> dict[str, list[float]]:
        """Any `scale`, `shift` and `prevalence` of a site's `Rule`, from held-out outputs."""
        return {}

    def baseline_of(self, outputs: Array, known: Array) -> dict[str, list[float]]:
        """What else a site's predictions need, from calibrated outputs and the truth it knows."""
        return {}

    def at_site(self, baseline: Mapping[str, Sequence[float]]) -> Self:
        """The task that predicts with such a baseline."""
        return self

    # Scoring

    @property
    def stored(self) -> tuple[str, ...]:
        """Results keep the keys of classification under every task."""
        return tuple(dict.fromkeys([*METRICS, *self.shown]))

    def predicted(self, outputs: Array) -> Array:
        """`link`, for arrays."""
        return self.link(torch.from_numpy(outputs)).numpy()

    def decided(self, outputs: Array) -> Array:
        """In the form of the truth."""
        return self.predicted(outputs)

    def constant(self, truth: Array, outputs: int) -> tuple[Array, Array]:
        """What is predicted and decided for any example, by one who knows only these truths."""
        mean = truth.mean(0, keepdims=True)
        return mean, mean

    def score(self, metric: str, predicted: Array, decided: Array, truth: Array) -> float | None:
        """On at least one example, with finite predictions. None where it is undefined."""
        raise NotImplementedError

    def scores(
        self, predicted: Array, decided: Array, truth: Array, *metrics: str
    ) -> dict[str, Any]:
        """Every stored metric, of which only those named, if any, are worked out."""
        is_sound = len(truth) and np.isfinite(predicted).all()
        wanted = (metrics or self.shown) if is_sound else ()
        found = {metric: self.score(metric, predicted, decided, truth) for metric in wanted}
        finite = {metric: v for metric, v in found.items() if v is not None and math.isfinite(v)}
        return dict.fromkeys(self.stored) | finite

    def tested(
        self, metric: str, predicted: Array, decided: Array, truth: Array, groups: Array
    ) -> Tested | None:
        """What each example did to the score. Without that, the score has no interval."""
        return None

    def is_scorable(self, truth: Array, groups: Array) -> bool:
        """Whether enough patients bear on a score for it to be shown."""
        return True

    def outcomes(
        self, predicted: Array, truth: Array, classes: Sequence[str]
    ) -> dict[str, Outcome]:
        """Those whose calibration and net benefit are judged. Of two classes it is the second."""
        if not self.has_classes:
            return {}
        held, ones = self.marked(truth, len(classes)), np.ones(len(truth))
        places = [1] if self.is_single_label and len(classes) == 2 else range(len(classes))
        return {classes[k]: Outcome(predicted[:, k], 1.0 * held[:, k], ones) for k in places}

    def marked(self, truth: Array, outputs: int) -> NDArray[np.bool_]:
        """Whether each example has each class."""
        return np.ones(truth.shape, bool)

    def strata(self, truth: Array) -> Array:
        """A number for each example, which is equal for those that are alike in their truth."""
        return np.zeros(len(truth), np.int64)

    def nonconformity(self, predicted: Array, truth: Array) -> Array:
        """How far a conformal answer must reach to hold each example's truth."""
        return np.asarray(np.abs(predicted - truth)[:, 0])

    # Writing predictions

    def texts(self, truth: Array, classes: Sequence[str]) -> list[Any]:
        """As a CSV shows them."""
        return list(truth[:, 0].tolist())

    def columns(self, classes: Sequence[str]) -> list[str]:
        """Of a prediction."""
        return list(self.outputs)

    def cells(self, text: Any, predicted: Array, decided: Any) -> list[Any]:
        """One example's `columns`."""
        return [float(f"{value:.7g}") for value in predicted]

    def within(self, reach: float, predicted: Array, classes: Sequence[str]) -> dict[str, Any]:
        """The columns that a conformal answer adds for one example."""
        ends = {"low": predicted[0] - reach, "high": predicted[0] + reach}
        return {end: float(f"{value:.7g}") for end, value in ends.items()}

    def exported(self, outputs: Tensor, prevalence: Tensor, thresholds: Tensor) -> Tensors:
        """The outputs of an ONNX file. `thresholds` are NaN for the classes that have none."""
        return {"value": self.link(outputs)}

    def _number(self, label: str, name: str, where: str) -> float:
        try:
            # A comma before three digits may mark thousands as well.
            value = float(re.sub(r",(?!\d{3}$)(?=\d+$)", ".", label))
        except ValueError:
            value = math.nan
        if not abs(value) < 1e30:
            raise InputError(
                f"{where}: the label of {name} is {label!r}, but {self.name} needs a number. "
                "Correct it, or remove that example."
            )
        return value


TASKS: Registry[Task] = Registry("task", "unskew.tasks")
