"""Which patient IDs are fit to be groups. They are held only as hashes."""

import hashlib
import re
from collections.abc import Sequence
from typing import NamedTuple

from unskew.data.names import warn

_PLACEHOLDER = re.compile(
    r"0*|x+|na|nan|nil|none|null|unknown|missing|removed|redacted|dummy|test|deidentified"
    r"|anon(ym(ous|i[sz]ed)?)?(patient)?(id)?|(no)?(patient)?(id)?"
)
_ADVICE = "To keep each patient in one split, list the images in a manifest with a `group` column."


class Scan(NamedTuple):
    name: str
    split: str
    """Empty where the choice is left to us."""
    patient: str


def patient_key(patient_id: str) -> str:
    """Empty for no ID, and for what anonymisers write in its place."""
    if _PLACEHOLDER.fullmatch(re.sub(r"[\W_]", "", patient_id.casefold())):
        return ""
    return hashlib.sha256(f"patient {patient_id.strip()!a}".encode()).hexdigest()[:32]


def patients_to_group(scans: Sequence[Scan], where: str) -> set[str]:
    """Those of one client's patients whose images belong together. It warns of the rest."""
    patients = {scan.patient for scan in scans} - {""}
    if nameless := [scan.name for scan in scans if not scan.patient]:
        warn(
            f"{where}: {len(nameless)} DICOM images, such as {nameless[0]}, have no patient ID or "
            f"only a placeholder, so they are not grouped. {_ADVICE}"
        )
    if len(patients) == 1 and len(scans) - len(nameless) > 1:
        warn(
            f"{where}: the DICOM images all have one patient ID, as after some anonymisers, so "
            f"they are not grouped by it. {_ADVICE}"
        )
        return set()
    return patients - _in_two_splits(scans, where)


def _in_two_splits(scans: Sequence[Scan], where: str) -> set[str]:
    """The user's splits win over groups that the user never named."""
    firsts: dict[str, Scan] = {}
    pairs = {
        scan.patient: (first, scan)
        for scan in scans
        if scan.patient and scan.split
        if (first := firsts.setdefault(scan.patient, scan)).split != scan.split
    }
    if pairs:
        one, other = next(iter(pairs.values()))
        warn(
            f"{where}: your splits separate the images of {len(pairs)} patients, such as "
            f"{one.name} ({one.split}) and {other.name} ({other.split}). Scores may be too high."
        )
    return set(pairs)
