"""A run is a list of stages. A simulation, Flower, files and `assess` all run these."""

import warnings
from dataclasses import dataclass, field
from typing import Any

from unskew.engine.messages import VALIDATE
from unskew.engine.server import Server, total_cost
from unskew.engine.stages.exchange import Disclosure, ExchangeStage, Styles
from unskew.engine.stages.rounds import Rounds, Validate
from unskew.engine.stages.scoring import Personalise, Test
from unskew.engine.stages.stage import Stage, State
from unskew.errors import InputError, UnskewWarning
from unskew.methods.contract import Method, overrides
from unskew.methods.exchange import POOLED, Exchanges
from unskew.methods.method_checks import check_type, tensors_from, warn_of_unused
from unskew.runs.checkpoint import Checkpoint, Record, ServerState, load_checkpoint, save_checkpoint
from unskew.tensors import Tensors, copied, prefixed, section


@dataclass(frozen=True)
class Outcome:
    shared: Tensors
    clients: dict[str, dict[str, Any]]
    """Each site's test scores."""
    history: tuple[Record, ...]
    facts: dict[str, Any]
    """What was chosen and what it cost, for results.json."""
    pooled: Tensors = field(default_factory=dict)
    """What a site that joins later needs besides the shared weights."""


class Stages:
    """The method's exchanges between the engine's own stages, in the order in which they run."""

    def __init__(self, method: Method, initial: Tensors) -> None:
        declared, settings, weights = method.exchanges(), method.task.settings, set(initial)
        check_type("What `exchanges` gives", declared, Exchanges)
        last = settings.rounds if declared.round else 0
        self.method, self.initial, self.aside = method, initial, declared.aside
        self.opening = [ExchangeStage(each, method, weights) for each in declared.opening]
        self.rounds = Rounds(declared.round, method, weights, last) if declared.round else None
        self.closing = [
            ExchangeStage(each, method, weights, last, True) for each in declared.closing
        ]
        self.personalise = Personalise(method, self.rounds)
        self.order: list[Stage] = [
            *([Styles(method, weights)] if settings.restyle else []),
            *self.opening,
            *([self.rounds] if self.rounds else []),
            *self.closing,
            *([Disclosure(method, weights, last)] if overrides(method, "disclose") else []),
            self.personalise,
            Test(self.personalise),
        ]
        self.by_name: dict[str, Stage] = {VALIDATE: Validate(method, last)}
        for stage in self.order:
            if self.by_name.setdefault(stage.name, stage) is not stage:
                raise InputError(f"The name {stage.name!r} is taken. Give the exchange another.")
        self.exchanges = {s.name: s for s in self.order if isinstance(s, ExchangeStage)}

    def run(self, server: Server) -> Outcome:
        """From the last checkpoint, if there is one."""
        saved = load_checkpoint(server.folder)
        if not saved:
            self.warn_of_slips()
        state = State(**vars(saved)) if saved else self.start()
        for stage in self.order:
            if saved and stage in self.opening:
                continue
            state = stage.run(server, state)
            if stage in self.opening[-1:]:
                save_checkpoint(server.folder, Checkpoint(state.now))
        return self.outcome(server, state)

    def start(self) -> State:
        weights = tensors_from("`start`", self.method.start(copied(self.initial)))
        return State(ServerState(0, weights, {}))

    def outcome(self, server: Server, state: State) -> Outcome:
        facts = {
            "selected_round": state.now.round,
            **state.choice.scores(),
            "choice": self.personalise.pick(state.choice, None),
            **total_cost([*state.history, server.take_cost(not self.method.pools_data)]),
        }
        pooled = prefixed(section(state.now.server | state.final, POOLED), POOLED)
        return Outcome(state.shared, state.scores, state.history, facts, pooled)

    def for_newcomers(self) -> list[ExchangeStage]:
        """The exchanges in which a site only receives."""
        return [stage for stage in (*self.opening, *self.closing) if not stage.gathers]

    def warn_of_slips(self) -> None:
        """Each of these would quietly leave FedAvg, or no training, in a method's place."""
        method = self.method.unwrapped
        warn_of_unused(type(method), Method)
        mistakes = {
            "`is_private` is true of no weight": overrides(method, "is_private")
            and not any(map(method.is_private, self.initial)),
            "`exchanges` gives no `round`, so `phases` never trains": not self.rounds
            and overrides(method, "phases"),
        }
        for mistake in filter(mistakes.get, mistakes):
            warnings.warn(f"In {type(method).__name__}, {mistake}.", UnskewWarning, stacklevel=1)
