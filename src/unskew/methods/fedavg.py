"""FedAvg (McMahan et al., 2017), and the methods that differ from it in a line."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from pydantic import Field

from unskew.methods.contract import Method, ModelSpec
from unskew.methods.phase import Phase, classification_loss
from unskew.tasks import TASKS


class FedAvg(Method):
    """`w = sum_k (n_k / N) w_k`, over all weights and buffers."""

    tasks, segments, takes_epsilon = TASKS, True, True


class Local(FedAvg):
    """Each site trains alone; the DFL paper's SingleSet."""

    def is_private(self, name: str) -> bool:
        return True


class Pooled(FedAvg):
    """One model on all the data: a reference, not a federated method."""

    pools_data = True
    # It trains on mixed batches, so one site's statistics are not the ones it knows.
    defaults: ClassVar[Mapping[str, Any]] = {"reestimate": False}


class FineTunedFedAvg(FedAvg):
    """FedAvg, after which each site fine-tunes the whole model on its own data."""

    takes_epsilon = True

    class Options(Method.Options):
        personal_rounds: int = Field(5, ge=0, description="Most rounds of fine-tuning.")
        personal_lr: float = Field(0.3, gt=0, description="Factor on `lr` while fine-tuning.")

    def __init__(self, options: Options, task: ModelSpec) -> None:
        super().__init__(options, task)
        self.personal_rounds = options.personal_rounds

    def personal_phases(self) -> Sequence[Phase]:
        return [Phase("personal", classification_loss, {"": self.options.personal_lr})]
