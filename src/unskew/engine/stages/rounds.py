"""The rounds of training. Round r + 1 validates round r, so that a round is a single trip."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from unskew.engine.messages import POOL, VALIDATE, Reply, Request
from unskew.engine.server import Server
from unskew.engine.stages.exchange import ExchangeStage, check_finite, checked_pair, updates_in
from unskew.engine.stages.selection import better_round, choose, has_stalled, validations_in
from unskew.engine.stages.stage import ClientHalf, Stage, State
from unskew.errors import UnskewError
from unskew.methods.contract import overrides
from unskew.methods.exchange import CLASS_COUNTS, LocalResult, Part, Update
from unskew.methods.method_checks import tensors_from
from unskew.methods.styles import MOST_STYLES
from unskew.metrics import mean_of_defined
from unskew.progress import advance
from unskew.randomness import generator
from unskew.runs.checkpoint import Checkpoint, Record, ServerState, save_checkpoint
from unskew.runs.snapshots import START
from unskew.tensors import Tensors, copied, split_off, weights_in


class Validate(Stage):
    """Within the rounds, for a site that does not train in the next one."""

    name = VALIDATE

    def reply(self, client: ClientHalf, requests: Sequence[Request]) -> list[Reply]:
        return [client.validate(request) for request in requests]

    def allows(self, request: Request) -> bool:
        return request.version < request.round <= self.round + 1


class Rounds(ExchangeStage):
    """The exchange that is repeated. Its defaults are the method's hooks."""

    values, trains = frozenset({"losses", "steps"}), True

    @cached_property
    def aside(self) -> tuple[str, ...]:
        return self.method.exchanges().aside

    def run(self, server: Server, state: State) -> State:
        last = _Loop(self, server, state).play()
        selected = last.best if last.best and self.settings.select == "best" else last.now
        return replace(state, now=selected, best=None, history=last.history)

    def reply(self, client: ClientHalf, requests: Sequence[Request]) -> list[Reply]:
        return client.train(self, requests)

    def allows(self, request: Request) -> bool:
        return request.version < request.round <= self.round

    def next_weights(self, now: ServerState, client: str) -> Tensors:
        """Those that the site would be sent to train the next round."""
        rng = generator(self.settings.seed, now.round + 1, client, "message")
        return weights_in(self.send(now.server, client, rng))

    def send(self, server: Tensors, client: str, rng: np.random.Generator) -> Tensors:
        aside, server = split_off(server, self.aside)
        return super().send(server, client, rng) | weights_in(aside)

    def kept_and_sent(self, result: LocalResult) -> tuple[Tensors, Tensors]:
        weights, private = (split_off(t, self.aside)[1] for t in (result.weights, result.private))
        return super().kept_and_sent(replace(result, weights=weights, private=private))

    def merge(
        self, server: Tensors, updates: Sequence[Update], rng: np.random.Generator
    ) -> Tensors:
        aside, server = split_off(server, self.aside)
        if overrides(self.method, "merge"):
            return tensors_from("`merge`", self.method.merge(copied(server), updates, rng)) | aside
        return super().merge(server, updates, rng) | aside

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
        kept, sent = checked_pair(pair)
        return kept, sent | result.measured


class _Loop:
    """The server's half. A record reaches the callback one trip late, with its validation."""

    def __init__(self, stage: Rounds, server: Server, state: State) -> None:
        self.stage, self.server, self.settings, self.styles = (
            stage,
            server,
            stage.settings,
            state.styles,
        )
        self.checkpoint = self._saved = Checkpoint(state.now, state.best, state.history)
        self._saved_at = time.monotonic()

    def play(self) -> Checkpoint:
        try:
            while self._step():
                pass
        except BaseException:
            with suppress(UnskewError):  # a full disk: the last checkpoint stands
                self._save()
            raise
        return self.checkpoint

    def _step(self) -> bool:
        """Returns whether it trained, and did not only validate."""
        done, rounds = self.checkpoint.now.round, self.stage.round
        # Without the last record, which only the final exchange fills in, a resumed run agrees.
        stalled = has_stalled(self.checkpoint.history[:-1], self.settings.patience)
        more = done < rounds and not stalled
        self.checkpoint = self._advance(self._sample(done + 1) * more)
        if not more or time.monotonic() - self._saved_at >= self.settings.checkpoint_seconds:
            self._save()
        self._announce(done, rounds if more else done)
        return more

    def _advance(self, trainers: Sequence[str]) -> Checkpoint:
        """One trip: validate the last round where that is due, and train the next."""
        now, best, server = self.checkpoint.now, self.checkpoint.best, self.server
        history, round = list(self.checkpoint.history), now.round + 1
        validate = now.round > 0 and (now.round % self.settings.evaluate_every == 0 or not trainers)
        requests = [self._training_request(now, client, validate) for client in trainers]
        for client in sorted(set(server.clients) - set(trainers)) if validate else ():
            request = self.stage.request(now, client, self.stage.next_weights(now, client))
            requests.append(replace(request, stage=VALIDATE, round=round))
        replies = server.ask(requests)
        if validate:
            choice = choose(validations_in(replies))
            history[-1] = history[-1] | choice.scores()
            if self.settings.patience and choice.first:
                history[-1]["first_candidate"] = choice.first
            if absent := len(requests) - len(replies):
                history[-1]["absent"] = absent
            best = better_round(best, replace(now, scores=choice.by_client), history)
            server.report(now.round, None, choice.scores())
            for client, own in choice.by_client.items():
                scores = {"validation": own["metric"], "validation_loss": own["loss"]}
                server.report(now.round, client, scores)
        if trainers:
            asked = set(trainers)
            trained = [reply for reply in replies if reply.client in asked]
            updates = updates_in(trained)
            watched = server.watcher(now, updates) if server.watcher else {}
            merged = self.stage.merge(
                now.server, updates, generator(self.settings.seed, round, "merge")
            )
            check_finite(merged, f"round {round}")
            versions = {reply.client: reply.version for reply in trained if reply.version != START}
            now = ServerState(round, merged, now.versions | versions)
            history.append(self._record(round, trained) | watched)
            server.report(round, None, history[-1]["losses"])
            for reply in trained:
                server.report(round, reply.client, reply.values["losses"])
        return Checkpoint(now, best, tuple(history))

    def _sample(self, round: int) -> list[str]:
        if self.stage.method.pools_data:
            return [POOL]
        clients = self.server.clients
        order = generator(self.settings.seed, round, "sample").permutation(len(clients))
        return [clients[index] for index in sorted(order[: self.settings.clients_per_round])]

    def _training_request(self, now: ServerState, client: str, validate: bool) -> Request:
        rng = generator(self.settings.seed, now.round + 1, client, "message")
        message = self.stage.send(now.server, client, rng)
        if self.styles:
            picks = rng.permutation(len(self.styles))[:MOST_STYLES]
            for name in self.styles[0]:
                message[name] = torch.stack([self.styles[pick][name] for pick in picks])
        stored = [*self.checkpoint.states(), *self._saved.states()]
        keep = tuple(sorted({each.versions.get(client, START) for each in stored}))
        request = self.stage.request(now, client, message)
        return replace(
            request, round=now.round + 1, keep=keep, validate=validate and client != POOL
        )

    def _record(self, round: int, replies: Sequence[Reply]) -> Record:
        losses = [reply.values["losses"] for reply in replies]
        terms = dict.fromkeys(term for each in losses for term in each)
        return {
            "round": round,
            "validation": None,
            "validation_loss": None,
            "losses": {term: mean_of_defined(each.get(term) for each in losses) for term in terms},
            "clients": len(replies),
            **self.server.take_cost(not self.stage.method.pools_data),
        }

    def _announce(self, round: int, total: int) -> None:
        history = self.checkpoint.history[:round]
        scores = [record["validation"] for record in history if record["validation"] is not None]
        note = f"validation {self.settings.metric} {scores[-1]:.3f}" if scores else ""
        advance("round", round, total, note)
        if self.server.callback and history:
            self.server.callback(dict(history[-1]))

    def _save(self) -> None:
        save_checkpoint(self.server.folder, self.checkpoint)
        self._saved, self._saved_at = self.checkpoint, time.monotonic()


def _inferred_part(name: str) -> Part:
    """For a method that overrides `reply` and declares nothing, each section is a consent."""
    if name == CLASS_COUNTS:
        return Part("each", counts=True)
    if name.startswith("offer/"):  # a specific extractor, for peers
        return Part("each", "extractor", optional=True)
    return Part("each", name.partition("/")[0]) if "/" in name else Part("mean", "private")
