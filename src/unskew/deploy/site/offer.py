"""The examples that stand behind all that a site sends in one run."""

from dataclasses import dataclass
from functools import cached_property

from unskew.data import Examples, Federation
from unskew.data.floors import floored, patients_by_class
from unskew.data.scaling import Sums, identifying_columns, sums_of
from unskew.privacy.floor import Floor
from unskew.tasks import TASKS, Task


@dataclass(frozen=True)
class Offer:
    data: Federation
    """Of this site alone."""
    floor: Floor

    @property
    def train(self) -> Examples:
        (client,) = self.data.clients.values()
        return client.train

    @property
    def task(self) -> Task:
        return TASKS[self.data.spec.task]

    @cached_property
    def visible(self) -> Examples:
        """As a method measures them. Were the summaries of others, the difference would tell."""
        classes, has_cells = len(self.data.classes), self.train.input.is_features
        return floored(self.train, self.task, classes, self.floor, has_cells)

    @cached_property
    def patients(self) -> dict[str, int]:
        """In training, by class."""
        counts = patients_by_class(self.train, self.task, len(self.data.classes))
        return dict(zip(self.data.classes, counts.tolist(), strict=True))

    @property
    def classes(self) -> tuple[str, ...]:
        """Those that may be named."""
        if self.floor.patients <= 1:
            return self.data.classes
        return tuple(name for name, count in self.patients.items() if count >= self.floor.patients)

    def sums(self) -> Sums:
        return sums_of(
            self.visible, self.task.name, identifying_columns(self.train), self.floor.patients
        )
