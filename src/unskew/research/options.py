"""What a user asks of a comparison. This needs no PyTorch, so too much is refused at once."""

import math
from collections.abc import Mapping, Sequence, Sized
from typing import Any, Literal, Self

from pydantic import Field

from unskew.config.base import Options
from unskew.config.layers import Config, Values, gather, validate
from unskew.config.plugins import plugin_name
from unskew.errors import InputError

MOST_SEEDS = 1000
MOST_RUNS = 10_000
PRESET_METHODS = ["local-linear", "fedavg-ft", "dfl-linear"]

Grid = dict[str, list[Any]]


class ComparisonOptions(Options):
    """The [compare] table of a config file."""

    methods: list[Any] = Field(["local", "fedavg", "fedavg-ft", "dfl"], min_length=1)
    baselines: list[Any] | Literal["all"] | None = Field(None, min_length=1)
    """The methods that leads are measured against. They run beside `methods`."""
    seeds: int = Field(3, ge=1, le=MOST_SEEDS)
    vary_split: bool = False
    """Give each seed another split of the data too."""
    search: Literal["grid", "axes"] = "grid"
    """Try every combination, or one setting after another from the first value of each."""
    grid: Grid = Field({})
    grids: dict[str, Grid] = Field({})
    """Per method: settings to add to the grid or to replace in it."""
    extend: int = Field(0, ge=0, le=10)
    """How many further numbers to try past the end of a grid, while that end is best."""
    tuned_as: dict[str, str] = Field({})
    """Per method: another whose chosen settings it takes, as an ablation should."""

    def with_methods(self, more: Sequence[Any]) -> Self:
        named = set(map(plugin_name, self.methods))
        added = [method for method in more if plugin_name(method) not in named]
        return self.model_copy(update={"methods": [*added, *self.methods]})

    def grid_of(self, label: str) -> Grid:
        if label in self.tuned_as:
            return {}
        mine = f"methods.{label}."
        axes = [item for item in self.grid.items() if not item[0].startswith("methods.")]
        axes += [(k.removeprefix(mine), v) for k, v in self.grid.items() if k.startswith(mine)]
        return dict(axes) | self.grids.get(label, {})

    def budget(self, label: str) -> int:
        """The number of a method's tuning runs."""
        sizes = [len(values) for values in self.grid_of(label).values()]
        return math.prod(sizes) if self.search == "grid" else 1 + sum(sizes) - len(sizes)

    @property
    def runs(self) -> int:
        """Under one hold-out. The chosen tuning run is also the first seed's."""
        return sum(self.budget(plugin_name(method)) + self.seeds - 1 for method in self.methods)


def comparison_values(
    config: Config,
    methods: Sequence[Any] | None = None,
    seeds: int | None = None,
    grid: Mapping[str, Sequence[Any]] | None = None,
    method_settings: Mapping[str, Mapping[str, Any]] | None = None,
    vary_split: bool | None = None,
    baselines: Sequence[Any] | None = None,
    **settings: Any,
) -> Values:
    """The arguments of `compare` laid over its config file, in the form of such a file."""
    given = {"methods": methods, "baselines": baselines, "seeds": seeds, "grid": grid}
    own = gather(None, given | {"vary_split": vary_split})
    return gather(config, settings | {"compare": own, "methods": method_settings})


def read_options(values: Values) -> ComparisonOptions:
    table = values.get("compare", {})
    grid = table.get("grid") if isinstance(table, Mapping) else None
    for axis in grid.values() if isinstance(grid, Mapping) else ():
        if isinstance(axis, Sized):  # before validation makes a list of a range
            check_size(len(axis))
    if values.get("preset") and values["preset"] != "tuned" and isinstance(table, Mapping):
        table = {"methods": PRESET_METHODS, **table}
    options = validate(ComparisonOptions, table, "compare.")
    if isinstance(options.baselines, list):
        options = options.with_methods(options.baselines)
    check_size(options.runs)
    return options


def check_size(runs: int) -> None:
    if runs > MOST_RUNS:
        raise InputError(
            f"That is {runs:,} runs or more, and the limit is {MOST_RUNS:,}. Use fewer seeds, "
            'methods or grid values, or set search = "axes" under [compare].'
        )


def check_shard(shard: tuple[int, int] | None) -> tuple[int, int]:
    index, count = shard or (1, 1)
    if count > MOST_RUNS:
        raise InputError(f"The limit is {MOST_RUNS:,} shards, which is also the limit of runs.")
    if not 1 <= index <= count:
        raise InputError(f"There is no shard {index}/{count}: shards count from 1 to N.")
    return index, count
