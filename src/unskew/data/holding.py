"""One client's own data between reading and splitting."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from unskew.data.cache import cached_images
from unskew.data.decoding import Facts
from unskew.data.federation import InputSpec
from unskew.data.images import refuse_unsupported


@dataclass
class Entry:
    """What the user said about one example."""

    name: str
    label: str
    split: str = ""
    """Empty where the choice is left to us."""
    group: str = ""


@dataclass(frozen=True)
class Holding:
    """A client's examples, unreadable ones included. Row i of each field is the same example."""

    where: str
    """How a message refers to this client's data."""
    entries: list[Entry]
    inputs: NDArray[Any]
    facts: list[Facts]

    @property
    def readable(self) -> list[int]:
        return [row for row, fact in enumerate(self.facts) if not fact.problem]

    def described(self) -> Iterator[tuple[Entry, Facts]]:
        return zip(self.entries, self.facts, strict=True)


@dataclass
class Listing:
    """A client's image files, not yet decoded."""

    where: str
    entries: list[Entry] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)

    def add(self, path: str, entry: Entry) -> None:
        refuse_unsupported(path)
        self.paths.append(path)
        self.entries.append(entry)

    def decode(self, owner: str, spec: InputSpec) -> Holding:
        return Holding(self.where, self.entries, *cached_images(owner, self.paths, spec))
