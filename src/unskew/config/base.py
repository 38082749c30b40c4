"""What all groups of settings share."""

from typing import Any

from pydantic import BaseModel, ConfigDict


class Options(BaseModel):
    """A frozen group of typed settings in which an unknown key is an error."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,  # `unskew --help` reads the fields and validates nothing
    )


def one_or_many(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def listed(value: Any) -> Any:
    """A list, from what a flag gives: `"A,B"`."""
    return value.replace(",", " ").split() if isinstance(value, str) else value


def pairs(value: Any) -> Any:
    """A table, from what a repeated flag gives: `["KEY=VALUE", ...]`."""
    texts = one_or_many(value)
    if not all(isinstance(text, str) for text in texts):
        return value
    table: dict[str, str] = {}
    for key, equals, rest in (map(str.strip, text.partition("=")) for text in texts):
        if not (key and equals and rest):
            raise ValueError("each must have the form KEY=VALUE")
        if table.setdefault(key, rest) != rest:
            raise ValueError(f"{key} is given twice")
    return table


def pairs_or_none(value: Any) -> Any:
    """The word `none` stands for the empty table."""
    return {} if value in ("none", ["none"]) else pairs(value)
