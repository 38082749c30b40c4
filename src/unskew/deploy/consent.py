"""What a site lets out. It is set at the site, and no packet can change it."""

from dataclasses import dataclass
from typing import Any

from unskew.deploy.protocol import Scores, Values
from unskew.deploy.reply_schema import CLASS_COUNTS, ReplySchema
from unskew.errors import InputError
from unskew.tensors import Tensors


@dataclass(frozen=True)
class Consent:
    extractor: bool = False
    """The specific branch may go to the coordinator and on to other sites."""
    statistics: bool = False
    """So may the mean and deviation of the inputs, and FedBN's local layers."""
    min_count: int = 5
    """A count below this is sent as 0, and a score on fewer examples is not sent."""

    def check(self, schema: ReplySchema, class_counts: list[int]) -> None:
        """Refuse to take part where the method cannot do without what would be withheld."""
        required = schema.required("train")
        if not self.extractor and any(name.startswith("specific.") for name in required):
            raise InputError(
                "These settings average the specific extractor, so it would have to leave this "
                "site. Allow that with --share-extractor, or ask the coordinator to set "
                "invariant_aggregation back to true."
            )
        largest = max(class_counts) if CLASS_COUNTS in required else sum(class_counts)
        if largest < self.min_count:
            raise InputError(
                f"This site would have to send a count of {largest} training examples, which is "
                f"below --min-count {self.min_count}. Add data, or lower that."
            )

    def allowed(self, schema: ReplySchema, task: str) -> Tensors:
        opted_in = self.extractor if task == "train" else self.statistics
        return schema.replies[task] if opted_in else schema.required(task)

    def tensors(self, schema: ReplySchema, task: str, tensors: Tensors) -> Tensors:
        allowed = self.allowed(schema, task)
        sent = {name: value for name, value in tensors.items() if name in allowed}
        if CLASS_COUNTS in sent:
            sent[CLASS_COUNTS] = sent[CLASS_COUNTS] * (sent[CLASS_COUNTS] >= self.min_count)
        return sent

    def values(self, values: dict[str, Any]) -> Values:
        sent = Values.of(values).given()
        if "validation" in sent and sent["validation"]["count"] < self.min_count:
            del sent["validation"]
        if test := sent.get("test"):
            if test["test"] < self.min_count:
                test |= dict.fromkeys([*Scores.model_fields, "shared"])
            test["confusion"] = [list(map(self._count, row)) for row in test["confusion"]]
            test |= {split: self._count(test[split]) for split in ("validation", "test")}
        return Values.of(sent)

    def _count(self, count: int) -> int:
        return count if count >= self.min_count else 0
