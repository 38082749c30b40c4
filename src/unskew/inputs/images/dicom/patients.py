"""Which patient IDs and studies are fit to be groups. They are held only as hashes."""

import re
from collections.abc import Sequence

from unskew.inputs.example import ExampleInfo, digest

_PLACEHOLDER = re.compile(
    r"0*|x+|na|nan|nil|none|null|unknown|missing|removed|redacted|dummy|test|deidentified"
    r"|anon(ym(ous|i[sz]ed)?)?(patient)?(id)?|(no)?(patient)?(id)?"
)


def patient_key(patient_id: str, study_uid: str = "") -> str:
    """The hashes of both, with a slash between. Empty if neither is real."""
    return f"{_hashed('patient', patient_id)}/{_hashed('study', study_uid)}".removesuffix("/")


def patients_of(scans: Sequence[ExampleInfo]) -> list[str]:
    return _telling([scan.patient.partition("/")[0] for scan in scans])


def studies_of(scans: Sequence[ExampleInfo]) -> list[str]:
    return _telling([scan.patient.partition("/")[2] for scan in scans])


def _hashed(kind: str, text: str) -> str:
    """Empty for no ID, and for what anonymisers write in its place."""
    if _PLACEHOLDER.fullmatch(re.sub(r"[\W_]", "", text.casefold())):
        return ""
    return digest(f"{kind} {text.strip()!a}".encode())


def _telling(keys: list[str]) -> list[str]:
    """Some anonymisers give all of a site's images the same."""
    held = [*filter(None, keys)]
    return [""] * len(keys) if len(set(held)) == 1 < len(held) else keys
