"""One client's own data between reading and splitting."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from unskew.data.federation import InputSpec
from unskew.data.images.cache import cached_images
from unskew.data.images.decoding import ExampleInfo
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
        return RawDataset(self.where, self.annotations, *cached_images(owner, self.paths, spec))
