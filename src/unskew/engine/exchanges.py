"""One exchange as the engine carries it out: with defaults filled in, and its results checked."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from unskew.config.layers import suggest
from unskew.errors import InputError
from unskew.methods.contract import Method
from unskew.methods.exchange import CLASS_COUNTS, Exchange, LocalResult, Part, Update, reduce
from unskew.methods.method_checks import tensors_from
from unskew.privacy import fixed_point
from unskew.tensors import Tensors, copied, section, weights_in


@dataclass(frozen=True, eq=False)
class ScheduledExchange:
    """An exchange as the engine carries it out. This kind opens or closes a run."""

    exchange: Exchange
    method: Method
    weights: Collection[str]
    """The names of the network's weights."""

    @property
    def name(self) -> str:
        return self.exchange.name

    @property
    def reads_message(self) -> bool:
        """Whether its reply may depend on the message in another way than through the weights."""
        return bool(self.exchange.measure or self.exchange.reply)

    def part_of(self, name: str) -> Part:
        if (part := self._declared(fixed_point.plain_name(name))) is None:
            prefix = name.partition("/")[0] + "/" * ("/" in name)
            raise InputError(
                f"A client sent {name!r} in the exchange {self.name!r}, which declares no part "
                "for it. A reply is what the client keeps, and then what it sends. To send this, "
                f"add {'' if self._is_shared(name) else prefix!r} to the exchange's parts."
            )
        return part

    def send(self, server: Tensors, client: str, rng: np.random.Generator) -> Tensors:
        """Copying the server's state for each client would cost too much, so it is watched."""
        edits = [value._version for value in server.values()]
        message = (self.exchange.send or self._send)(dict(server), client, rng)
        for (name, value), before in zip(server.items(), edits, strict=True):
            if value._version != before:
                raise InputError(
                    f"The method's `send` changed {name!r} of the server's state in place, which "
                    "would reach other clients. Change a clone of it."
                )
        return tensors_from("`send`", message)

    def reply(self, result: LocalResult) -> tuple[Tensors, Tensors]:
        kept, sent = _kept_and_sent((self.exchange.reply or self._reply)(result))
        for name in sent:
            self.part_of(name)
        if self.reads_message:  # not in a method that declares nothing
            self._check_reply(kept, sent)
        if self.is_summed:
            self.check_summable({name: self.part_of(name) for name in sent})
            sent = {name: v for name, v in sent.items() if self.part_of(name).reduce != "each"}
        return kept, sent

    @property
    def is_summed(self) -> bool:
        return bool(self.method.task.settings.secure_sum)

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
            examples = update.examples if self.part_of(name).reduce == "mean" else None
            encoded |= fixed_point.encode(name, value, examples, sites)
        return encoded

    def update(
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
        sums, each = reduce(encoded, lambda name: replace(self.part_of(name), reduce="sum"))
        total: Tensors = {}
        examples = sum(update.examples for update in updates)
        for name, value in sums.items():
            is_mean = self.part_of(name).reduce == "mean"
            total |= fixed_point.decode(name, value, examples if is_mean else None)
        return total, each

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


class ScheduledRound(ScheduledExchange):
    """The round, whose defaults are the method's hooks."""

    def update(
        self, server: Tensors, updates: Sequence[Update], rng: np.random.Generator
    ) -> Tensors:
        if overrides(self.method, "merge"):
            return tensors_from("`merge`", self.method.merge(copied(server), updates, rng))
        return super().update(server, updates, rng)

    def _declared(self, name: str) -> Part | None:
        part = super()._declared(name)
        if part is None and overrides(self.method, "reply", since="exchanges"):
            part = _inferred_part(name)
        if part is not None and overrides(self.method, "merge"):
            return replace(part, reduce="each")
        return part

    def _send(self, server: Tensors, client: str, rng: np.random.Generator) -> Tensors:
        return self.method.send(server, client, rng)

    def _reply(self, result: LocalResult) -> tuple[Tensors, Tensors]:
        pair = self.method.reply(result.weights, result.private, result.class_counts)
        kept, sent = _kept_and_sent(pair)
        return kept, sent | result.measured


def _kept_and_sent(pair: Any) -> tuple[Tensors, Tensors]:
    if not isinstance(pair, Sequence) or len(pair) != 2:
        raise InputError("The method's `reply` must give two dictionaries: (kept, sent).")
    return tensors_from("`reply`", pair[0]), tensors_from("`reply`", pair[1])


def _inferred_part(name: str) -> Part:
    """For a method that overrides `reply` and declares nothing, each section is a consent."""
    if name == CLASS_COUNTS:
        return Part("each", counts=True)
    if name.startswith("offer/"):  # as the first release took it
        return Part("each", "extractor", optional=True)
    return Part("each", name.partition("/")[0]) if "/" in name else Part("mean", "private")


def overrides(method: Method, hook: str, since: str | None = None) -> bool:
    """Whether a class defines `hook` below `Method`, or below the class that defines `since`."""
    classes = type(method).__mro__

    def depth(name: str) -> int:
        return next(index for index, each in enumerate(classes) if name in vars(each))

    return depth(hook) < (depth(since) if since else classes.index(Method))
