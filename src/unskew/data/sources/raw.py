"""One client's own data between reading and splitting."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from numpy.typing import NDArray

from unskew.data.federation import InputSpec
from unskew.data.images.cache import cached_images
from unskew.data.images.decoding import ExampleInfo
from unskew.data.images.dicom.patients import Scan, patients_to_group
from unskew.data.images.files import refuse_unsupported


@dataclass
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

    def add(self, path: str, annotation: Annotation) -> None:
        refuse_unsupported(path)
        self.paths.append(path)
        self.annotations.append(annotation)

    def decode(self, owner: str, spec: InputSpec) -> RawDataset:
        pixels, infos = cached_images(owner, self.paths, spec)
        return RawDataset(self.where, self._with_patients(infos), pixels, infos)

    def _with_patients(self, infos: list[ExampleInfo]) -> list[Annotation]:
        """A DICOM image that the user put in no group is in its patient's."""
        described = list(zip(self.annotations, infos, strict=True))
        scans = [Scan(a.name, a.split, i.patient) for a, i in described if i.frames and not a.group]
        patients = patients_to_group(scans, self.where)
        return [
            replace(each, group=each.group or info.patient) if info.patient in patients else each
            for each, info in described
        ]
