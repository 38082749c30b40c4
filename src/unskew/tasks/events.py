"""Whether a follow-up ended in the event, from the ways in which people write that."""

import re
from collections.abc import Collection

from unskew.errors import InputError
from unskew.names import code_of
from unskew.text import some

_YES, _NO = (
    {"1", "yes", "y", "true", "t", "ja", "oui"},
    {"0", "no", "n", "false", "f", "nein", "non"},
)
_HAPPENED = {"dead", "died", "death", "deceased", "event", "failed", "failure", "observed"}
_HAPPENED |= {"relapse", "relapsed", "recurred", "recurrence", "progressed", "progression"}
_DID_NOT = {"alive", "living", "censored", "censor", "no event", "none", "lost", "survived"}
_DID_NOT |= {"lost to follow-up", "lost to follow up", "event-free", "disease-free", "diseasefree"}
_HAPPENED |= {"case", "positive", "present", "abnormal", "disease", "ill", "sick", "malignant"}
_DID_NOT |= {"control", "negative", "absent", "normal", "healthy", "well", "benign", "remission"}
_OF_CENSORING = re.compile(r"cens|cnsr|^(?!.*event\W*$).*(alive|living|surviv|free)", re.I)


def may_mark_censoring(column: str) -> bool:
    return bool(_OF_CENSORING.search(column))


def events_among(
    values: Collection[str], column: str, way_out: str, named: str = ""
) -> dict[str, bool]:
    """1 and 2 are refused, since R means censored and dead by them, and a form yes and no.

    `column` is for errors, and `named` is its header.
    """
    keys = {
        value: re.sub(r"^[01]:", "", code_of(value)) for value in values
    }  # as cBioPortal has it
    if unknown := sorted(
        v for v, key in keys.items() if key not in _YES | _NO | _HAPPENED | _DID_NOT
    ):
        raise InputError(
            f"{column} holds {some(sorted(values))}, and it is unclear whether {unknown[0]!r} is "
            f"the event. {way_out}"
        )
    if may_mark_censoring(named) and {*keys.values()} & (_YES | _NO):
        raise InputError(f"By its name, {column} may mark those who had no event. {way_out}")
    return {value: key in _YES | _HAPPENED for value, key in keys.items()}
