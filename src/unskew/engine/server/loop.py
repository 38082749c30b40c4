"""The one round loop: the server half of a run, simulated or real."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from unskew.config.settings import Settings
from unskew.engine.exchanges import ScheduledExchange
from unskew.engine.messages import (
    PERSONALISE,
    POOL,
    VALIDATE,
    Executor,
    Reply,
    Request,
)
from unskew.engine.schedule import Schedule
from unskew.engine.server.costs import CostMeter, total_cost
from unskew.engine.server.selection import better_round, choose, has_stalled
from unskew.errors import Diverged, UnskewError
from unskew.methods.contract import Method
from unskew.methods.exchange import POOLED, Update
from unskew.methods.method_checks import tensors_from
from unskew.methods.styles import MOST_STYLES
from unskew.metrics import mean_of_defined
from unskew.progress import advance
from unskew.randomness import generator
from unskew.runs.checkpoint import Checkpoint, Record, ServerState, load_checkpoint, save_checkpoint
from unskew.runs.folder import RunFolder
from unskew.runs.snapshots import START
from unskew.tensors import Tensors, all_finite, copied, prefixed, section, weights_in

Callback = Callable[[Record], None]
Watcher = Callable[[ServerState, Sequence[Update]], Record]
"""From the state before a round and that round's updates, more entries for its record."""
Report = Callable[[int, str | None, Mapping[str, Any]], None]
"""Takes a round, a client or None for the federation, and some of its scores."""


@dataclass(frozen=True)
class Outcome:
    shared: Tensors
    clients: dict[str, dict[str, Any]]
    """Each client's test scores."""
    history: tuple[Record, ...]
    facts: dict[str, Any]
    """What was chosen and what it cost, for results.json."""
    pooled: Tensors = field(default_factory=dict)
    """What a client that joins later needs besides the shared weights."""


class RoundLoop:
    """Round r + 1 validates round r, so a record reaches the callback one exchange late."""

    checkpoint: Checkpoint

    def __init__(
        self,
        method: Method,
        settings: Settings,
        clients: Sequence[str],
        executor: Executor,
        folder: RunFolder,
        initial: Tensors,
        watcher: Watcher | None = None,
        report: Report = lambda *_: None,
    ) -> None:
        self.report = report
        self.method, self.settings, self.executor, self.folder = method, settings, executor, folder
        self.clients, self.initial, self.watcher = sorted(clients), initial, watcher
        self.schedule = Schedule(method, settings, initial)
        self._styles: list[Tensors] = []
        self._cost = CostMeter(counts_traffic=not method.pools_data)

    def run(self, callback: Callback | None = None) -> Outcome:
        if self.schedule.styles:
            updates = self._gather(self.schedule.styles, ServerState(0, {}, {}), 0)
            self._styles = [update.tensors for update in updates if update.tensors]
        self.checkpoint = load_checkpoint(self.folder) or Checkpoint(self._open())
        self._saved, self._saved_at = self.checkpoint, time.monotonic()
        try:
            if self.schedule.opening:
                self._save()
            self._play_rounds(callback)
        except BaseException:
            with suppress(UnskewError):  # a full disk: the last checkpoint stands
                self._save()
            raise
        now, best = self.checkpoint.now, self.checkpoint.best
        selected = best if best and self.settings.select == "best" else now
        return self._conclude(
            self._carry_out(self.schedule.closing, selected, self.schedule.rounds)
        )

    def _open(self) -> ServerState:
        self.schedule.warn_of_mistakes()
        server = tensors_from("`start`", self.method.start(copied(self.initial)))
        return self._carry_out(self.schedule.opening, ServerState(0, server, {}), 0)

    def _play_rounds(self, callback: Callback | None) -> None:
        more = True
        while more and self.schedule.round:
            done = self.checkpoint.now.round
            # Without the last record, which only the final exchange fills in, a resumed run agrees.
            stalled = has_stalled(self.checkpoint.history[:-1], self.settings.patience)
            more = done < self.schedule.rounds and not stalled
            self.checkpoint = self._advance(self.schedule.round, self._sample(done + 1) * more)
            if not more or time.monotonic() - self._saved_at >= self.settings.checkpoint_seconds:
                self._save()
            self._announce(done, self.schedule.rounds if more else done, callback)

    def _advance(self, step: ScheduledExchange, trainers: Sequence[str]) -> Checkpoint:
        """One exchange: validate the last round where that is due, and train the next."""
        now, best = self.checkpoint.now, self.checkpoint.best
        history, round = list(self.checkpoint.history), now.round + 1
        validate = now.round > 0 and (now.round % self.settings.evaluate_every == 0 or not trainers)
        requests = [self._training_request(step, now, client, validate) for client in trainers]
        if validate:
            others = sorted(set(self.clients) - set(trainers))
            requests += [self._scoring_request(now, c, VALIDATE, round) for c in others]
        replies = self._exchange(requests)

        if validate:
            choice = choose(_validations(replies))
            history[-1] = history[-1] | choice.scores()
            if self.settings.patience and choice.first:
                history[-1]["first_candidate"] = choice.first
            if absent := len(requests) - len(replies):
                history[-1]["absent"] = absent
            best = better_round(best, replace(now, scores=choice.by_client), history)
            self.report(now.round, None, choice.scores())
            for client, own in choice.by_client.items():
                self.report(
                    now.round, client, {"validation": own["metric"], "validation_loss": own["loss"]}
                )
        if trainers:
            asked = set(trainers)
            trained = [reply for reply in replies if reply.client in asked]
            updates = _updates(trained)
            watched = self.watcher(now, updates) if self.watcher else {}
            server = step.update(now.server, updates, generator(self.settings.seed, round, "merge"))
            _check_finite(server, f"round {round}")
            versions = {reply.client: reply.version for reply in trained if reply.version != START}
            now = ServerState(round, server, now.versions | versions)
            history.append(self._record(round, trained) | watched)
            self.report(round, None, history[-1]["losses"])
            for reply in trained:
                self.report(round, reply.client, reply.values["losses"])
        return Checkpoint(now, best, tuple(history))

    def _carry_out(
        self, steps: Sequence[ScheduledExchange], state: ServerState, round: int
    ) -> ServerState:
        """Opening or closing exchanges, each with every client."""
        for step in steps:
            rng = generator(self.settings.seed, step.name, "update")
            server = step.update(state.server, self._gather(step, state, round), rng)
            _check_finite(server, f"the exchange {step.name!r}")
            state = replace(state, server=server)
        return state

    def _conclude(self, state: ServerState) -> Outcome:
        """Clients personalise and validate, and then they score their test data."""
        last, shared = self.schedule.rounds, weights_in(state.server) | self._disclosed(state)
        requests = {c: self._scoring_request(state, c, PERSONALISE, last) for c in self.clients}
        replies = self._exchange(list(requests.values()))
        choice = choose(_validations(replies))
        picks = {r.client: choice.unpack(r.client, self.method.personal_rounds) for r in replies}
        tested = self._exchange([requests[c].final(**picks[c], shared=shared) for c in picks])
        scores = {reply.client: reply.values["test"] | picks[reply.client] for reply in tested}
        facts = {
            "selected_round": state.round,
            **choice.scores(),
            "choice": choice.unpack(None, self.method.personal_rounds),
            **total_cost([*self.checkpoint.history, self._cost.take()]),
        }
        pooled = prefixed(section(state.server, POOLED), POOLED)
        return Outcome(shared, scores, self.checkpoint.history, facts, pooled)

    def _disclosed(self, state: ServerState) -> Tensors:
        """For the shared model alone: a client that never trained must not get others' layers."""
        if (step := self.schedule.disclosure) is None:
            return {}
        updates = self._gather(step, state, self.schedule.rounds)
        return section(step.update({}, updates, generator(self.settings.seed)), "disclosed/")

    def _sample(self, round: int) -> list[str]:
        if self.method.pools_data:
            return [POOL]
        order = generator(self.settings.seed, round, "sample").permutation(len(self.clients))
        return [self.clients[index] for index in sorted(order[: self.settings.clients_per_round])]

    def _training_request(
        self, step: ScheduledExchange, now: ServerState, client: str, validate: bool
    ) -> Request:
        rng = generator(self.settings.seed, now.round + 1, client, "message")
        message = step.send(now.server, client, rng)
        if self._styles:
            picks = rng.permutation(len(self._styles))[:MOST_STYLES]
            for name in self._styles[0]:
                message[name] = torch.stack([self._styles[pick][name] for pick in picks])
        stored = [*self.checkpoint.stages(), *self._saved.stages()]
        keep = tuple(sorted({each.versions.get(client, START) for each in stored}))
        request = _request(now, client, step.name, now.round + 1, message)
        return replace(request, keep=keep, validate=validate and client != POOL)

    def _scoring_request(self, state: ServerState, client: str, task: str, round: int) -> Request:
        """With the weights that the client would be sent to train the next round."""
        rng = generator(self.settings.seed, state.round + 1, client, "message")
        step = self.schedule.round
        message = step.send(state.server, client, rng) if step else state.server
        return _request(state, client, task, round, weights_in(message))

    def _gather(self, step: ScheduledExchange, state: ServerState, round: int) -> list[Update]:
        def request(client: str) -> Request:
            rng = generator(self.settings.seed, step.name, client, "message")
            return _request(state, client, step.name, round, step.send(state.server, client, rng))

        return _updates(self._exchange([request(client) for client in self.clients]))

    def _exchange(self, requests: Sequence[Request]) -> list[Reply]:
        replies = sorted(self.executor.exchange(requests), key=lambda reply: reply.client)
        self._cost.add(requests, replies)
        return replies

    def _record(self, round: int, replies: Sequence[Reply]) -> Record:
        losses = [reply.values["losses"] for reply in replies]
        terms = dict.fromkeys(term for each in losses for term in each)
        return {
            "round": round,
            "validation": None,
            "validation_loss": None,
            "losses": {term: mean_of_defined(each.get(term) for each in losses) for term in terms},
            "clients": len(replies),
            **self._cost.take(),
        }

    def _announce(self, round: int, total: int, callback: Callback | None) -> None:
        history = self.checkpoint.history[:round]
        scores = [record["validation"] for record in history if record["validation"] is not None]
        note = f"validation {self.settings.metric} {scores[-1]:.3f}" if scores else ""
        advance("round", round, total, note)
        if callback and history:
            callback(dict(history[-1]))

    def _save(self) -> None:
        save_checkpoint(self.folder, self.checkpoint)
        self._saved, self._saved_at = self.checkpoint, time.monotonic()


def _request(state: ServerState, client: str, task: str, round: int, tensors: Tensors) -> Request:
    return Request(client, task, round, state.versions.get(client, START), tensors=tensors)


def _updates(replies: Iterable[Reply]) -> list[Update]:
    return [Update(reply.client, reply.examples, reply.tensors) for reply in replies]


def _validations(replies: Iterable[Reply]) -> dict[str, Any]:
    return {r.client: r.values["validation"] for r in replies if "validation" in r.values}


def _check_finite(server: Tensors, when: str) -> None:
    if not all_finite(weights_in(server)):
        raise Diverged(f"Training diverged: after {when} the server's weights are not finite.")
