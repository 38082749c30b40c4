"""What a comparison consists of, checked to be fair before anything runs."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from unskew.config.base import Options
from unskew.config.data import DataSettings
from unskew.config.files import Values, suggest, validate
from unskew.config.plugins import plugin_name
from unskew.config.training import Settings
from unskew.data import Federation, Source
from unskew.errors import InputError, UnskewWarning
from unskew.experiments.trials import Ablation, Grid, Trial, TunedMethod
from unskew.methods import METHODS
from unskew.workflows.preparation import inherited_from_init, load_data, make_run_config

COMMON_GROUND = {*DataSettings.model_fields, "seed", "metric", "hold_out"} - {"image_size"}
"""These decide what is scored and how, so every run of a comparison must share them."""


class ComparisonOptions(Options):
    """The [compare] table of a config file."""

    methods: list[Any] = Field(["local", "fedavg", "fedavg-ft", "dfl"], min_length=1)
    seeds: int = Field(3, ge=1)
    search: Literal["grid", "axes"] = "grid"
    """Try every combination, or one setting after another from the first value of each."""
    grid: Grid = Field({})
    grids: dict[str, Grid] = Field({})
    """Per method: settings to add to the grid or to replace in it."""
    tuned_as: dict[str, str] = Field({})
    """Per method: another whose chosen settings it takes, as an ablation should."""


class Plan:
    def __init__(self, source: Source, root: Path, values: Values) -> None:
        self.source, self.root = source, root
        self.options = validate(ComparisonOptions, values.get("compare", {}), "compare.")
        self.values = {key: value for key, value in values.items() if key != "compare"}
        self._data: dict[str, Federation] = {}
        general = {key: value for key, value in self.values.items() if key in COMMON_GROUND}
        tables = {"methods": self.values.get("methods", {})}
        self._common = validate(Settings, inherited_from_init(self.values) | general | tables)
        labels = [plugin_name(method) for method in self.options.methods]
        self._check(labels)
        self.tuned_methods = [
            tuned for hold_out in self._hold_outs() for tuned in self._enter(hold_out)
        ]
        # Leaders first, so that a fault in their settings is not laid at a follower's door.
        for tuned in sorted(self.tuned_methods, key=lambda tuned: isinstance(tuned, Ablation)):
            tuned.check()
        if len({tuned.budget for tuned in self.tuned_methods} - {1}) > 1:
            budgets = ", ".join({f"{e.label} {e.budget}": None for e in self.tuned_methods})
            message = f"The methods get unequal numbers of tuning runs: {budgets}."
            warnings.warn(message, UnskewWarning, stacklevel=1)

    @property
    def size(self) -> int:
        return sum(tuned.budget + self.options.seeds - 1 for tuned in self.tuned_methods)

    def known_runs(self) -> list[Trial]:
        runs = (run for tuned in self.tuned_methods for run in itertools.chain(*tuned.runs()))
        return list(dict.fromkeys(runs))

    def data(self, settings: Settings) -> Federation:
        key = settings.model_dump_json(include={*DataSettings.model_fields, "backbone"})
        if key not in self._data:
            self._data[key] = load_data(self.source, settings)
        return self._data[key]

    def check_comparable(self, settings: Settings, tuned: TunedMethod) -> None:
        common = self._common.model_copy(update={"hold_out": tuned.hold_out})
        for key in sorted(COMMON_GROUND):
            if getattr(settings, key) != getattr(common, key):
                raise InputError(
                    f"{key} is set for {tuned.label} alone, so its scores could not be compared. "
                    "Set it for all methods."
                )

    def _check(self, labels: Sequence[str]) -> None:
        if len(set(labels)) < len(labels):
            raise InputError(f"A method is named twice in {', '.join(labels)}.")
        followers = self.options.tuned_as
        for name, leader in followers.items():
            if name in labels and (leader not in labels or leader in followers):
                raise InputError(
                    f"{name} is tuned as {leader}, so {leader} must be among the methods and be "
                    f"tuned itself.{suggest(leader, set(labels) - {leader})}"
                )
        tuned = [*self.options.grids]
        tuned += [k[8:].rpartition(".")[0] for k in self.options.grid if k.startswith("methods.")]
        known = {*labels, *METHODS, *self._common.methods}
        for name in sorted(set(followers) - known):
            raise InputError(f"tuned_as names the unknown method {name!r}.{suggest(name, known)}")
        for name in sorted(set(followers) & set(tuned)):
            raise InputError(f"{name} is tuned as {followers[name]}, so it cannot have a grid.")
        for name in sorted(set(tuned) - known):
            raise InputError(f"A grid is for the unknown method {name!r}.{suggest(name, known)}")
        grids: list[Mapping[str, Any]] = [self.options.grid, *self.options.grids.values()]
        for key, values in (axis for grid in grids for axis in grid.items()):
            if key.rpartition(".")[2] in {*COMMON_GROUND, "method"}:
                raise InputError(f"{key} cannot be tuned: it would change what is compared.")
            if not values or len(set(map(repr, values))) < len(values):
                raise InputError(f"The grid needs one or more different values for {key}.")

    def _enter(self, hold_out: tuple[str, ...]) -> list[TunedMethod]:
        tuned_methods = {
            plugin_name(each): TunedMethod(self, each, hold_out) for each in self.options.methods
        }
        for label, leader in self.options.tuned_as.items():
            if label in tuned_methods:
                method = tuned_methods[label].method
                tuned_methods[label] = Ablation(
                    self, method, hold_out, leader=tuned_methods[leader]
                )
        return list(tuned_methods.values())

    def _hold_outs(self) -> list[tuple[str, ...]]:
        if self._common.hold_out != ("each",):
            return [self._common.hold_out]
        settings = make_run_config(self.values | {"method": self.options.methods[0]}).settings
        return [(client,) for client in self.data(settings).clients]
