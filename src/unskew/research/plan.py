"""What a comparison consists of, checked to be fair before anything runs."""

import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from unskew.analysis.summary import Draw
from unskew.config.layers import Values
from unskew.config.plugins import plugin_name
from unskew.data import Source
from unskew.errors import InputError
from unskew.methods import BASELINES, METHODS
from unskew.names import warn
from unskew.research.options import ComparisonOptions, check_size, read_options
from unskew.research.trials import SHARED_SETTINGS, Trial, TrialMaker
from unskew.research.tuning import Ablation, TunedMethod
from unskew.text import suggest
from unskew.workflows.choose_settings import choose_settings


class Plan:
    def __init__(self, source: Source, root: Path, values: Values) -> None:
        self.root, self.options = root, read_options(values)
        self._maker = TrialMaker(source, root, {k: v for k, v in values.items() if k != "compare"})
        if self.options.baselines == "all":
            self.options = self.options.with_methods(list(filter(self._fits, sorted(BASELINES))))
        self.labels = [plugin_name(method) for method in self.options.methods]
        self._check(self.labels)
        self.hold_outs = self._hold_outs()
        check_size(self.options.runs * len(self.hold_outs))
        self.tuned_methods = [tuned for each in self.hold_outs for tuned in self._enter(each)]
        # Leaders first, so that a fault in their settings is not laid at a follower's door.
        for tuned in sorted(self.tuned_methods, key=lambda tuned: isinstance(tuned, Ablation)):
            tuned.check()
        self._warn_of_unfair_tuning()

    @property
    def size(self) -> int:
        """The number of runs, which grows when tuning goes past the end of a grid."""
        extra = sum(tuned.search().extra for tuned in self.tuned_methods if self.options.extend)
        return self.options.runs * len(self.hold_outs) + extra

    @cached_property
    def baselines(self) -> set[str]:
        """The labels that leads are measured against."""
        if isinstance(self.options.baselines, list):
            return set(map(plugin_name, self.options.baselines))
        methods = {t.label: t.first_run().run_config.settings.method for t in self.tuned_methods}
        return {label for label, method in methods.items() if method in BASELINES}

    @property
    def draws(self) -> list[Draw]:
        """Every method has a final run for each."""
        first = self._maker.common.seed
        seeds = range(first, first + self.options.seeds)
        return [(seed, ";".join(hold_out)) for hold_out in self.hold_outs for seed in seeds]

    def known_runs(self) -> list[Trial]:
        runs = (run for tuned in self.tuned_methods for run in itertools.chain(*tuned.runs()))
        return list(dict.fromkeys(runs))

    def warn_of_edges(self) -> None:
        for tuned in self.tuned_methods:
            for key, value in tuned.search().at_edge.items():
                warn(
                    f"{tuned.label} is best at {key}={value}, the end of its grid, and may be "
                    "better beyond it. Add values, or raise `extend` under [compare]."
                )

    def _fits(self, method: str) -> bool:
        # A fault in the data, the general settings or a grid is an error, and no misfit.
        hold_out, untuned = self._hold_outs()[0], ComparisonOptions()
        TunedMethod(self._maker, untuned, self.options.methods[0], hold_out).first_run()
        try:
            TunedMethod(self._maker, untuned, method, hold_out).check()
        except InputError as error:
            warn(f"{method} is left out. {error}")
            return False
        return True

    def _warn_of_unfair_tuning(self) -> None:
        if len({tuned.budget for tuned in self.tuned_methods} - {1}) > 1:
            budgets = ", ".join({f"{e.label} {e.budget}": None for e in self.tuned_methods})
            warn(f"The methods get unequal numbers of tuning runs: {budgets}.")
        for tuned in self.tuned_methods:
            clients = tuned.first_run().federation.clients
            validates = any(len(clients[c].validation) for c in clients if c not in tuned.hold_out)
            if tuned.budget > 1 and not validates:
                warn("Without validation data, tuning keeps the grid's first values that run.")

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
        known = {*labels, *METHODS, *self._maker.common.methods}
        for name in sorted(set(followers) - known):
            raise InputError(f"tuned_as names the unknown method {name!r}.{suggest(name, known)}")
        for name in sorted(set(followers) & set(tuned)):
            raise InputError(f"{name} is tuned as {followers[name]}, so it cannot have a grid.")
        for name in sorted(set(tuned) - known):
            raise InputError(f"A grid is for the unknown method {name!r}.{suggest(name, known)}")
        grids: list[Mapping[str, Any]] = [self.options.grid, *self.options.grids.values()]
        for key, values in (axis for grid in grids for axis in grid.items()):
            if key.rpartition(".")[2] in {*SHARED_SETTINGS, "method", "transform"}:
                raise InputError(f"{key} cannot be tuned: it would change what is compared.")
            if not values or len(set(map(repr, values))) < len(values):
                raise InputError(f"The grid needs one or more different values for {key}.")

    def _enter(self, hold_out: tuple[str, ...]) -> list[TunedMethod]:
        maker, options = self._maker, self.options
        entries = {
            plugin_name(each): TunedMethod(maker, options, each, hold_out)
            for each in options.methods
        }
        for label, leader in options.tuned_as.items():
            if label in entries:
                method = entries[label].method
                entries[label] = Ablation(maker, options, method, hold_out, leader=entries[leader])
        return list(entries.values())

    def _hold_outs(self) -> list[tuple[str, ...]]:
        maker = self._maker
        if maker.common.hold_out != ("each",):
            return [maker.common.hold_out]
        settings = choose_settings(maker.values | {"method": self.options.methods[0]}).settings
        return [(client,) for client in maker.data(settings).clients]
