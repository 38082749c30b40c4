"""What a site lets out. It is set at the site, and no packet can change it."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from unskew.data import Federation, group_numbers
from unskew.data.federation import Examples
from unskew.data.floors import fewest_rows, floored, patients_by_class
from unskew.data.identities import patients_in
from unskew.deploy.protocol.packets import Test, Values
from unskew.deploy.protocol.reply_schema import ReplySchema
from unskew.deploy.protocol.wire import ProtocolError
from unskew.engine.client.folds import scorable
from unskew.engine.stages.exchange import STATISTICS
from unskew.errors import InputError, UnskewWarning
from unskew.evaluation.estimate import CROSS_VALIDATION
from unskew.methods.exchange import Part
from unskew.privacy.floor import FEWEST_PATIENTS, Floor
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
    min_count: int = FEWEST_PATIENTS
    """The fewest patients behind a count, a sum or a score that leaves."""
    others: tuple[str, ...] = ()
    """Each `--share NAME`."""

    @property
    def names(self) -> set[str]:
        flags = {"extractor": self.extractor, "statistics": self.statistics}
        return {*self.others, *(name for name in flags if flags[name])}

    def covers(self, part: Part) -> bool:
        return part.consent is None or part.consent in self.names

    def check(self, schema: ReplySchema, train: Examples, classes: int) -> None:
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
        self.check_size(schema, train, classes)

    def check_size(self, schema: ReplySchema, train: Examples, classes: int) -> None:
        measures = any(step.measures for step in schema.stages.exchanges.values())
        by_class = measures or any(part.counts for part in schema.all_parts())
        task = TASKS[schema.stages.method.task.settings.task]
        largest = patients_in(group_numbers(train))
        if by_class and task.is_single_label:
            largest = int(patients_by_class(train, task, classes).max())
        elif by_class and largest >= self.min_count:
            floor = Floor(self.min_count)
            largest = patients_in(group_numbers(floored(train, task, classes, floor, False)))
        if largest < self.min_count:
            raise InputError(
                f"What this site would send rests on {largest} patients in training, which is "
                f"below --min-count {self.min_count}. Add data, or lower that."
            )

    def tensors(self, schema: ReplySchema, task: str, tensors: Tensors, train: Examples) -> Tensors:
        """What may leave of a reply. It is just what `--dry-run` lists."""
        parts = schema.parts(task)
        if unlisted := sorted(tensors.keys() - parts.keys()):
            raise ProtocolError(f"its method made the tensor {unlisted[0]}, which is not declared")
        return {
            name: value * (value >= self._fewest_rows(train)) if parts[name].counts else value
            for name, value in tensors.items()
            if self.covers(parts[name])
        }

    def values(self, values: dict[str, Any], data: Federation, is_private: bool) -> Values:
        """`data` is the site's. Under differential privacy, no score and no count leaves."""
        sent, (client,) = Values.of(values).given(), data.clients.values()

        def shows(examples: Examples) -> bool:
            return not is_private and patients_in(group_numbers(examples)) >= self.min_count

        if "validation" in sent and not shows(client.validation):
            del sent["validation"]
        if test := sent.get("test"):
            if not shows(client.test):
                test |= dict.fromkeys([*Test.of(test).metrics, "shared"])
            for label, row in enumerate(test["confusion"] or ()):
                fewest = self._fewest_rows(
                    client.test.take(np.flatnonzero(client.test.labels == label))
                )
                row[:] = [count if count >= fewest and not is_private else 0 for count in row]
            test |= {split: test[split] * shows(each) for split, each in client.splits().items()}
            is_shown = (
                not is_private and _fewest_scored(test.get("estimate"), data) >= self.min_count
            )
            test["estimate"] = self._estimate(test) if is_shown else None
        return Values.of(sent)

    def _estimate(self, test: dict[str, Any]) -> dict[str, Any] | None:
        """Its counts must not give away a split's that is withheld."""
        found, shown = test.get("estimate"), test["train"] + test["validation"] + test["test"]
        if not found:
            return None
        if self.min_count > 1:  # or no count is a secret
            found = {key: _rounded(value) for key, value in found.items()}
        return dict(found) | {key: min(found[key], shown) for key in ("examples", "groups")}

    def _fewest_rows(self, examples: Examples) -> int:
        return fewest_rows(group_numbers(examples), max(self.min_count, 1))


def _fewest_scored(found: dict[str, Any] | None, federation: Federation) -> int:
    """The number of patients in the smallest class that an estimate rests on."""
    if not found:
        return 0
    (client,) = federation.clients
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
