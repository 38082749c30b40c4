"""FENDA-FL (Tavakoli et al., 2024)."""

from torch import nn

from unskew.encoders.networks import Classifier, TwoBranch
from unskew.methods.contract import Method
from unskew.tasks import TASKS


class FENDA(Method):
    """An averaged extractor and a private one, under a private head, with the task's loss alone.

    It has DFL's two branches and none of DFL's losses.
    """

    tasks, segments = TASKS, True

    def network(self) -> nn.Module:
        task = self.task
        shared, private = task.extractor(), task.extractor()
        return TwoBranch(shared, Classifier(private, task.features, task.classes), nn.ModuleDict())

    def is_private(self, name: str) -> bool:
        return not name.startswith("extractor.")
