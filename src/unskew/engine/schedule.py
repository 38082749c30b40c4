"""Every exchange of a run: the method's, with their defaults filled in, and the engine's own.

The server and each client work this out for themselves, and a request names only the exchange.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from unskew.config.training import Settings
from unskew.engine.messages import FINISH, PERSONALISE, VALIDATE, Request
from unskew.errors import InputError
from unskew.methods.contract import Method
from unskew.methods.exchange import CLASS_COUNTS, Exchange, LocalResult, Part, Update, reduce
from unskew.tensors import Tensors, copied, prefixed, weights_in

STATISTICS = "statistics"
"""The consent for the engine's own exchanges."""


@dataclass(frozen=True, eq=False)
class Step:
    """An exchange as the engine carries it out. This kind opens or closes a run."""

    exchange: Exchange
    method: Method
    shared: Collection[str]
    """The names of the shared weights."""

    @property
    def name(self) -> str:
        return self.exchange.name

    @property
    def reads_message(self) -> bool:
        """Whether its reply may depend on the message in another way than through the weights."""
        return bool(self.exchange.measure or self.exchange.reply)

    def part_of(self, name: str) -> Part:
        if (part := self._declared(name)) is None:
            prefix = name.partition("/")[0] + "/" * ("/" in name)
            raise InputError(
                f"A client sent {name!r} in the exchange {self.name!r}, which declares no part "
                f"for it. Keep it at the client, or add {prefix!r} to the exchange's parts."
            )
        return part

    def send(self, server: Tensors, client: str, rng: np.random.Generator) -> Tensors:
        """Copying the server's state for each client would cost too much, so it is watched."""
        edits = [value._version for value in server.values()]
        message = dict((self.exchange.send or self._send)(dict(server), client, rng))
        for (name, value), before in zip(server.items(), edits, strict=True):
            if value._version != before:
                raise InputError(
                    f"The method's `send` changed {name!r} of the server's state in place, which "
                    "would reach other clients. Change a clone of it."
                )
        return message

    def reply(self, result: LocalResult) -> tuple[Tensors, Tensors]:
        kept, sent = (self.exchange.reply or self._reply)(result)
        for name in sent:
            self.part_of(name)
        return kept, sent

    def update(
        self, server: Tensors, updates: Sequence[Update], rng: np.random.Generator
    ) -> Tensors:
        """On a copy, since `server` may be the best round's state."""
        return self.exchange.update(copied(server), *reduce(updates, self.part_of), rng)

    def _declared(self, name: str) -> Part | None:
        part = self.exchange.part_of(name)
        is_free = part is not None and part.consent is None and not part.counts
        return None if is_free and name not in self.shared else part

    def _send(self, server: Tensors, client: str, rng: np.random.Generator) -> Tensors:
        return weights_in(server)

    def _reply(self, result: LocalResult) -> tuple[Tensors, Tensors]:
        return {}, result.measured


class RoundStep(Step):
    """The round, whose defaults are the method's hooks."""

    def update(
        self, server: Tensors, updates: Sequence[Update], rng: np.random.Generator
    ) -> Tensors:
        if _overrides(self.method, "merge"):
            return self.method.merge(copied(server), updates, rng)
        return super().update(server, updates, rng)

    def _declared(self, name: str) -> Part | None:
        part = super()._declared(name)
        if part is None and _overrides(self.method, "reply", since="exchanges"):
            part = _inferred_part(name)
        if part is not None and _overrides(self.method, "merge"):
            return replace(part, reduce="each")
        return part

    def _send(self, server: Tensors, client: str, rng: np.random.Generator) -> Tensors:
        return self.method.send(server, client, rng)

    def _reply(self, result: LocalResult) -> tuple[Tensors, Tensors]:
        kept, sent = self.method.reply(result.weights, result.private, result.class_counts)
        return kept, sent | result.measured


class Schedule:
    """`styles` and `disclosure` are the engine's. What they gather is not the method's state."""

    def __init__(self, method: Method, settings: Settings, weights: Collection[str]) -> None:
        shared = {name for name in weights if not method.is_private(name)}
        declared = method.exchanges()

        def step(exchange: Exchange) -> Step:
            return Step(exchange, method, shared)

        self.method = method
        self.styles = step(_styles()) if settings.restyle else None
        self.opening = [step(exchange) for exchange in declared.opening]
        self.round = RoundStep(declared.round, method, shared) if declared.round else None
        self.closing = [step(exchange) for exchange in declared.closing]
        self.disclosure = step(_disclosure(method)) if _overrides(method, "disclose") else None
        self.rounds = settings.rounds if self.round else 0

        every = [self.styles, *self.opening, self.round, *self.closing, self.disclosure]
        self.steps: dict[str, Step] = {}
        """By name, in the order in which they take place."""
        for each in filter(None, every):
            if each.name in (*self.steps, VALIDATE, PERSONALISE, FINISH):
                raise InputError(f"The name {each.name!r} is taken. Give the exchange another.")
            self.steps[each.name] = each

    def trains(self, task: str) -> bool:
        return self.round is not None and task == self.round.name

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


def _inferred_part(name: str) -> Part:
    """For a method that overrides `reply` and declares nothing, each section is a consent."""
    if name == CLASS_COUNTS:
        return Part("each", counts=True)
    if name.startswith("offer/"):  # as the first release took it
        return Part("each", "extractor", optional=True)
    return Part("each", name.partition("/")[0]) if "/" in name else Part("mean", "private")


def _overrides(method: Method, hook: str, since: str | None = None) -> bool:
    """Whether a class defines `hook` below `Method`, or below the class that defines `since`."""
    classes = type(method).__mro__

    def depth(name: str) -> int:
        return next(index for index, each in enumerate(classes) if name in vars(each))

    return depth(hook) < (depth(since) if since else classes.index(Method))
