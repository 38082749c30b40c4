"""Something that examples may share because they are of one patient."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from unskew.data.patients.words import NOBODY

Kind = Literal["column", "folder", "file"]
_WHOLE = re.compile(r"[-+]?[0-9]{1,18}")


@dataclass(frozen=True)
class Clue:
    """A column of a table, a level of folders, or a part of the files' names."""

    name: str
    """What `--column group=` calls it."""
    kind: Kind
    values: Sequence[str]
    codes: NDArray[np.int32]
    """Each example's place among the values, or -1 if it has none."""
    is_named: bool = False
    """Whether a path says in words that it is a patient's."""

    @classmethod
    def of(cls, name: str, kind: Kind, texts: Iterable[str], is_named: bool = False) -> Self:
        places: dict[str, int] = {}
        codes = np.fromiter((places.setdefault(text, len(places)) for text in texts), np.int32)
        return cls.of_codes(name, kind, [*places], codes, is_named)

    @classmethod
    def of_codes(
        cls, name: str, kind: Kind, texts: Sequence[str], codes: Any, is_named: bool = False
    ) -> Self:
        """Only the `texts` that occur become values. A gap in a frame makes 12.0 of 12."""
        places: dict[str, int] = {}
        anew = np.full(len(texts), -1, np.int32)
        for code in np.unique(codes).tolist():
            if (text := texts[code].strip()).casefold() not in NOBODY:
                anew[code] = places.setdefault(text.removesuffix(".0"), len(places))
        return cls(name, kind, [*places], anew[codes], is_named)

    @cached_property
    def counts(self) -> NDArray[np.int64]:
        return np.bincount(self.codes[self.codes >= 0], minlength=len(self.values))

    @cached_property
    def numbers(self) -> NDArray[np.int64] | None:
        """Of each value, if all are whole numbers."""
        are_whole = self.values and all(map(_WHOLE.fullmatch, self.values))
        return np.array([*map(int, self.values)]) if are_whole else None

    @property
    def repeats(self) -> bool:
        return len(self.values) < int(self.counts.sum())

    @property
    def usual_size(self) -> float:
        return float(self.counts.sum() / max(1, len(self.values)))

    def texts(self) -> list[str]:
        """By example."""
        return list(np.array([*self.values, ""], object)[self.codes])
