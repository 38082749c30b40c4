"""A protocol: a TOML file that names some comparisons, and what was published for them."""

import os
from functools import reduce
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator

from unskew.config.base import Options
from unskew.config.layers import Values, merge, override, read_toml, validate
from unskew.errors import InputError
from unskew.research.options import check_size, comparison_values, read_options
from unskew.text import suggest

BUILT_IN = Path(__file__).parents[1] / "protocols"


class Benchmark(Options):
    source: str
    settings: Values = Field({})
    published: dict[str, str | dict[str, str]] = Field({})
    """Per method, the accuracy as it was printed: one, or one per site and the `mean`."""
    sweep: dict[str, list[Any]] = Field({}, max_length=1)
    """A setting, and the values to repeat the comparison with."""
    curves: list[Literal["validation", "validation_loss"]] = Field([])
    """What to draw against rounds."""

    @field_validator("sweep")
    @classmethod
    def _has_different_values(cls, sweep: dict[str, list[Any]]) -> dict[str, list[Any]]:
        if any(not each or len(set(map(str, each))) < len(each) for each in sweep.values()):
            raise ValueError("a sweep needs one or more different values")
        return sweep

    def points(self, name: str) -> dict[str, Values]:
        """The name of each of its comparisons, and the swept setting there."""
        swept = {f"{name}-{v}": {key: v} for key, values in self.sweep.items() for v in values}
        return swept or {name: {}}


class Protocol(Options):
    title: str
    note: str = ""
    per_client: bool = False
    scores: list[Literal["own", "worst", "shared", "unseen"]] = Field([])
    """What its tables show, in the comparison's metric, in place of accuracy beside the paper's."""
    settings: Values = Field({})
    quick: Values = Field({})
    """Settings that `--quick` lays over all others."""
    benchmarks: dict[str, Benchmark] = Field(min_length=1)

    def configs(self, only: str | None, quick: bool, from_file: Values) -> dict[str, Values]:
        """The settings of each benchmark that is to run."""
        if only is not None and only not in self.benchmarks:
            raise InputError(
                f"The protocol has no benchmark {only!r}.{suggest(only, self.benchmarks)} "
                f"It has {', '.join(self.benchmarks)}."
            )
        last = [self.quick if quick else {}, from_file]
        return {
            name: reduce(override, [self.settings, benchmark.settings, *last])
            for name, benchmark in self.benchmarks.items()
            if only in (None, name)
        }

    def check_size(self, configs: dict[str, Values], arguments: Values) -> None:
        """`arguments` are those of `compare`."""
        runs = 0
        for name, config in configs.items():
            for point in self.benchmarks[name].points(name).values():
                runs += read_options(comparison_values(config, **override(arguments, point))).runs
                check_size(runs)


def protocol_file(table: str | os.PathLike[str], beside: Path = Path()) -> Path:
    built_in = _built_in()
    if table not in built_in and not (beside / table).is_file():
        raise InputError(
            f"Unknown table {str(table)!r}.{suggest(str(table), built_in)} "
            f"Use one of {', '.join(built_in)}, or the path of a protocol file."
        )
    return built_in.get(os.fspath(table), beside / table)


def read_protocol(table: str | os.PathLike[str]) -> Protocol:
    values = _extended(protocol_file(table))
    if isinstance(benchmarks := values.get("benchmarks"), dict):
        for name, each in benchmarks.items():  # one by one, so that a typo gets its suggestion
            validate(Benchmark, each, f"benchmarks.{name}.")
    return validate(Protocol, values)


def is_edited_copy(protocol: Protocol) -> bool:
    """Whether it bears a built-in protocol's title over other content."""
    originals = map(read_protocol, _built_in())
    return any(each.title == protocol.title and each != protocol for each in originals)


def _built_in() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUILT_IN.glob("*.toml"))}


def _extended(path: Path, extenders: tuple[Path, ...] = ()) -> Values:
    """With `extends`, a file starts from the `settings` and `quick` of another protocol."""
    if path.resolve() in extenders:
        raise InputError(f"{path} extends itself.")
    values = read_toml(path)
    if "extends" not in values:
        return values
    base_file = protocol_file(str(values.pop("extends")), path.parent)
    base = _extended(base_file, (*extenders, path.resolve()))
    return merge({key: base[key] for key in ("settings", "quick") if key in base}, values)
