"""Settings as users write them: a TOML file, KEY=VALUE pairs, and the layers they make."""

import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from unskew.config.base import Options
from unskew.errors import InputError
from unskew.text import suggest

Values = dict[str, Any]
Config = str | os.PathLike[str] | Mapping[str, Any] | None
"""A TOML file of settings, or its content."""
OptionsT = TypeVar("OptionsT", bound=Options)


def read_toml(path: str | os.PathLike[str]) -> Values:
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}.") from None


def parse_assignments(assignments: Iterable[str]) -> Values:
    """Turn `lr=0.1` and `methods.dfl.blend=0` into nested values."""
    values: Values = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not key or not equals:
            raise InputError(f"Expected KEY=VALUE, such as lr=0.1, but got {assignment!r}.")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text  # the shell has eaten the quotes of a string
        table, dot, rest = key.partition(".")
        # The name of a user's method holds dots of its own.
        path = [table, *rest.rsplit(".", 1)] if dot else [key]
        for part in reversed(path):
            value = {part: value}
        values = merge(values, value)
    return values


def merge(low: Mapping[str, Any], high: Mapping[str, Any]) -> Values:
    """Nested tables merge; anything else in `high` wins."""
    merged = dict(low)
    for key, value in high.items():
        both_tables = isinstance(value, Mapping) and isinstance(low.get(key), Mapping)
        merged[key] = merge(low[key], value) if both_tables else value
    return merged


def override(low: Mapping[str, Any], high: Mapping[str, Any]) -> Values:
    """Lay settings over others, so that one in `high` also beats method tables and grids."""
    beaten = set(high) - {"methods", "compare"}
    if "local_epochs" in high:
        beaten |= {"local_steps", "fewest_steps"}
    if "fewest_steps" in high:
        beaten.add("local_steps")

    def unbeaten(table: Any) -> Any:
        is_table = isinstance(table, Mapping)
        return {key: table[key] for key in table if key not in beaten} if is_table else table

    def each_unbeaten(tables: Any) -> Any:
        is_table = isinstance(tables, Mapping)
        return {name: unbeaten(tables[name]) for name in tables} if is_table else tables

    kept = unbeaten(low)
    if "methods" in kept:
        kept["methods"] = each_unbeaten(kept["methods"])
    if isinstance(comparison := kept.get("compare"), Mapping):
        kept["compare"] = comparison = dict(comparison)
        if "grid" in comparison:
            comparison["grid"] = unbeaten(comparison["grid"])
        if "grids" in comparison:
            comparison["grids"] = each_unbeaten(comparison["grids"])
    return merge(kept, high)


def gather(config: Config, keywords: Mapping[str, Any]) -> Values:
    """A file's settings under those given directly. A keyword that is None was not given."""
    given = {
        key: os.fspath(value) if isinstance(value, os.PathLike) else value
        for key, value in keywords.items()
        if value is not None
    }
    if isinstance(config, str | os.PathLike):
        config = read_toml(config)
    return override(config or {}, given)


def validate(options: type[OptionsT], values: Mapping[str, Any], table: str = "") -> OptionsT:
    """Build typed settings, or say which key is wrong. `table` is the prefix that users typed."""
    try:
        return options.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        if problem["type"] == "missing":
            missing = ".".join(map(str, problem["loc"]))
            raise InputError(f"The setting {table + missing} is missing.") from None
        key = ".".join(_typed_keys(values, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            hint = suggest(key, options.model_fields)
            if "methods" in options.model_fields and not table:
                hint += f" If it is a method's own, write methods.NAME.{key}."
            raise InputError(f"Unknown setting {table + key!r}.{hint}") from None
        shown = f" = {problem['input']!r}" if len(repr(problem["input"])) < 300 else ""
        subject = f"Setting {table + key}{shown}: " if key else ""
        cause = problem["msg"].removeprefix("Value error, ")
        raise InputError(subject + cause + "." * (not cause.endswith("?"))) from None


def _typed_keys(values: Any, location: Iterable[str | int]) -> Iterator[str]:
    """An error's location goes on past the user's keys, into lists and the members of unions."""
    for key in location:
        if not (isinstance(values, Mapping) and key in values):
            return
        values = values[key]
        yield str(key)
