"""Names of sites, classes and splits."""

import re
import shlex
import unicodedata
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from unskew.errors import InputError, UnskewWarning
from unskew.text import printable, some

T = TypeVar("T")

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_GAP = r"[\s_.-]*"
_FILLER = r"(?:set|data|dataset|images?|imgs?|files|split|seg|[0-9]{4})"
_SPLIT = re.compile(rf"(?:{_FILLER}{_GAP})*({'|'.join(SPLIT_NAMES)})(?:{_GAP}{_FILLER})*")
GAPS = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "-", "--", "?", ".", "\u2013", "\u2014"}
GAPS |= {"\\n", "#value!", "#div/0!", "#num!", "#ref!"}
"""How programs write an empty cell."""
CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
"""With the stand-ins that Python gives for bytes that are not UTF-8."""
_UNSEEN = "\u034f\u115f\u1160\u2800\ufe0e\ufe0f"
"""Characters that show nothing, besides Unicode's format characters."""


def tidy(name: str) -> str:
    """One spelling of a name: macOS writes `é` as two code points and other systems as one."""
    return unicodedata.normalize("NFC", name).strip()


def key_of(name: str) -> str:
    """Columns and their categories match whatever their letter case."""
    return tidy(name).casefold()


def code_of(text: str) -> str:
    """A category's key. Programs write a whole number as 1.0 once its column has a gap."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", key_of(text))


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


def refuse_unprintable(names: Iterable[str], kind: str, where: str) -> None:
    if odd := next(filter(_UNPRINTABLE.search, names), None):
        fault = "holds a control character" if CONTROL.search(odd) else "is not UTF-8 text"
        raise InputError(f"{printable(where)}: the {kind} {odd!r} {fault}. Rename it.")


def by_tidy_name(names: Mapping[Path, str]) -> dict[str, Path]:
    """Each site's folder or file."""
    paths: dict[str, Path] = {}
    for path, name in names.items():
        if twin := paths.get(tidy(name)):
            raise InputError(
                f"{printable(path.parent)}: {twin.name!a} and {path.name!a} give one site's "
                "name. Join them, or rename one."
            )
        paths[tidy(name)] = path
    return paths


def split_in(name: str) -> str | None:
    """The split that a folder's name means, as in `Train`, `training_set` or `val2017`."""
    match = _SPLIT.fullmatch(tidy(name).lower())
    return SPLIT_NAMES[match[1]] if match else None


def split_named(name: str, where: str) -> str:
    if (split := split_in(name)) is None:
        raise InputError(f"{where}: {name!r} is not a split. Use train, val or test.")
    return split


def order_classes(labels: Iterable[str]) -> tuple[str, ...]:
    """Distinct labels in order: by value if all are whole numbers, else alphabetically."""
    classes = sorted(set(labels))
    if all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in classes):
        classes.sort(key=int)
    return tuple(classes)


def refuse_twins(places: Mapping[str, str], kind: str, advice: str = "") -> None:
    """`places` says where each name occurs. The `advice` may hold {name} and {twin}."""
    folded: dict[str, str] = {}
    for name, place in places.items():
        if (twin := folded.setdefault(name.casefold(), name)) != name:
            raise InputError(
                f"The {kind} {twin!r} ({places[twin]}) and {name!r} ({place}) differ only by "
                "letter case. Spell them alike, or give them different names."
                + advice.format(name=name, twin=twin)
            )


def find_twins(names: Iterable[str]) -> list[tuple[str, str]]:
    firsts: dict[str, str] = {}
    pairs = ((firsts.setdefault(likeness(name), name), name) for name in names)
    return [(first, name) for first, name in pairs if first != name]


def flag(name: str, value: str) -> str:
    """As it can be pasted into a shell, whatever a column is called."""
    return f"{name} {shlex.quote(value)}"


def warn(message: str) -> None:
    warnings.warn(printable(message), UnskewWarning, stacklevel=2)


class UnknownClient(InputError):
    """The source names its sites, and the one asked for is not among them."""


def only_site(sites: Mapping[str, T], client: str | None, where: object) -> dict[str, T]:
    """All the sites, unless one is asked for."""
    if client is not None and client not in sites:
        raise UnknownClient(
            f"{where} has no site {client!r}. Choose one of: {some(sorted(sites))}."
        )
    return {name: each for name, each in sites.items() if client in (None, name)}


def spoken(role: str) -> str:
    """A column's role, as users give it."""
    return "site" if role == "client" else role
