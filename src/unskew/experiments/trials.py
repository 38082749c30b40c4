"""One method's runs in a comparison. Later ones depend on how the tuning runs validate."""

import hashlib
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unskew.config.files import Values, override
from unskew.config.plugins import plugin_name
from unskew.config.training import MACHINE_SETTINGS
from unskew.data import Federation
from unskew.errors import InputError
from unskew.runs.files import read_json
from unskew.runs.folder import RunFolder, safe_name
from unskew.runs.run_config import RunConfig
from unskew.workflows.preparation import make_run_config, prepare

if TYPE_CHECKING:
    from unskew.experiments.plan import Plan

Grid = dict[str, list[Any]]


@dataclass(frozen=True, eq=False)
class Trial:
    label: str
    point: Values
    """Its place in the grid."""
    run_config: RunConfig
    federation: Federation
    root: Path

    def __str__(self) -> str:
        settings = self.run_config.settings
        details = [f"{key}={value}" for key, value in self.point.items()]
        details += [f"without {client}" for client in settings.hold_out]
        return ", ".join([self.label, *details, f"seed {settings.seed}"])

    @cached_property
    def folder(self) -> RunFolder:
        """Named by all that decides the result, so a run is reused exactly when it can be."""
        values = self.run_config.values()
        decisive = {key: values[key] for key in values.keys() - MACHINE_SETTINGS - {"threads"}}
        identity = [decisive, self.federation.fingerprint, self.run_config.code_hash()]
        if init := self.run_config.settings.init:
            identity.append(_file_hash(RunFolder(init).results))
        elif weights := self.run_config.settings.weights:
            identity.append(_file_hash(Path(weights)))
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:10]
        name = f"seed{self.run_config.settings.seed}-{digest}"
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
class TunedMethod:
    """One method under one hold-out: tuned on the first seed, then run on every seed."""

    plan: "Plan"
    method: Any
    hold_out: tuple[str, ...]
    _made: dict[str, Trial] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return plugin_name(self.method)

    @property
    def grid(self) -> Grid:
        options, mine = self.plan.options, f"methods.{self.label}."
        axes = [item for item in options.grid.items() if not item[0].startswith("methods.")]
        axes += [(k.removeprefix(mine), v) for k, v in options.grid.items() if k.startswith(mine)]
        return dict(axes) | options.grids.get(self.label, {})

    @property
    def budget(self) -> int:
        """The number of tuning runs."""
        return 1 + sum(len(points) - 1 for points in self._stages())

    def runs(self) -> tuple[list[Trial], list[Trial]]:
        """The tuning runs known so far, and the final ones once tuning has decided."""
        best = self._start
        tuning: list[Trial] = []
        for points in self._stages():
            stage = [self.run(best | point) for point in points]
            tuning += [run for run in stage if run not in tuning]
            if len(stage) > 1 and not all(run.over for run in stage):
                return tuning, []
            best = max(stage, key=Trial.merit).point
        return tuning, self._on_every_seed(best)

    def first_wave(self) -> list[Trial]:
        """The runs that are known before any has finished."""
        if self.budget == 1:
            return self.runs()[1]
        return [self.run(self._start | point) for point in next(self._stages())]

    def check(self) -> None:
        """Fail now, not after hours of other runs."""
        for point in self._trials():
            self.run(point)
        run = self.first_run()
        run.run_config.build(run.federation.spec, len(run.federation.classes))

    def first_run(self) -> Trial:
        return self.run(self._start)

    def run(self, point: Values, seed_offset: int = 0) -> Trial:
        key = repr((point, seed_offset))
        if key not in self._made:
            values = self.plan.values
            tables = values.get("methods", {}) | {self.label: override(self._table, point)}
            own = {"method": self.method, "methods": tables, "hold_out": self.hold_out}
            run_config = make_run_config(values | own)
            self.plan.check_comparable(run_config.settings, self)
            federation = self.plan.data(run_config.settings)
            run_config = run_config.with_settings(seed=run_config.settings.seed + seed_offset)
            run_config = prepare(run_config, federation)
            self._made[key] = Trial(self.label, point, run_config, federation, self.plan.root)
        return self._made[key]

    @property
    def _table(self) -> Values:
        return dict(self.plan.values.get("methods", {}).get(self.label, {}))

    @property
    def _start(self) -> Values:
        return {key: values[0] for key, values in self.grid.items()}

    def _on_every_seed(self, point: Values) -> list[Trial]:
        return [self.run(point, offset) for offset in range(self.plan.options.seeds)]

    def _trials(self) -> list[Values]:
        """Points that between them hold every value of the grid."""
        return [self._start | point for point in itertools.chain(*self._stages())]

    def _stages(self) -> Iterator[list[Values]]:
        grid = self.grid
        if self.plan.options.search == "axes" and grid:
            yield from ([{key: value} for value in values] for key, values in grid.items())
        else:
            yield [dict(zip(grid, each, strict=True)) for each in itertools.product(*grid.values())]


@dataclass(kw_only=True)
class Ablation(TunedMethod):
    """An ablation: it takes another entry's settings, but for those that its own table sets."""

    leader: TunedMethod

    @property
    def grid(self) -> Grid:
        return {}

    def runs(self) -> tuple[list[Trial], list[Trial]]:
        decided = self.leader.runs()[1]
        return [], self._on_every_seed(self._followed(decided[0].point)) if decided else []

    def first_wave(self) -> list[Trial]:
        return []

    def check(self) -> None:
        try:
            super().check()
        except InputError as error:
            raise InputError(
                f"{self.label} is tuned as {self.leader.label}, and takes its settings. {error}"
            ) from error

    @property
    def _table(self) -> Values:
        inherited = {key: value for key, value in self.leader._table.items() if key != "method"}
        return override(inherited, super()._table)

    def _trials(self) -> list[Values]:
        return [self._followed(point) for point in self.leader._trials()]

    def _followed(self, point: Values) -> Values:
        own = super()._table
        return {key: value for key, value in point.items() if key not in own}


def _file_hash(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
