"""One client's own data between reading and splitting."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from numpy.typing import NDArray

from unskew.config.data import ROLES, DataSettings
from unskew.data.encoding import Field
from unskew.data.federation import InputSpec
from unskew.data.images.cache import cached_images
from unskew.data.images.decoding import ExampleInfo
from unskew.data.images.dicom.patients import Scan, patients_to_group
from unskew.data.images.files import refuse_unsupported
from unskew.data.names import key_of


@dataclass(frozen=True)
class Naming:
    """What a table calls its columns."""

    columns: dict[str, str] = field(default_factory=dict)
    """By role."""
    ignored: tuple[str, ...] = ()
    task: str = "classification"
    skip_missing: bool = False
    is_own: bool = True
    """False for the names of a finished run's data, which a later file need not have."""

    @classmethod
    def of(cls, settings: DataSettings, is_own: bool = True) -> Self:
        columns, ignored = settings.column or {}, settings.ignore_column or ()
        return cls(columns, ignored, settings.task, settings.skip_unreadable, is_own)

    def candidates(self) -> dict[str, list[str]]:
        """By role, every name that may stand in the header."""
        names = {role: [role, self.columns.get(role, role)] for role in ROLES}
        return names | {"label": [*names["label"], *self._marks]}

    def column_for(self, role: str, header: Collection[str]) -> list[str]:
        """The keys of a role's columns. Only the labels of a multi-label task have several."""
        options = [[self.columns.get(role, role)], self._marks * (role == "label")]
        options += [] if self.is_own else [[role]]
        keys = ([key_of(name) for name in names] for names in options)
        return next((each for each in keys if each and set(each) <= set(header)), [])

    @property
    def _marks(self) -> list[str]:
        return self.columns.get("label", "").split(",") if self.task == "multi-label" else []


@dataclass(slots=True)
class Annotation:
    """What the user said about one example."""

    name: str
    label: str
    split: str = ""
    """Empty where the choice is left to us."""
    group: str = ""


@dataclass(frozen=True)
class RawDataset:
    """A client's examples, unreadable ones included. Row i of each field is the same example."""

    where: str
    """How a message refers to this client's data."""
    annotations: list[Annotation]
    inputs: NDArray[Any]
    infos: list[ExampleInfo]
    fields: tuple[Field, ...] | None = None
    """Of a table, whose `inputs` are raw cells."""
    unused: Mapping[str, bool] = field(default_factory=dict)
    """The columns that play no part, and whether each looks like a group."""

    @property
    def readable(self) -> list[int]:
        return [row for row, info in enumerate(self.infos) if not info.problem]

    def described(self) -> Iterator[tuple[Annotation, ExampleInfo]]:
        return zip(self.annotations, self.infos, strict=True)


@dataclass
class Listing:
    """A client's image files, not yet decoded."""

    where: str
    annotations: list[Annotation] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    unused: Mapping[str, bool] = field(default_factory=dict)

    def add(self, path: str, annotation: Annotation) -> None:
        refuse_unsupported(path)
        self.paths.append(path)
        self.annotations.append(annotation)

    def decode(self, owner: str, spec: InputSpec) -> RawDataset:
        pixels, infos = cached_images(owner, self.paths, spec)
        return RawDataset(self.where, self._with_patients(infos), pixels, infos, unused=self.unused)

    def _with_patients(self, infos: list[ExampleInfo]) -> list[Annotation]:
        """A DICOM image that the user put in no group is in its patient's."""
        described = list(zip(self.annotations, infos, strict=True))
        scans = [Scan(a.name, a.split, i.patient) for a, i in described if i.frames and not a.group]
        patients = patients_to_group(scans, self.where)
        return [
            replace(each, group=each.group or info.patient) if info.patient in patients else each
            for each, info in described
        ]
