"""DFL's two branches in closed form. This method is ours, and not the paper's."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from pydantic import Field
from torch import Tensor, nn

from unskew.encoders.curves import Curves
from unskew.encoders.networks import Classifier
from unskew.heads.head import Beside
from unskew.methods.closed_form import (
    ClosedForm,
    check_features,
    extracted,
    head_for,
    inputs_themselves,
    zero_head,
)
from unskew.methods.contract import Method, ModelSpec
from unskew.methods.exchange import Exchange, Exchanges, Part
from unskew.methods.phase import Phase
from unskew.tasks import TASKS


class LinearBranches(Classifier):
    """`head` is the invariant branch, and `specific` what a site adds to it."""

    def __init__(self, extractor: nn.Module, features: int, classes: int) -> None:
        super().__init__(extractor, features, classes)
        self.specific = zero_head(features, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.logits(self.extractor(x))

    def logits(self, features: Tensor) -> Tensor:
        logits: Tensor = self.head(features) + self.specific(features)
        return logits


class LinearDFL(Method):
    """On vectors or a frozen backbone it has one exchange of sums, and no round.

    A backbone that is not frozen is first trained as in FedAvg.
    """

    class Options(Method.Options):
        head: str | None = Field(
            None, description="The head to solve, in place of the task's usual one."
        )

        curves: bool = Field(
            True,
            description="On a table, also try curves and interactions, except under epsilon.",
        )

    defaults: ClassVar[Mapping[str, Any]] = {"reestimate": False}
    freezes = takes_epsilon = True
    tasks = TASKS

    def __init__(self, options: Any, task: ModelSpec) -> None:
        super().__init__(options, task)
        self.trains = task.settings.trains_part or not task.input.is_features
        self.features = task.features if self.trains else task.input_shape[0]
        check_features(self.features)
        bends = options.curves and task.table and not (self.trains or task.settings.epsilon)
        self.curves = Curves(task.table) if bends else None
        if self.curves and self.curves.features == self.features:  # there is no room for any
            self.curves = None
        self.features = self.curves.features if self.curves else self.features
        beside = Beside(self.features - task.beside, self.features) if task.beside else None
        head = head_for(task, options.head, self.curves or beside)
        self.final_head = None if self.trains else head
        self.closed_form = ClosedForm(
            task,
            head,
            extracted if self.trains else inputs_themselves,  # the head adds any curves itself
            self.features,
            "head",
            "specific.head",
            is_final=not self.trains,
        )

    def network(self) -> nn.Module:
        return LinearBranches(self._extractor(), self.features, self.task.classes)

    def shared_network(self) -> nn.Module:
        return Classifier(self._extractor(), self.features, self.task.classes)

    def is_private(self, name: str) -> bool:
        return name.startswith("specific.")

    def exchanges(self) -> Exchanges:
        if not self.trains:
            return Exchanges(opening=self._solution(self.closed_form))
        round = Exchange("train", {"": Part("mean")})
        return Exchanges(round=round, closing=self._solution(self.closed_form))

    def personal_phases(self) -> Sequence[Phase]:
        return []

    def _solution(self, closed_form: ClosedForm) -> list[Exchange]:
        return closed_form.exchanges()

    def _extractor(self) -> nn.Module:
        if self.trains:
            return self.task.extractor()
        return copy.deepcopy(self.curves) or nn.Identity()


class LinearLocal(LinearDFL):
    """The same model from each site's own data alone, which shows what joining gains."""

    def is_private(self, name: str) -> bool:
        return True

    def _solution(self, closed_form: ClosedForm) -> list[Exchange]:
        return [closed_form.solving()]
