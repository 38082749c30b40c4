"""What a site lets out. It is set at the site, and no packet can change it."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from unskew.data import Federation, group_numbers
from unskew.deploy.protocol.packets import Test, Values
from unskew.deploy.protocol.reply_schema import ReplySchema
from unskew.deploy.protocol.wire import ProtocolError
from unskew.engine.client.folds import scorable
from unskew.engine.stages.exchange import STATISTICS
from unskew.errors import InputError, UnskewWarning
from unskew.evaluation.estimate import CROSS_VALIDATION
from unskew.methods.exchange import Part
from unskew.tasks import TASKS
from unskew.tensors import Tensors
from unskew.text import suggest

_DECIMALS = 2
"""Of an estimate. An exact score is a fraction, from which the counts can be worked out."""


@dataclass(frozen=True)
class Consent:
    extractor: bool = False
    """`--share-extractor`, which is `--share extractor`."""
    statistics: bool = False
    """`--share-statistics`, which is `--share statistics`."""
    min_count: int = 5
    """A count below this is sent as 0, and a score on fewer examples is not sent."""
    others: tuple[str, ...] = ()
    """Each `--share NAME`."""

    @property
    def names(self) -> set[str]:
        flags = {"extractor": self.extractor, "statistics": self.statistics}
        return {*self.others, *(name for name in flags if flags[name])}

    def covers(self, part: Part) -> bool:
        return part.consent is None or part.consent in self.names

    def check(self, schema: ReplySchema, class_counts: list[int]) -> None:
        """Refuse to take part where the method cannot do without what would be withheld."""
        for name in sorted(set(self.others) - {*schema.consents(), STATISTICS}):
            message = f"The method asks for no consent named {name!r}."
            # Else the site would withhold what it means to share, and the study would be weaker.
            if meant := suggest(name, set(schema.consents()) - self.names):
                raise InputError(f"{message}{meant} Correct --share, or leave it out.")
            warnings.warn(message, UnskewWarning, stacklevel=1)
        parts = schema.all_parts()
        lacking = {p.consent for p in parts if not (p.optional or self.covers(p))}
        if lacking := lacking | ({STATISTICS} - self.names if schema.agrees_on_scale else set()):
            flags = " ".join(sorted(f"--share {name}" for name in lacking))
            raise InputError(
                f"With these settings the method cannot do without tensors that this site has not "
                f"allowed to leave. Allow them with {flags}; --dry-run lists them first."
            )
        measures = any(step.exchange.measure for step in schema.stages.exchanges.values())
        by_class = measures or any(part.counts for part in parts)
        largest = max(class_counts) if by_class else sum(class_counts)
        if largest < self.min_count:
            raise InputError(
                f"This site would have to send a count of {largest} training examples, which is "
                f"below --min-count {self.min_count}. Add data, or lower that."
            )

    def tensors(self, schema: ReplySchema, task: str, tensors: Tensors) -> Tensors:
        """What may leave of a reply. It is just what `--dry-run` lists."""
        parts = schema.parts(task)
        if unlisted := sorted(tensors.keys() - parts.keys()):
            raise ProtocolError(f"its method made the tensor {unlisted[0]}, which is not declared")
        return {
            name: value * (value >= self.min_count) if parts[name].counts else value
            for name, value in tensors.items()
            if self.covers(parts[name])
        }

    def values(self, values: dict[str, Any], is_private: bool = False, fewest: int = 0) -> Values:
        """Under differential privacy, no score and no count leaves. `fewest` is `fewest_scored`."""
        sent = Values.of(values).given()
        if is_private and (test := sent.get("test")):
            test |= dict.fromkeys(["train", "validation", "test"], 0) | {"estimate": None}
            test["confusion"] = test["confusion"] and [[0] * len(row) for row in test["confusion"]]
        if "validation" in sent and sent["validation"]["count"] < self.min_count:
            del sent["validation"]
        if test := sent.get("test"):
            if test["test"] < self.min_count:
                test |= dict.fromkeys([*Test.of(test).metrics, "shared"])
            if test["confusion"] is not None:
                test["confusion"] = [list(map(self._count, row)) for row in test["confusion"]]
            test |= {split: self._count(test[split]) for split in ("validation", "test")}
            test["estimate"] = self._estimate(test) if fewest >= self.min_count else None
        return Values.of(sent)

    def _estimate(self, test: dict[str, Any]) -> dict[str, Any] | None:
        """Its counts must not give away a split's that is withheld."""
        found, shown = test.get("estimate"), test["train"] + test["validation"] + test["test"]
        if not found:
            return None
        if self.min_count > 1:  # or no count is a secret
            found = {key: _rounded(value) for key, value in found.items()}
        return dict(found) | {key: min(found[key], shown) for key in ("examples", "groups")}

    def _count(self, count: int) -> int:
        return count if count >= self.min_count else 0


def fewest_scored(values: dict[str, Any], federation: Federation, client: str) -> int:
    """The number of patients in the smallest class that the estimate among `values` rests on."""
    if not (found := values.get("test", {}).get("estimate")):
        return 0
    scored, task = federation.clients[client].test, federation.spec.task
    if found["by"] == CROSS_VALIDATION and (rows := scorable(federation, client)):
        scored = rows[0].take(np.flatnonzero(rows[1]))
    groups = group_numbers(scored)
    if not TASKS[task].has_classes or not len(scored):
        return len(np.unique(groups))
    held = TASKS[task].marked(scored.truth, len(federation.classes)).T
    return min(len(np.unique(groups[rows])) for rows in (*held, *~held) if rows.any())


def _rounded(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_rounded(each) for each in value]
    return round(value, _DECIMALS) if isinstance(value, float) else value
