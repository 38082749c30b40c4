"""Which runs a comparison consists of. Later ones depend on how the tuning runs validate."""

import hashlib
import itertools
import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from unskew.config.base import Options
from unskew.config.data import DataSettings
from unskew.config.files import Values, override, suggest, validate
from unskew.config.plugins import plugin_name
from unskew.config.training import MACHINE_SETTINGS, Settings
from unskew.data import Federation, Source
from unskew.errors import InputError, UnskewWarning
from unskew.methods import METHODS
from unskew.runs.files import read_json
from unskew.runs.folder import RunFolder, safe_name
from unskew.runs.recipe import Recipe
from unskew.workflows.preparation import inherited_from_init, load_data, make_recipe, prepare

Grid = dict[str, list[Any]]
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


@dataclass(frozen=True, eq=False)
class PlannedRun:
    label: str
    point: Values
    """Its place in the grid."""
    recipe: Recipe
    federation: Federation
    root: Path

    def __str__(self) -> str:
        settings = self.recipe.settings
        details = [f"{key}={value}" for key, value in self.point.items()]
        details += [f"without {client}" for client in settings.hold_out]
        return ", ".join([self.label, *details, f"seed {settings.seed}"])

    @cached_property
    def folder(self) -> RunFolder:
        """Named by all that decides the result, so a run is reused exactly when it can be."""
        values = self.recipe.values()
        decisive = {key: values[key] for key in values.keys() - MACHINE_SETTINGS - {"threads"}}
        identity = [decisive, self.federation.fingerprint, self.recipe.code_hash()]
        if init := self.recipe.settings.init:
            identity.append(_file_hash(RunFolder(init).results))
        elif weights := self.recipe.settings.weights:
            identity.append(_file_hash(Path(weights)))
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:10]
        name = f"seed{self.recipe.settings.seed}-{digest}"
        return RunFolder(self.root / "runs" / safe_name(self.label) / name)

    @property
    def over(self) -> bool:
        return self.folder.finished or self.folder.diverged.exists()

    def merit(self) -> tuple[float, float]:
        if not self.folder.finished:
            return -1.0, 0.0
        results = read_json(self.folder.results)
        return results["validation"] or 0.0, -(results["validation_loss"] or 0.0)


@dataclass
class Entry:
    """One method under one hold-out: tuned on the first seed, then run on every seed."""

    plan: "Plan"
    method: Any
    hold_out: tuple[str, ...]
    _made: dict[str, PlannedRun] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return plugin_name(self.method)

    @property
    def leader(self) -> "Entry | None":
        """The entry whose tuning this one follows."""
        wanted = self.plan.options.tuned_as.get(self.label), self.hold_out
        return next((e for e in self.plan.entries if (e.label, e.hold_out) == wanted), None)

    @property
    def grid(self) -> Grid:
        if self.leader:
            return {}
        options, mine = self.plan.options, f"methods.{self.label}."
        axes = [item for item in options.grid.items() if not item[0].startswith("methods.")]
        axes += [(k.removeprefix(mine), v) for k, v in options.grid.items() if k.startswith(mine)]
        return dict(axes) | options.grids.get(self.label, {})

    @property
    def budget(self) -> int:
        """The number of tuning runs."""
        return 1 + sum(len(points) - 1 for points in self._stages())

    def runs(self) -> tuple[list[PlannedRun], list[PlannedRun]]:
        """The tuning runs known so far, and the final ones once tuning has decided."""
        seeds = range(self.plan.options.seeds)
        if self.leader:
            chosen = [self._followed(run.point) for run in self.leader.runs()[1][:1]]
            return [], [self.run(point, offset) for point in chosen for offset in seeds]
        best = self._start
        tuning: list[PlannedRun] = []
        for points in self._stages():
            stage = [self.run(best | point) for point in points]
            tuning += [run for run in stage if run not in tuning]
            if len(stage) > 1 and not all(run.over for run in stage):
                return tuning, []
            best = max(stage, key=PlannedRun.merit).point
        return tuning, [self.run(best, offset) for offset in seeds]

    def first_wave(self) -> list[PlannedRun]:
        """The runs that are known before any has finished."""
        if self.leader:
            return []
        if self.budget == 1:
            return self.runs()[1]
        return [self.run(self._start | point) for point in next(self._stages())]

    def check(self) -> None:
        """Fail now, not after hours of other runs."""
        tuned = self.leader or self
        for point in itertools.chain(*tuned._stages()):
            self.run(self._followed(tuned._start | point))
        run = self.first_run()
        run.recipe.build(run.federation.spec, len(run.federation.classes))

    def first_run(self) -> PlannedRun:
        return self.run(self._start)

    def run(self, point: Values, seed_offset: int = 0) -> PlannedRun:
        key = repr((point, seed_offset))
        if key not in self._made:
            values = self.plan.values
            fixed = self.leader._table if self.leader else {}
            inherited = {name: value for name, value in fixed.items() if name != "method"}
            table = override(override(inherited, self._table), point)
            tables = values.get("methods", {}) | {self.label: table}
            own = {"method": self.method, "methods": tables, "hold_out": self.hold_out}
            recipe = make_recipe(values | own)
            self.plan.check_comparable(recipe.settings, self)
            federation = self.plan.data(recipe.settings)
            recipe = recipe.with_settings(seed=recipe.settings.seed + seed_offset)
            recipe = prepare(recipe, federation)
            self._made[key] = PlannedRun(self.label, point, recipe, federation, self.plan.root)
        return self._made[key]

    @property
    def _table(self) -> Values:
        return dict(self.plan.values.get("methods", {}).get(self.label, {}))

    @property
    def _start(self) -> Values:
        return {key: values[0] for key, values in self.grid.items()}

    def _followed(self, point: Values) -> Values:
        """What a follower's own table sets is what makes it differ, so that stands."""
        own = self._table if self.leader else {}
        return {key: value for key, value in point.items() if key not in own}

    def _stages(self) -> Iterator[list[Values]]:
        grid = self.grid
        if self.plan.options.search == "axes" and grid:
            yield from ([{key: value} for value in values] for key, values in grid.items())
        else:
            yield [dict(zip(grid, each, strict=True)) for each in itertools.product(*grid.values())]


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
        self.entries = [
            Entry(self, method, hold_out)
            for hold_out in self._hold_outs()
            for method in self.options.methods
        ]
        for entry in self.entries:
            entry.check()
        if len({entry.budget for entry in self.entries} - {1}) > 1:
            budgets = ", ".join({f"{e.label} {e.budget}": None for e in self.entries})
            message = f"The methods get unequal numbers of tuning runs: {budgets}."
            warnings.warn(message, UnskewWarning, stacklevel=1)

    @property
    def size(self) -> int:
        return sum(entry.budget + self.options.seeds - 1 for entry in self.entries)

    def known_runs(self) -> list[PlannedRun]:
        runs = (run for entry in self.entries for run in itertools.chain(*entry.runs()))
        return list(dict.fromkeys(runs))

    def data(self, settings: Settings) -> Federation:
        key = settings.model_dump_json(include={*DataSettings.model_fields, "backbone"})
        if key not in self._data:
            self._data[key] = load_data(self.source, settings)
        return self._data[key]

    def check_comparable(self, settings: Settings, entry: Entry) -> None:
        common = self._common.model_copy(update={"hold_out": entry.hold_out})
        for key in sorted(COMMON_GROUND):
            if getattr(settings, key) != getattr(common, key):
                raise InputError(
                    f"{key} is set for {entry.label} alone, so its scores could not be compared. "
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

    def _hold_outs(self) -> list[tuple[str, ...]]:
        if self._common.hold_out != ("each",):
            return [self._common.hold_out]
        settings = make_recipe(self.values | {"method": self.options.methods[0]}).settings
        return [(client,) for client in self.data(settings).clients]


def _file_hash(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
