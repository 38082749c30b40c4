"""The words by which headers, folders and files name a patient."""

import re
import unicodedata
from typing import Literal

from unskew.names import GAPS, likeness

Meaning = Literal["patient", "part", "identifier", ""]
"""A part is of one patient, such as a lesion. Another identifier may be anything's."""

NOBODY = GAPS | {"none", "nil", "unknown", "missing"}
"""Cells that name no group."""

_PERSON = (
    "patient(?:en|in|e)?|paciente|paziente|pacjenta?|pacient|pasient|potilas|proband(?:en)?"
    "|subject|subj|sujet|sujeto|soggetto|participante?|teilnehmer|persona?|individual|donor"
    "|volunteer|respondent|пациента?|患者|病人|受试者|被験者|환자"
)
_RECORD = "mrn|pid|ptid|usubjid|ssn|nhs|nhi|ipp|nhc|bsn|cpr|personnummer|病历号|病案号"
_SHORT = "p|pt|pat|sub|hasta|hospital(?=n[ou])|medicalrecord|chart|dossier|historia|member|animal"
"""These mean other things alone, as PT does a clotting time."""
_PART = "case|caso|fall|lesion|study|slide|specimen|record|admission|encounter|accession|video"
_MARK = (
    "id|uid|uuid|no|nr|nbr|num|number|nummer|numero|name|nom|nome|nombre|code|codigo|codice|key"
    "|identifier|identifiant|ref|hash|номер|编号|番号|姓名|号|번호"
)
_LEAD = f"{_MARK}|n|de|del|du|do|anon|anonymi[sz]ed|pseudo|unique|hashed|study|hospital"
_PATIENT_HEADER = re.compile(
    rf"(?:{_LEAD})*(?:{_PERSON}|{_RECORD})(?:{_MARK})*|(?:{_SHORT})(?:{_MARK})+"
    rf"|.*(?<!in)(?<!out)(?:{_PERSON})s?(?:{_MARK})+|pseudonym"
)
_PART_HEADER = re.compile(
    rf"(?:{_PART}|group)(?:instance)?(?:{_MARK})+|case|lesion|study|slide|groups|u?u?id|identifier"
)
_IDENTIFIER = re.compile(r"(?i:(?:^|[\W_])(?:id|uid|mrn))$|[a-z]I[Dd]$")
_UNITS = ("patient", "subject", "lesion", "case", "study", "participant", "person", "slide")
_NUMBERED = re.compile(
    rf"(?<![^\W\d_])(?:{_PERSON}|{_RECORD}|p|pt|pat|sub|case|id)[\W_]*(?:id|no|nr)?[\W_]*\d+"
    rf"|(?<![^\W\d_])(?:{_PERSON})[\W_]+(?!img)[^\W\d_]{{1,3}}\d+",
    re.I,
)
_SITE_HEADER = re.compile(
    "(?:study|trial|recruiting|treating|source|medical)?"
    "(?:client|site|hospital|hopital|clinic|clinica|klinik|krankenhaus|ospedale|centre|center"
    f"|centro|zentrum|institution|institute|facility|practice)s?(?:{_MARK})*"
)
_STAFF = "doctor|dr|physician|gp|consultant|surgeon|nurse|clinician|radiologist|pathologist|arzt"
_SOMEBODY = (
    f"{_PERSON}|{_STAFF}|pt|pat|mother|father|kin|contact|carer|guardian|user"
    "|first|last|family|given|middle|maiden|full|sur|fore|nick|vor|nach|familien"
)
_PERSONAL = re.compile(
    rf"(?:referring|attending|treating)?(?:{_STAFF})|name|nom|nome|nombre|имя"
    rf"|.*(?:(?:{_SOMEBODY})s?name|(?:name|nom|nome|nombre)(?:of|du|del|de)?(?:the)?(?:{_SOMEBODY})"
    "|prenom|cognome|apellido|sobrenome|initials|фамилия|姓名|氏名|add?ress|email|phone|telefon"
    "|postcode|postalcode|zipcode|dateofbirth|birthdate).*|dob|zip"
)
_LOT = re.compile(
    r"(?:\D*[\W_])?(?:19|20)\d\d(?:\W?[01]\d(?:\W?[0-3]\d)?)?"
    r"|(?:batch|part|set|chunk|shard|fold|export|images?|imgs?)[\W_]*\d+|\d+x",
    re.I,
)


def is_identifier(header: str) -> bool:
    """Whether a column is no feature by its name alone, so that all sites agree."""
    endings = ("", "id", "no", "nr", "number", "name")
    is_unit = likeness(header) in {unit + ending for unit in _UNITS for ending in endings}
    return is_unit or bool(_IDENTIFIER.search(header))


def is_personal(header: str) -> bool:
    """Whether a column of text holds somebody's name or a way to reach them."""
    return bool(_PERSONAL.fullmatch(_letters(header)))


def meaning_of(header: str) -> Meaning:
    """Whatever its case, accents and punctuation, and without a remark in brackets."""
    letters = _letters(header)
    if _PATIENT_HEADER.fullmatch(letters):
        return "patient"
    if _PART_HEADER.fullmatch(letters):
        return "part"
    return "identifier" if is_identifier(header) else ""


def names_site(header: str) -> bool:
    """A `hospital_no` is the patient's."""
    return bool(_SITE_HEADER.fullmatch(_letters(header))) and meaning_of(header) != "patient"


def patient_in(name: str) -> str:
    """Such as `p012` of `p012_003`, or `sub-07` of `rest_sub-07`. Empty if there is none."""
    found = _NUMBERED.search(name)
    return found[0] if found else ""


def is_lot(name: str) -> bool:
    """A date, a batch or a magnification, under which many patients' images are filed."""
    return bool(_LOT.fullmatch(name))


def _letters(header: str) -> str:
    decomposed = unicodedata.normalize("NFKD", re.sub(r"\(.*\)", "", header).casefold())
    without_accents = re.sub("[\u0300-\u036f]", "", decomposed)
    return "".join(filter(str.isalnum, unicodedata.normalize("NFC", without_accents)))
