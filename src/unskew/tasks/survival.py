"""The time until an event, which for some is only known to lie beyond their follow-up."""

from bisect import bisect
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unskew.errors import InputError
from unskew.metrics import Array, survival
from unskew.metrics.calibration import SCALE_DOUBT
from unskew.metrics.uncertainty import Tested
from unskew.names import GAPS, key_of
from unskew.tasks.events import events_among, may_mark_censoring
from unskew.tasks.task import Outcome, Task
from unskew.tensors import Tensors, to_numpy

FEWEST_AT_RISK = 5
"""Beyond the time at which a site has so few left, it gives no probability."""
FEWEST_EVENTS = 5
"""A C-index of fewer is the luck of those patients, and tells how each of them ranked."""
MOST_STEPS, MOST_COMPARED = 500, 3000
MOST_RISK = 20.0


class Survival(Task):
    """The truth is a time, and 1 if the event happened then. The output is a log hazard ratio."""

    name = "survival"
    shown, choices, always_defined = ("c_index",), ("c-index",), ""
    loss_name, head, outputs = "partial_likelihood", "hazards", ("risk",)
    label_roles = ("time", "event")

    baseline: Mapping[str, Sequence[float]] = {}
    """A site's cumulative `hazards` from each of some `steps` on, and the `times` to report."""

    def texts_of_array(self, y: Any, where: str) -> list[str]:
        """From two columns, or from scikit-survival's pairs of an event and a time."""
        if names := getattr(getattr(y, "dtype", None), "names", None):
            y = np.column_stack([y[name] for name in names[::-1]])
        values = to_numpy(y, where)
        if values.ndim != 2 or values.shape[1] != 2:
            raise InputError(
                f"{where}: y has shape {values.shape}. Give a time and an event in each row."
            )
        return [f"{time}|{event}" for time, event in values.tolist()]

    def joined(self, columns: Mapping[str, Any], where: Callable[[int], str]) -> NDArray[Any]:
        (_, times), (name, events) = columns.items()
        mark = f"{name}:" * may_mark_censoring(name)  # so that it has to be explained
        pairs = zip(times, events, strict=True)
        texts = ["" if {key_of(t), key_of(e)} & GAPS else f"{t}|{mark}{e}" for t, e in pairs]
        return np.array(texts, object)

    def respelt(self, label: str, spellings: Mapping[str, str]) -> str:
        time, _, event = label.partition("|")
        keys = (key_of(event).removesuffix(".0"), key_of(event).rpartition(":")[2])
        return f"{time}|{next((spellings[key] for key in keys if key in spellings), event)}"

    def truth_of(
        self, labels: Sequence[str], names: Sequence[str], classes: Sequence[str], where: str
    ) -> Array:
        parts = [label.partition("|")[::2] for label in labels]
        way_out = "Say what each value means, as in --class-map 1=censored --class-map 2=event."
        meant = events_among(
            {event for _, event in parts}, f"{where}: the column of events", way_out
        )
        rows = [
            (self._number(t, n, where), meant[e]) for (t, e), n in zip(parts, names, strict=True)
        ]
        for (time, event), name in zip(rows, names, strict=True):
            if event and time < 0:
                raise InputError(f"{where}: the event of {name} comes at {time:g}. Correct it.")
        return np.array(rows, float).reshape(-1, 2)

    def split_strata(self, labels: Sequence[str], names: Sequence[str], where: str) -> list[str]:
        return [*map(str, self.strata(self.truth_of(labels, names, (), where)))]

    def learned(self, truth: Array) -> Array:
        """With the events less those expected at the site. Cox's score at zero sums these."""
        times, events = truth[:, :2].T
        return np.column_stack([times, events, events - survival.cumulative_hazard(times, events)])

    def loss(self, outputs: Tensor, truth: Tensor, class_weights: Tensor) -> Tensor:
        """Cox's, with the batch as the risk set. A batch is of one site, and so of one baseline."""
        risks, (times, events) = outputs[:, 0], truth[:, :2].T
        at_risk = risks.where(times >= times[:, None], -torch.inf).logsumexp(1)
        return torch.sum(events * (at_risk - risks)) / torch.sum(events).clamp(min=1)

    def validation_loss(self, outputs: Tensor, truth: Tensor, class_weights: Tensor) -> Tensor:
        stride = -(-len(outputs) // MOST_COMPARED)
        return self.loss(outputs[::stride], truth[::stride], class_weights)

    def calibration(self, outputs: Array, truth: Array, weights: Array) -> dict[str, list[float]]:
        if not len(outputs):
            return {}
        scale = survival.cox_slope(outputs[:, 0], truth[:, 0], truth[:, 1], 1.0, SCALE_DOUBT)
        return {"scale": [scale], "shift": [-scale * float(outputs.mean())]}

    def baseline_of(self, outputs: Array, known: Array) -> dict[str, list[float]]:
        """The hazards under which the examples' mean curve is Kaplan and Meier's of the site."""
        times, events = known[:, :2].T
        end = np.sort(times)[-FEWEST_AT_RISK:][0]
        if not (end > 0 and events.any()):
            return {}
        steps = np.unique(times[(events == 1) & (times <= end)])
        steps = steps[:: -(-len(steps) // MOST_STEPS) or 1]
        ratios = np.exp(np.quantile(outputs if len(outputs) else 0, np.linspace(0.005, 0.995, 100)))
        hazards = np.append(0, np.geomspace(1e-7, 1e4, 1000))
        mean = np.exp(-np.outer(hazards, ratios)).mean(1)
        wanted = np.interp(-survival.kaplan_meier(times, events, steps), -mean, hazards)
        middle = min(np.quantile(times[times > 0], 0.6), end)
        power = 10 ** np.floor(np.log10(middle))
        usual = max(size * power for size in (1, 2, 5) if size * power <= middle * (1 + 1e-9))
        return {
            "steps": steps.tolist(),
            "hazards": wanted.tolist(),
            "times": [float(usual)],
            "end": [float(end)],
        }

    def at_site(self, baseline: Mapping[str, Sequence[float]]) -> Self:
        task = copy(self)
        task.baseline = baseline
        return task

    def predicted(self, outputs: Array) -> Array:
        return torch.cat([*self.exported(*[torch.from_numpy(outputs)] * 3).values()], 1).numpy()

    def decided(self, outputs: Array) -> Array:
        return outputs

    def constant(self, truth: Array, outputs: int) -> tuple[Array, Array]:
        return np.zeros((1, 1)), np.zeros((1, 1))

    def score(self, metric: str, predicted: Array, decided: Array, truth: Array) -> float | None:
        right, every = survival.concordant_pairs(predicted[:, 0], *truth[:, :2].T)
        events = np.count_nonzero(every * truth[:, 1])
        return float(right.sum() / every.sum()) if events >= FEWEST_EVENTS else None

    def tested(
        self, metric: str, predicted: Array, decided: Array, truth: Array, groups: Array
    ) -> Tested | None:
        right, every = survival.concordant_pairs(predicted[:, 0], *truth[:, :2].T)
        pairs = max(every.sum(), 1)
        return Tested(self.strata(truth), groups, 2 * (right - right.sum() / pairs * every) / pairs)

    def is_scorable(self, truth: Array, groups: Array) -> bool:
        return len(np.unique(groups[truth[:, 1] == 1])) >= FEWEST_EVENTS

    def outcomes(
        self, predicted: Array, truth: Array, classes: Sequence[str]
    ) -> dict[str, Outcome]:
        times, events = truth[:, :2].T
        return {
            f"an event by {time:g}": Outcome(
                1 - predicted[:, place],
                events * (times <= time),
                survival.censoring_weights(times, events, time),
            )
            for place, time in enumerate(self._times, 1)
        }

    def marked(self, truth: Array, outputs: int) -> NDArray[np.bool_]:
        return np.ones((len(truth), 1), bool)

    def strata(self, truth: Array) -> Array:
        return truth[:, 1].astype(np.int64)

    def nonconformity(self, predicted: Array, truth: Array) -> Array:
        return np.zeros(len(truth))

    def within(self, reach: float, predicted: Array, classes: Sequence[str]) -> dict[str, Any]:
        raise InputError("Censored times allow no --coverage. Ask for more --times instead.")

    def texts(self, truth: Array, classes: Sequence[str]) -> list[Any]:
        if truth.shape[1] == 1:
            return super().texts(truth, classes)
        return [f"{time:g}{'' if event else '+'}" for time, event, *_ in truth.tolist()]

    def columns(self, classes: Sequence[str]) -> list[str]:
        return ["risk", *(f"survival_{time:g}" for time in self._times)]

    def exported(self, outputs: Tensor, prevalence: Tensor, thresholds: Tensor) -> Tensors:
        ratios, found = outputs.clamp(-MOST_RISK, MOST_RISK).exp(), {"risk": outputs}
        for name, time in zip(self.columns(())[1:], self._times, strict=True):
            place = bisect(self.baseline["steps"], time)
            found[name] = (-[0.0, *self.baseline["hazards"]][place] * ratios).exp()
        return found

    @property
    def _times(self) -> Sequence[float]:
        return self.baseline.get("times", ())
