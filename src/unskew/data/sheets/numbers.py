"""Numbers as people write them: with either decimal mark, in groups of digits, or as a bound."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

_LEAD = r"^[-+]?[1-9]\d{0,2}"
_PLAIN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_FULL_WIDTH = "^[\uff01-\uff1f -?]*[\uff10-\uff19][\uff01-\uff1f -?]*$"
_SPACE = "[ \u00a0\u202f'\u2019]"


class Numbers(NamedTuple):
    values: NDArray[np.float64]
    """NaN for a text that is no number. A lone mark is taken to be the decimal one."""
    unsure: NDArray[np.str_]
    """The mark of each number such as 1,250, which may also be a thousand times as large."""
    marks: set[str]
    """The decimal marks that the others show, with an empty one for a whole number."""


def decimal_mark(own: set[str], in_file: set[str], unsure: set[str]) -> str | None:
    """For a column's `unsure` marks, by its other cells or else by the file's. None if unclear."""
    if shown := own - {""}:
        return min(shown) if len(shown) == 1 else None
    usual = in_file - {""}
    if usual == {"."}:
        return "."
    # Beside 950, a 1,250 is likelier to be 1250, whatever the other columns do.
    return "," if usual == {","} == unsure and not own else None


def read_numbers(texts: Any) -> Numbers:
    """From an Arrow array. A bound such as <5 counts as its limit, which keeps its rank."""

    def matches(pattern: str) -> Any:
        return pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)

    def replaced(chosen: Any, pattern: str, new: str) -> Any:
        if not chosen.any():
            return texts
        return pc.if_else(chosen, pc.replace_substring_regex(texts, pattern, new), texts)

    if (is_wide := matches(_FULL_WIDTH)).any():
        texts = pc.if_else(is_wide, pc.utf8_normalize(texts, "NFKC"), texts)
    texts = pc.replace_substring_regex(pc.utf8_trim_whitespace(texts), r"^([<>]=?|[≤≥])\s*", "")
    texts = pc.replace_substring(texts, "\u2212", "-")
    texts = replaced(matches(rf"{_LEAD}({_SPACE}\d{{3}})+([.,]\d+)?$"), _SPACE, "")
    unsure = np.select([matches(rf"{_LEAD}[{mark}]\d{{3}}$") for mark in ".,"], [*".,"], "")
    is_sure = unsure == ""
    english = matches(rf"{_LEAD}(,\d{{3}})+(\.\d*)?$") & is_sure
    german = matches(rf"{_LEAD}(\.\d{{3}})+(,\d+)?$") & is_sure
    has_comma = matches(r"^[-+]?\d*,\d+([eE][-+]?\d+)?$") & ~english
    found = {
        ".": english | (matches(r"^[-+]?\d*\.\d+$") & is_sure),
        ",": german | (has_comma & is_sure),
        "": matches(r"^[-+]?\d+$"),
    }
    texts = replaced(english, ",", "")
    texts = replaced(german, r"\.", "")
    texts = replaced(german | has_comma, ",", ".")
    values = pc.if_else(matches(_PLAIN), texts, None).cast("float64").to_numpy(zero_copy_only=False)
    return Numbers(np.asarray(values), unsure, {mark for mark in found if found[mark].any()})
