"""A table whose input is one column of free text."""

import re
import unicodedata
from dataclasses import replace

import numpy as np

from unskew.data.patients.words import is_identifier
from unskew.data.sheets.beside import cells_beside
from unskew.data.sheets.columns import Column
from unskew.data.sheets.missed_roles import check_missed_roles
from unskew.data.sheets.sheet import Sheet
from unskew.data.sources.raw import NONE, RawDataset
from unskew.errors import InputError
from unskew.inputs import INPUTS, InputSpec
from unskew.inputs.example import ExampleInfo, Indices, digest
from unskew.inputs.texts import Texts
from unskew.inputs.texts.encoder import sentence_encoder
from unskew.metrics import Array
from unskew.names import key_of
from unskew.text import suggest

LONGEST = 200_000
"""Characters of one text."""
FEWEST_WORDS, FEWEST_TEXTS = 4, 20
"""A column of prose has so many words a cell on average, and so many different cells."""


def text_column(sheet: Sheet, spec: InputSpec) -> str | None:
    """The key of the one that was named, or else of prose that is all there is to learn from."""
    name, is_later = sheet.naming.columns.get("text"), spec.kind == Texts.name
    if name and key_of(name) in sheet.others:
        return key_of(name)
    if name and name != NONE and sheet.naming.is_own:
        near = suggest(name, sheet.header.values())
        raise InputError(f"{sheet.where} has no column {name!r} of text.{near}")
    usable = {key: each for key, each in sheet.others.items() if not is_identifier(each.name)}
    if not is_later:
        is_open = sheet.naming.is_own or not (spec.table or spec.columns)
        is_alone = is_open and len(usable) == 1 and not (name or sheet.naming.features)
        return next((key for key, each in usable.items() if is_alone and _is_prose(each)), None)
    worded = [k for k, each in usable.items() if each.levels and k not in sheet.naming.known]
    if len(found := [key for key in worded if _is_prose(usable[key])] or worded) != 1:
        raise InputError(f"{sheet.where}: the model takes text. Pass --column text=NAME.")
    return found[0]


def read_texts(
    sheet: Sheet, key: str, spec: InputSpec, client: str | None
) -> dict[str, RawDataset]:
    by_client, texts = sheet.by_client(client), sheet.take_texts(key)
    check_missed_roles(sheet)
    beside, unused = cells_beside(sheet, by_client, "text")
    clues = sheet.clues(by_client)
    datasets = {}
    for name, rows in by_client.items():
        where = f"{sheet.where}, site {name}" if "client" in sheet.roles else sheet.where
        annotations = sheet.annotations(rows, sheet.names(rows))
        read = embedded(sheet, texts, rows, spec)
        dataset = RawDataset(where, INPUTS[Texts.name], annotations, *read, None, unused)
        datasets[name] = replace(dataset, clues=clues[name], beside=beside[name])
    return datasets


def embedded(
    sheet: Sheet, texts: Array, rows: Indices, spec: InputSpec
) -> tuple[Array, list[ExampleInfo]]:
    own = [" ".join(unicodedata.normalize("NFC", text).split()) for text in texts[rows]]
    for row, text in zip(rows, own, strict=True):
        if not 0 < len(text) <= LONGEST:
            fault = f"has over {LONGEST:,} characters" if text else "is empty"
            raise InputError(f"{sheet.at(row)}: the text {fault}. Correct it, or remove the row.")
    encoder = sentence_encoder(sheet.naming.text_model)
    if spec.kind == Texts.name and spec.columns != encoder.features:
        raise InputError(
            f"The weights of {sheet.naming.text_model} are not those that the run was trained "
            "with. Put those back, or train again."
        )
    places = {text: place for place, text in enumerate(sorted({*own}))}  # so that no order counts
    vectors = encoder.embed([*places])[[places[text] for text in own]]
    keys = (digest(re.sub(r"\W+", " ", text.casefold()).strip().encode()) for text in own)
    return np.asarray(vectors), [ExampleInfo(k, "", "text", columns=encoder.features) for k in keys]


def _is_prose(column: Column) -> bool:
    words = sum(len(text.split()) for text in column.levels)
    return len(column.levels) >= FEWEST_TEXTS and words >= FEWEST_WORDS * len(column.levels)
