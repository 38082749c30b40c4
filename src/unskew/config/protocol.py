"""A protocol: a TOML file that names some comparisons, and what was published for them."""

import os
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from unskew.config.base import Options
from unskew.config.files import Values, merge, read_toml, suggest, validate
from unskew.errors import InputError

BUILT_IN = Path(__file__).parents[1] / "protocols"


class Benchmark(Options):
    source: str
    settings: Values = Field({})
    published: dict[str, str | dict[str, str]] = Field({})
    """Per method, the accuracy as it was printed: one, or one per client and the `mean`."""
    sweep: dict[str, list[Any]] = Field({}, max_length=1)
    """A setting, and the values to repeat the comparison with."""
    curves: list[Literal["validation", "validation_loss"]] = Field([])
    """What to draw against rounds."""


class Protocol(Options):
    title: str
    note: str = ""
    per_client: bool = False
    settings: Values = Field({})
    quick: Values = Field({})
    """Settings that `--quick` lays over all others."""
    benchmarks: dict[str, Benchmark] = Field(min_length=1)


def protocol_file(table: str | os.PathLike[str]) -> Path:
    built_in = {path.stem: path for path in sorted(BUILT_IN.glob("*.toml"))}
    if table not in built_in and not Path(table).is_file():
        raise InputError(
            f"Unknown table {str(table)!r}.{suggest(str(table), built_in)} "
            f"Use one of {', '.join(built_in)}, or the path of a protocol file."
        )
    return built_in.get(os.fspath(table), Path(table))


def read_protocol(table: str | os.PathLike[str]) -> Protocol:
    """With `extends`, a file starts from the `settings` and `quick` of another protocol."""
    values = read_toml(protocol_file(table))
    if "extends" in values:
        base = read_toml(protocol_file(str(values.pop("extends"))))
        values = merge({key: base[key] for key in ("settings", "quick") if key in base}, values)
    return validate(Protocol, values)
