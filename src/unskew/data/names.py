"""Names of clients, classes and splits."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from unskew.data.federation import Indices
from unskew.errors import InputError

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_UNSEEN = "\u034f\u115f\u1160\u2800\ufe0e\ufe0f"
"""Characters that show nothing, besides Unicode's format characters."""


def tidy(name: str) -> str:
    """One spelling of a name: macOS writes `é` as two code points and other systems as one."""
    return unicodedata.normalize("NFC", name).strip()


def likeness(name: str) -> str:
    """Equal for names that a person would take for one: `Cat` and `cat`, `1` and `01` and `1.0`."""
    letters = unicodedata.normalize("NFKC", name).casefold()
    visible = "".join(c for c in letters if unicodedata.category(c) != "Cf" and c not in _UNSEEN)
    if number := re.fullmatch(r"(?:\+|(-))?0*([0-9]+?)(?:[.,]([0-9]*?)0*)?", visible.strip()):
        return f"{number[1] or ''}{number[2]}.{number[3] or ''}"
    return re.sub(r"(?<=\w)[\s_\-\u2010-\u2015]+(?=\w)", _join, visible.strip())


def _join(gap: re.Match[str]) -> str:
    """A gap counts only between digits, where `1_12` is not `11_2`."""
    around = gap.string[gap.start() - 1] + gap.string[gap.end()]
    return " " if around.isdigit() else ""


def split_named(name: str, where: str) -> str:
    if (split := SPLIT_NAMES.get(name.lower())) is None:
        raise InputError(f"{where}: {name!r} is not a split. Use train, val or test.")
    return split


def order_classes(labels: Iterable[str]) -> tuple[str, ...]:
    """Distinct labels in order: by value if all are whole numbers, else alphabetically."""
    classes = sorted(set(labels))
    if all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in classes):
        classes.sort(key=int)
    return tuple(classes)


def index_labels(labels: Sequence[str], classes: Sequence[str], where: str) -> Indices:
    indices = {name: index for index, name in enumerate(classes)}
    if unknown := sorted(set(labels) - indices.keys()):
        raise InputError(
            f"{where} has the class {unknown[0]!r}, which is not among the known classes "
            f"({some(classes)}). Rename it, or leave its examples out."
        )
    return np.array([indices[label] for label in labels], np.int64)


def refuse_case_twins(places: dict[str, str], kind: str) -> None:
    """`places` says where each name occurs."""
    seen: dict[str, str] = {}
    for name, place in places.items():
        if (twin := seen.setdefault(name.casefold(), name)) != name:
            raise InputError(
                f"The {kind} {twin!r} ({places[twin]}) and {name!r} ({place}) differ only by "
                "letter case. Spell them alike, or give them different names."
            )


class UnknownClient(InputError):
    """The source names its clients, and the one asked for is not among them."""


def unknown_client(client: str, known: Iterable[str], where: object) -> UnknownClient:
    return UnknownClient(f"{where} has no client {client!r}. Choose one of: {some(sorted(known))}.")


def some(names: Sequence[str], most: int = 12) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
