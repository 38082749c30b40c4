"""A data dictionary: a Frictionless Table Schema with a few more properties, or REDCap's."""

import csv
import json
import os
import re
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator, model_validator
from pydantic.alias_generators import to_camel

from unskew.errors import InputError
from unskew.names import key_of, tidy
from unskew.text import suggest

QUANTILES = 11
_UNUSED = {"title", "description", "format", "example", "rdfType", "categoriesOrdered"}
"""The standard's properties that say nothing of how a cell is read."""
_TRUE = ("yes", "y", "true", "t", "1", "checked")
_FALSE = ("no", "n", "false", "f", "0", "unchecked")


class _Part(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _has_no_slip(cls, values: Any) -> Any:
        """The standard allows any property, so only one that is nearly ours is refused."""
        known = {to_camel(name) for name in cls.model_fields}
        for key in values.keys() - known - _UNUSED if isinstance(values, Mapping) else ():
            if meant := suggest(key, known):
                raise ValueError(f"{key!r} is no property.{meant}")
        return values

    @field_validator("missing_values", mode="before", check_fields=False)
    @classmethod
    def _as_values(cls, given: Any) -> Any:
        is_list = isinstance(given, list)
        return (
            [v.get("value") if isinstance(v, Mapping) else v for v in given] if is_list else given
        )


class Constraints(_Part):
    required: bool = False
    minimum: float | None = None
    maximum: float | None = None
    enum: tuple[str, ...] | None = None


class Category(_Part):
    value: str
    label: str | None = None


class Entry(_Part):
    """One column."""

    name: str
    type: str = "string"
    role: Literal[
        "feature", "label", "site", "group", "split", "path", "time", "event", "ignore"
    ] = "feature"
    unit: str = ""
    aliases: tuple[str, ...] = ()
    """Other names of the column."""
    constraints: Constraints = Constraints()
    categories: tuple[Category | str, ...] = ()
    common_values: tuple[str, ...] = ()
    """Categories that get a feature, where others are allowed too."""
    spellings: Mapping[str, str] = {}
    missing_values: tuple[str, ...] | None = None
    true_values: tuple[str, ...] = _TRUE
    false_values: tuple[str, ...] = _FALSE
    decimal_char: Literal[".", ","] | None = None
    group_char: str | None = None
    quantiles: tuple[float, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _without_ranges_of_dates(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and str(values.get("type")).startswith(("date", "time")):
            return {"role": "ignore", **values, "constraints": {}}
        return values

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.type not in ("number", "integer", "year", "string", "boolean", "any") and (
            self.role == "feature"
        ):
            raise ValueError(
                f"a feature is a number, integer, string or boolean, not {self.type!r}"
            )
        if (self.quantiles and [*self.quantiles] != sorted(self.quantiles[:QUANTILES])) or (
            0 < len(self.quantiles) < QUANTILES
        ):
            raise ValueError(
                f"quantiles are {QUANTILES} rising numbers; draft them or leave them out"
            )
        low, high = self.constraints.minimum, self.constraints.maximum
        if low is not None and high is not None and low >= high:
            raise ValueError("its minimum must be below its maximum")
        for meant in self.spellings.values() if self.levels and not self.common_values else ():
            if key_of(meant) not in self._listed:
                raise ValueError(f"a spelling stands for {meant!r}, which is no category")
        return self

    @property
    def is_number(self) -> bool:
        return self.type in ("number", "integer", "year") and not self.levels

    @property
    def has_range(self) -> bool:
        return None not in (self.constraints.minimum, self.constraints.maximum)

    @property
    def levels(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self._listed.values()))

    @property
    def is_closed(self) -> bool:
        """Whether a category that it does not list is a fault."""
        return bool(self.levels) and not self.common_values

    @cached_property
    def meanings(self) -> dict[str, str]:
        """The category for the key of each way to write one."""
        spelt = {key_of(k): self._listed.get(key_of(v), tidy(v)) for k, v in self.spellings.items()}
        return self._listed | spelt

    @cached_property
    def _listed(self) -> dict[str, str]:
        if self.type == "boolean":
            marks = {"no": self.false_values, "yes": self.true_values}
            return {key_of(mark): name for name in marks for mark in (name, *marks[name])}
        listed = (*self.categories, *(self.constraints.enum or ()), *self.common_values)
        meant: dict[str, str] = {}
        for each in (Category(value=v) if isinstance(v, str) else v for v in listed):
            name = meant.setdefault(key_of(each.value), tidy(each.label or each.value))
            meant.setdefault(key_of(name), name)
        return meant


class Dictionary(_Part):
    fields: tuple[Entry, ...]
    missing_values: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _is_unambiguous(self) -> Self:
        names = [key_of(name) for each in self.fields for name in {each.name, *each.aliases}]
        for name in (name for name in names if names.count(name) > 1):
            raise ValueError(f"two fields are called {name!r}")
        roles = [e.role for e in self.fields if e.role not in ("feature", "ignore", "label")]
        for role in (role for role in roles if roles.count(role) > 1):
            raise ValueError(f"two fields have the role {role}")
        return self

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """By the key of each name that a column may have."""
        return {key_of(name): e for e in self.fields for name in (e.name, *e.aliases)}

    @property
    def roles(self) -> dict[str, str]:
        """As the setting `column` has them. Several labels are joined by commas."""
        names: dict[str, list[str]] = {}
        for entry in (e for e in self.fields if e.role not in ("feature", "ignore")):
            names.setdefault("client" if entry.role == "site" else entry.role, []).append(
                entry.name
            )
        return {role: ",".join(each) for role, each in names.items()}

    def require_features(self, names: str) -> None:
        for name in [names] if key_of(names) in self.entries else names.split(","):
            if not (entry := self.entries.get(key_of(name))) or entry.role != "feature":
                raise InputError(
                    f"{name!r} is no feature in the dictionary. Give it a field with a type there. "
                    "`unskew inspect --write-schema` turns REDCap's dictionary into such a file."
                )

    def unknowns(self, entry: Entry) -> set[str]:
        own = entry.missing_values
        return {"", *map(key_of, self.missing_values if own is None else own)}


@lru_cache(8)
def parsed(text: str) -> Dictionary:
    """From what `as_text` gave."""
    return Dictionary.model_validate_json(text)


def as_text(given: Any) -> Any:
    """A run keeps the dictionary's content, and not the name of its file."""
    if isinstance(given, str) and given.startswith("{"):
        given = json.loads(given)
    elif isinstance(given, str | os.PathLike):
        given = _read(Path(given))
    try:
        dictionary = Dictionary.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        place = list(problem["loc"])
        if place[:1] == ["fields"] and len(place) > 1:
            field = given["fields"][place[1]]
            place[:2] = [field.get("name", place[1]) if isinstance(field, Mapping) else place[1]]
        cause = problem["msg"].removeprefix("Value error, ")
        raise ValueError(": ".join([*map(str, place[:3]), cause])) from None
    return dictionary.model_dump_json(by_alias=True, exclude_defaults=True)


def _read(path: Path) -> Any:
    try:
        with path.expanduser().open(encoding="utf-8-sig", newline="") as file:
            if path.suffix.lower() != ".csv":
                return json.load(file)
            first = file.readline()
            rows = csv.reader([first, *file], delimiter=max(",;\t", key=first.count))
            return {"fields": list(_from_redcap([row for row in rows if any(map(str.strip, row))]))}
    except OSError as error:
        raise ValueError(f"it cannot be read ({error.strerror})") from None
    except (UnicodeDecodeError, json.JSONDecodeError, csv.Error) as error:
        raise ValueError(f"it is neither JSON nor REDCap's CSV in UTF-8 ({error})") from None


def _from_redcap(rows: list[list[str]]) -> Iterator[dict[str, Any]]:
    """The web page and the API name the columns differently, but keep them in one order."""
    if not rows or len(rows[0]) < 11 or not re.search("field.name", rows[0][0], re.I):
        raise ValueError("a CSV file must be REDCap's, whose first column is Variable / Field Name")
    titles = [key_of(row[4]) for row in rows if len(row) > 4]
    for place, row in enumerate(rows[1:]):
        cells = [cell.strip() for cell in row] + [""] * 11
        name, _, _, kind, title, choices, note, check, low, high, is_identifier = cells[:11]
        options = [[p.strip() for p in each.split(",", 1)] for each in choices.split("|")]
        is_alias = title and titles.count(key_of(title)) == 1 and key_of(title) != key_of(name)
        field: dict[str, Any] = {"name": name, "aliases": [title] if is_alias else []}
        if not place or is_identifier:
            yield field | {"role": "ignore" if place else "group"}
        elif kind in ("radio", "dropdown"):
            yield field | {"categories": [{"value": o[0], "label": o[-1]} for o in options]}
        elif kind in ("yesno", "truefalse"):
            yield field | {"type": "boolean"}
        elif kind == "checkbox":
            for code, label in ((each[0], each[-1]) for each in options):
                names = {"aliases": [f"{title} (choice={label})"] if is_alias else []}
                yield {"name": f"{name}___{re.sub(r'[-.]', '_', code)}", "type": "boolean", **names}
        elif kind in ("calc", "slider") or check.startswith(("integer", "number")):
            ends = {"minimum": low, "maximum": high}
            limits = {
                k: v.replace(",", ".") for k, v in ends.items() if re.fullmatch(r"-?[\d.,]+", v)
            }
            yield field | {"type": "number", "unit": note, "constraints": limits}
        elif kind != "descriptive" and (kind != "text" or check):  # plain text may be a lab value
            yield field | {"role": "ignore"}
