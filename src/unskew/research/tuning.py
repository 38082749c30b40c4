"""One method's runs in a comparison. Later ones depend on how the tuning runs validate."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from unskew.config.layers import Values, override
from unskew.config.plugins import plugin_name
from unskew.errors import InputError
from unskew.research.options import ComparisonOptions, Grid
from unskew.research.trials import Trial, TrialMaker


@dataclass
class Search:
    """How far a method's tuning has come."""

    tried: list[Trial] = field(default_factory=list)
    best: Values | None = None
    """The chosen point, once every run is over."""
    extra: int = 0
    """The runs that lie past the ends of the grid."""
    at_edge: Values = field(default_factory=dict)
    """Chosen values that are the lowest or highest of three or more, with room beyond them."""


@dataclass
class TunedMethod:
    """One method under one hold-out: tuned on the first seed, then run on every seed."""

    maker: TrialMaker
    options: ComparisonOptions
    method: Any
    hold_out: tuple[str, ...]
    _made: dict[str, Trial] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return plugin_name(self.method)

    @property
    def grid(self) -> Grid:
        return self.options.grid_of(self.label)

    @property
    def budget(self) -> int:
        """The number of tuning runs."""
        return self.options.budget(self.label)

    def runs(self) -> tuple[list[Trial], list[Trial]]:
        """The tuning runs known so far, and the final ones once tuning has decided."""
        search = self.search()
        return search.tried, [] if search.best is None else self._on_every_seed(search.best)

    def search(self) -> Search:
        search, best = Search(), self._start
        for points in self._stages():
            stage = [self.run(best | point) for point in points]
            for step in itertools.count():
                search.tried += [run for run in stage if run not in search.tried]
                if len(stage) > 1 and not all(run.over for run in stage):
                    return search
                best = max(stage, key=Trial.validation_score).point
                beyond = self._beyond(best, stage)
                if not beyond or step == self.options.extend:
                    break
                stage += beyond.values()
                search.extra += len(beyond)
            search.at_edge |= {key: best[key] for key in beyond if len(_values(stage, key)) > 2}
        search.best = best
        return search

    def first_wave(self) -> list[Trial]:
        """The runs that are known before any has finished."""
        if self.budget == 1:
            return self.runs()[1]
        return [self.run(self._start | point) for point in next(self._stages())]

    def check(self) -> None:
        """Fail now, not after hours of other runs."""
        for run in map(self.run, self._trials()):
            run.run_config.build(run.federation.spec, len(run.federation.classes))

    def first_run(self) -> Trial:
        return self.run(self._start)

    def run(self, point: Values, seed_offset: int = 0) -> Trial:
        key = repr((point, seed_offset))
        if key in self._made:
            return self._made[key]
        if seed_offset:
            trial = self.maker.reseeded(self.run(point), seed_offset, self.options.vary_split)
        else:
            trial = self.maker.make(self.method, override(self._table, point), self.hold_out, point)
        return self._made.setdefault(key, trial)

    @property
    def _table(self) -> Values:
        return dict(self.maker.values.get("methods", {}).get(self.label, {}))

    @property
    def _start(self) -> Values:
        return {key: values[0] for key, values in self.grid.items()}

    def _beyond(self, best: Values, stage: list[Trial]) -> dict[str, Trial]:
        """For each setting that is best at one of its ends, the run one step further."""
        runs = {}
        for key in best:
            if (further := _past_the_end(best[key], _values(stage, key))) is not None:
                with suppress(InputError):  # the setting has a bound there
                    runs[key] = self.run(best | {key: further})
        return runs

    def _on_every_seed(self, point: Values) -> list[Trial]:
        return [self.run(point, offset) for offset in range(self.options.seeds)]

    def _trials(self) -> list[Values]:
        """Points that between them hold every value of the grid."""
        return [self._start | point for point in itertools.chain(*self._stages())]

    def _stages(self) -> Iterator[list[Values]]:
        grid = self.grid
        if self.options.search == "axes" and grid:
            yield from ([{key: value} for value in values] for key, values in grid.items())
        else:
            yield [dict(zip(grid, each, strict=True)) for each in itertools.product(*grid.values())]


@dataclass(kw_only=True)
class Ablation(TunedMethod):
    """An ablation: it takes another entry's settings, but for those that its own table sets."""

    leader: TunedMethod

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


def _values(runs: list[Trial], key: str) -> list[Any]:
    return list({repr(run.point[key]): run.point[key] for run in runs}.values())


def _past_the_end(best: Any, tried: list[Any]) -> float | None:
    """The next of some positive numbers, in the ratio of the last two, if `best` is at an end."""
    if len(tried) < 2 or not all(type(value) in (int, float) for value in tried):
        return None
    ordered = sorted(tried)
    neighbour = {ordered[0]: ordered[1], ordered[-1]: ordered[-2]}.get(best, 0)
    if min(best, neighbour) <= 0:
        return None
    further: float = best * best / neighbour
    are_whole = all(type(value) is int for value in tried)
    further = round(further) if are_whole else float(f"{further:.2g}")
    return further if further and not ordered[0] <= further <= ordered[-1] else None
