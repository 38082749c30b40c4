"""Every exchange of a run: the method's, and the engine's own.

The server and each client work this out for themselves, and a request names only the exchange.
"""

import warnings
from collections.abc import Collection

from unskew.config.settings import Settings
from unskew.engine.exchanges import ScheduledExchange, ScheduledRound, overrides
from unskew.engine.messages import FINISH, PERSONALISE, VALIDATE, Request
from unskew.errors import InputError, UnskewWarning
from unskew.methods.contract import Method
from unskew.methods.exchange import (
    Exchange,
    Exchanges,
    LocalResult,
    Part,
)
from unskew.methods.method_checks import check_type, warn_of_unused
from unskew.tensors import Tensors, prefixed

STATISTICS = "statistics"
"""The consent for the engine's own exchanges."""


class Schedule:
    """`styles` and `disclosure` are the engine's. What they gather is not the method's state."""

    def __init__(self, method: Method, settings: Settings, weights: Collection[str]) -> None:
        declared, weights = method.exchanges(), set(weights)
        check_type("What `exchanges` gives", declared, Exchanges)

        def step(exchange: Exchange) -> ScheduledExchange:
            return ScheduledExchange(exchange, method, weights)

        self.method, self.weights = method, weights
        self.styles = step(_styles()) if settings.restyle else None
        self.opening = [step(exchange) for exchange in declared.opening]
        self.round = ScheduledRound(declared.round, method, weights) if declared.round else None
        self.closing = [step(exchange) for exchange in declared.closing]
        self.disclosure = step(_disclosure(method)) if overrides(method, "disclose") else None
        self.rounds = settings.rounds if self.round else 0

        every = [self.styles, *self.opening, self.round, *self.closing, self.disclosure]
        self.steps: dict[str, ScheduledExchange] = {}
        """By name, in the order in which they take place."""
        for each in filter(None, every):
            if each.name in (*self.steps, VALIDATE, PERSONALISE, FINISH):
                raise InputError(f"The name {each.name!r} is taken. Give the exchange another.")
            self.steps[each.name] = each
            if each.is_summed:
                each.check_summable(each.exchange.parts)

    def warn_of_mistakes(self) -> None:
        """Each of these would quietly leave FedAvg, or no training, in a method's place."""
        method = self.method
        warn_of_unused(type(method), Method)
        mistakes = {
            "`is_private` is true of no weight": overrides(method, "is_private")
            and not any(map(method.is_private, self.weights)),
            "`exchanges` gives no `round`, so `phases` never trains": not self.round
            and overrides(method, "phases"),
        }
        for mistake in filter(mistakes.get, mistakes):
            warnings.warn(f"In {type(method).__name__}, {mistake}.", UnskewWarning, stacklevel=1)

    def trains(self, task: str) -> bool:
        return self.round is not None and task == self.round.name

    def follows_rounds(self, task: str) -> bool:
        return task in (PERSONALISE, FINISH) or any(step.name == task for step in self.closing)

    def for_newcomers(self) -> list[ScheduledExchange]:
        """The exchanges in which a client only receives."""
        return [step for step in (*self.opening, *self.closing) if not step.exchange.parts]

    def allows(self, request: Request) -> bool:
        """Whether the round loop can make this request.

        Snapshots after the last round hold whole personal models, so only the final test, which
        sends no tensor, may name them.
        """
        last, round = self.rounds, request.round
        if self.trains(request.task):
            return 1 <= round <= last and request.version < round
        if request.task == VALIDATE:
            return 1 <= round <= last + 1 and request.version < round
        if any(step and step.name == request.task for step in (self.styles, *self.opening)):
            return round == request.version == 0
        personal = self.method.personal_rounds if request.task == FINISH else 0
        is_known = request.task in (*self.steps, PERSONALISE, FINISH)
        return is_known and round == last and request.version <= last + personal

    def validations(self, task: str) -> int:
        """How often a reply that validates does so."""
        return self.method.personal_rounds + 1 if task == PERSONALISE else 1

    def values_in_reply(self, task: str) -> set[str]:
        """What a reply always holds besides its tensors."""
        if self.trains(task):
            return {"losses", "steps"}
        return {PERSONALISE: {"steps"}, FINISH: {"test"}}.get(task, set())


def _styles() -> Exchange:
    def reply(result: LocalResult) -> tuple[Tensors, Tensors]:
        return {}, prefixed(result.style(), "style/")

    parts = {"style/": Part("each", STATISTICS, optional=True)}
    return Exchange("input statistics", parts, send=lambda *_: {}, reply=reply)


def _disclosure(method: Method) -> Exchange:
    def reply(result: LocalResult) -> tuple[Tensors, Tensors]:
        return {}, prefixed(method.disclose(result.weights), "disclosed/")

    parts = {"disclosed/": Part("mean", STATISTICS, optional=True)}
    return Exchange("disclosed weights", parts, reply=reply)
