"""An exchange as a stage: with defaults filled in, and its results checked."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from unskew.engine.messages import Reply, Request
from unskew.engine.stages.stage import ClientHalf, Stage, State
from unskew.errors import Diverged, InputError
from unskew.methods.closed_form import gathers_moments
from unskew.methods.contract import Method
from unskew.methods.exchange import Exchange, LocalResult, Part, Update, nothing, reduce
from unskew.methods.method_checks import tensors_from
from unskew.privacy import fixed_point
from unskew.randomness import generator
from unskew.tensors import Tensors, all_finite, copied, prefixed, section, weights_in
from unskew.text import suggest

STATISTICS = "statistics"
"""The consent for the engine's own exchanges."""


class ExchangeStage(Stage):
    """One trip to every site, before the rounds or after them."""

    def __init__(
        self,
        exchange: Exchange,
        method: Method,
        weights: Collection[str],
        round: int = 0,
        closes: bool = False,
    ) -> None:
        """`weights` are the names of the network's."""
        super().__init__(method, round)
        self.exchange, self.weights, self.follows_rounds = exchange, weights, closes
        self.name, self.gathers = exchange.name, bool(exchange.parts)
        if self.hides_all:
            self.check_summable(exchange.parts)

    def requests(self, state: State, clients: Sequence[str]) -> list[Request]:
        def message(client: str) -> Tensors:
            rng = generator(self.settings.seed, self.name, client, "message")
            return self.send(state.now.server, client, rng)

        return [self.request(state.now, client, message(client)) for client in clients]

    def reply(self, client: ClientHalf, requests: Sequence[Request]) -> list[Reply]:
        return [client.exchange(self, request) for request in requests]

    def update(self, state: State, replies: Sequence[Reply]) -> State:
        rng = generator(self.settings.seed, self.name, "update")
        server = self.merge(state.now.server, updates_in(replies), rng)
        check_finite(server, f"the exchange {self.name!r}")
        return replace(state, now=replace(state.now, server=server))

    @property
    def reads_message(self) -> bool:
        """Whether its reply may depend on the message in another way than through the weights."""
        return bool(self.exchange.measure or self.exchange.reply)

    @property
    def measures(self) -> bool:
        return bool(self.exchange.measure) or gathers_moments(self.exchange)

    def part_of(self, name: str) -> Part:
        if (part := self._declared(fixed_point.plain_name(name))) is None:
            prefix = name.partition("/")[0] + "/" * ("/" in name)
            raise InputError(
                f"A site sent {name!r} in the exchange {self.name!r}, which declares no part "
                "for it. A reply is what the site keeps, and then what it sends. To send this, "
                f"add {'' if self._is_shared(name) else prefix!r} to the exchange's parts."
            )
        return part

    def send(self, server: Tensors, client: str, rng: np.random.Generator) -> Tensors:
        """Copying the server's state for each site would cost too much, so it is watched."""
        edits = [value._version for value in server.values()]
        message = (self.exchange.send or self._send)(dict(server), client, rng)
        for (name, value), before in zip(server.items(), edits, strict=True):
            if value._version != before:
                raise InputError(
                    f"The method's `send` changed {name!r} of the server's state in place, which "
                    "would reach other sites. Change a clone of it."
                )
        return tensors_from("`send`", message)

    def kept_and_sent(self, result: LocalResult) -> tuple[Tensors, Tensors]:
        kept, sent = checked_pair((self.exchange.reply or self._reply)(result))
        for name in sent:
            self.part_of(name)
        if self.reads_message:  # not in a method that declares nothing
            self._check_reply(kept, sent)
        if self.hides_all:
            self.check_summable({name: self.part_of(name) for name in sent})
            sent = {name: v for name, v in sent.items() if self.part_of(name).reduce != "each"}
        return kept, sent

    @property
    def is_summed(self) -> bool:
        return bool(self.settings.secure_sum)

    @property
    def hides_all(self) -> bool:
        """Under `auto`, what the server needs site by site still leaves, with its consent."""
        return self.settings.secure_sum is True

    def check_summable(self, parts: Mapping[str, Part]) -> None:
        for name in (n for n, part in parts.items() if part.reduce == "each" and not part.optional):
            raise InputError(
                f"--secure-sum cannot be used with this method, whose server needs each site's "
                f"own {name or 'weights'} in the exchange {self.name!r}."
            )

    def in_fixed_point(self, update: Update, sites: int) -> Tensors:
        """A reply as it enters a secure sum, which a simulation forms in the same way."""
        encoded: Tensors = {}
        for name, value in update.tensors.items():
            if (kind := self.part_of(name).reduce) == "each":
                encoded[name] = value
            else:
                weight = update.examples if kind == "mean" else 1
                is_of_network = kind == "mean" or self.settings.has_trunk
                encoded |= fixed_point.encode(name, value, weight, sites, is_of_network)
        return encoded

    def merge(
        self, server: Tensors, updates: Sequence[Update], rng: np.random.Generator
    ) -> Tensors:
        """On a copy, since `server` may be the best round's state."""
        total, each = self._reduce(updates)
        state = tensors_from("`update`", self.exchange.update(copied(server), total, each, rng))
        for name in sorted(weights_in(server).keys() - state.keys()):
            raise InputError(
                f"`update` of the exchange {self.name!r} dropped the weight {name!r}. It must "
                "give the server's whole state, as in `server | changes`."
            )
        self._check_names("`update`", state.keys() - server.keys() - total.keys())
        return state

    def _reduce(self, updates: Sequence[Update]) -> tuple[Tensors, list[Update]]:
        if not self.is_summed:
            return reduce(updates, self.part_of)
        encoded = [replace(u, tensors=self.in_fixed_point(u, len(updates))) for u in updates]
        sums, each = reduce(encoded, self._as_added)
        total: Tensors = {}
        examples = sum(update.examples for update in updates)
        for name, value in sums.items():
            is_mean = self.part_of(name).reduce == "mean"
            total |= fixed_point.decode(name, value, examples if is_mean else 1)
        return total, each

    def _as_added(self, name: str) -> Part:
        part = self.part_of(name)
        return part if part.reduce == "each" else replace(part, reduce="sum")

    def _check_reply(self, kept: Tensors, sent: Tensors) -> None:
        self._check_names("`reply`", kept)
        for prefix, part in self.exchange.parts.items():
            is_due = not part.optional and (prefix or any(map(self._is_shared, self.weights)))
            if is_due and not (section(sent, prefix) if prefix else weights_in(sent)):
                raise InputError(
                    f"A reply to the exchange {self.name!r} holds nothing of the part {prefix!r}. "
                    "Send it, or take it out of the parts."
                )

    def _check_names(self, hook: str, names: Iterable[str]) -> None:
        for name in sorted(name for name in names if "/" not in name and name not in self.weights):
            raise InputError(
                f"{hook} of the exchange {self.name!r} gave {name!r}, which is not a weight of the "
                f"network.{suggest(name, self.weights)} Put anything else in a section, as in "
                f"'stats/{name}'."
            )

    def _is_shared(self, name: str) -> bool:
        return name in self.weights and not self.method.is_private(name)

    def _declared(self, name: str) -> Part | None:
        part = self.exchange.part_of(name)
        is_free = part is not None and part.consent is None and not part.counts
        return None if is_free and not self._is_shared(name) else part

    def _send(self, server: Tensors, client: str, rng: np.random.Generator) -> Tensors:
        return weights_in(server)

    def _reply(self, result: LocalResult) -> tuple[Tensors, Tensors]:
        return {}, result.measured


class Styles(ExchangeStage):
    """For `restyle`. What it gathers is not the method's state, so it is repeated on resuming."""

    def __init__(self, method: Method, weights: Collection[str]) -> None:
        def reply(result: LocalResult) -> tuple[Tensors, Tensors]:
            return {}, prefixed(result.style(), "style/")

        parts = {"style/": Part("each", STATISTICS, optional=True)}
        exchange = Exchange("input statistics", parts, send=nothing, reply=reply)
        super().__init__(exchange, method, weights)

    def requests(self, state: State, clients: Sequence[str]) -> list[Request]:
        return [Request(client, self.name) for client in clients]

    def update(self, state: State, replies: Sequence[Reply]) -> State:
        return replace(state, styles=tuple(reply.tensors for reply in replies if reply.tensors))


class Disclosure(ExchangeStage):
    """For the shared model alone: a site that never trained must not get others' layers."""

    def __init__(self, method: Method, weights: Collection[str], round: int) -> None:
        def reply(result: LocalResult) -> tuple[Tensors, Tensors]:
            return {}, prefixed(method.disclose(result.weights), "disclosed/")

        parts = {"disclosed/": Part("mean", STATISTICS, optional=True)}
        super().__init__(Exchange("disclosed weights", parts, reply=reply), method, weights, round)

    def update(self, state: State, replies: Sequence[Reply]) -> State:
        means = self.merge({}, updates_in(replies), generator(self.settings.seed))
        return replace(state, final=section(means, "disclosed/"))


def updates_in(replies: Iterable[Reply]) -> list[Update]:
    return [Update(reply.client, reply.examples, reply.tensors) for reply in replies]


def check_finite(server: Tensors, when: str) -> None:
    if not all_finite(weights_in(server)):
        raise Diverged(f"Training diverged: after {when} the server's weights are not finite.")


def checked_pair(pair: Any) -> tuple[Tensors, Tensors]:
    if not isinstance(pair, Sequence) or len(pair) != 2:
        raise InputError("The method's `reply` must give two dictionaries: (kept, sent).")
    return tensors_from("`reply`", pair[0]), tensors_from("`reply`", pair[1])
