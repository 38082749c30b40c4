"""The one round loop: the server half of a run, simulated or real."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from unskew.config.training import Settings
from unskew.engine.messages import POOL, Executor, Reply, Request
from unskew.engine.server.selection import choose
from unskew.errors import UnskewError
from unskew.methods.contract import Method, Update
from unskew.metrics import mean_of_defined
from unskew.progress import advance
from unskew.randomness import generator
from unskew.runs.checkpoint import Checkpoint, Record, ServerState, load_checkpoint, save_checkpoint
from unskew.runs.folder import RunFolder
from unskew.runs.snapshots import START
from unskew.tensors import Tensors, prefixed, size_in_bytes, weighted_mean, weights_in

MOST_STYLES = 16
"""Styles in a message, so that traffic does not grow with the number of clients."""

Callback = Callable[[Record], None]
Watcher = Callable[[ServerState, Sequence[Update]], Record]
"""From the stage before a round and that round's updates, more entries for its record."""


@dataclass(frozen=True)
class Outcome:
    shared: Tensors
    clients: dict[str, dict[str, Any]]
    """Each client's test scores."""
    history: tuple[Record, ...]
    facts: dict[str, Any]
    """What was chosen and what it cost, for results.json."""


class RoundLoop:
    """Round r + 1 validates round r, so a record reaches the callback one exchange late."""

    def __init__(
        self,
        method: Method,
        settings: Settings,
        clients: Sequence[str],
        executor: Executor,
        folder: RunFolder,
        initial: Tensors,
        watcher: Watcher | None = None,
    ) -> None:
        self.method, self.settings, self.executor, self.folder = method, settings, executor, folder
        self.clients, self.watcher = sorted(clients), watcher
        self.progress = load_checkpoint(folder) or Checkpoint(
            ServerState(0, method.start(initial), {})
        )
        self._saved, self._saved_at = self.progress, time.monotonic()
        self._styles: list[Tensors] = []
        self._cost = {"steps": 0.0, "bytes_down": 0.0, "bytes_up": 0.0}
        self._clock = time.monotonic()

    def run(self, callback: Callback | None = None) -> Outcome:
        try:
            if self.settings.restyle:
                greetings = self._exchange(Request(client, "greet") for client in self.clients)
                self._styles = [reply.tensors for reply in greetings if reply.tensors]
            more = True
            while more:
                done = self.progress.now.round
                more = done < self.settings.rounds
                self.progress = self._advance(train=more)
                if not more or self._checkpoint_is_due():
                    self._save()
                self._announce(done, callback)
        except BaseException:
            with suppress(UnskewError):  # a full disk: the last checkpoint stands
                self._save()
            raise
        return self._conclude()

    def _announce(self, round: int, callback: Callback | None) -> None:
        history = self.progress.history[:round]
        scores = [record["validation"] for record in history if record["validation"] is not None]
        note = f"validation {self.settings.metric} {scores[-1]:.3f}" if scores else ""
        advance("round", round, self.settings.rounds, note)
        if callback and history:
            callback(dict(history[-1]))

    def _advance(self, train: bool) -> Checkpoint:
        """One exchange: validate the last round where that is due, and train the next."""
        now, best, history = self.progress.now, self.progress.best, list(self.progress.history)
        round = now.round + 1
        validate = now.round > 0 and (now.round % self.settings.evaluate_every == 0 or not train)
        trainers = self._sample(round) if train else []
        requests = {
            client: self._request(now, client, "validate", round)
            for client in (self.clients if validate else [])
        }
        for client in trainers:
            request = self._request(now, client, "train", round)
            message = self._message(now, client, round)
            requests[client] = replace(request, validate=client in requests, tensors=message)
        replies = self._exchange(requests.values())

        if validate:
            choice = choose(_validations(replies))
            history[-1] = history[-1] | {
                "validation": choice.metric,
                "validation_loss": choice.loss,
            }
            if best is None or _merit(history[-1]) >= _merit(history[best.round - 1]):
                best = now
        if train:
            trained = [reply for reply in replies if requests[reply.client].task == "train"]
            updates = [Update(reply.client, reply.examples, reply.tensors) for reply in trained]
            watched = self.watcher(now, updates) if self.watcher else {}
            rng = generator(self.settings.seed, round, "merge")
            versions = {reply.client: reply.version for reply in trained if reply.version != START}
            now = ServerState(
                round, self.method.merge(now.server, updates, rng), now.versions | versions
            )
            history.append(self._record(round, trained) | watched)
        return Checkpoint(now, best, tuple(history))

    def _sample(self, round: int) -> list[str]:
        if self.method.pools_data:
            return [POOL]
        order = generator(self.settings.seed, round, "sample").permutation(len(self.clients))
        return [self.clients[index] for index in sorted(order[: self.settings.clients_per_round])]

    def _message(self, now: ServerState, client: str, round: int) -> Tensors:
        rng = generator(self.settings.seed, round, client, "message")
        message = dict(self.method.send(now.server, client, rng))
        if self._styles:
            picks = rng.permutation(len(self._styles))[:MOST_STYLES]
            for name in self._styles[0]:
                message[name] = torch.stack([self._styles[pick][name] for pick in picks])
        return message

    def _conclude(self) -> Outcome:
        """Two exchanges: clients personalise and validate; then they score their test data."""
        progress, last = self.progress, self.settings.rounds
        stage = progress.best if progress.best and self.settings.select == "best" else progress.now
        replies = self._exchange(self._request(stage, c, "personalise", last) for c in self.clients)
        disclosed = weighted_mean([r.tensors for r in replies], [r.examples for r in replies])
        validations = _validations(replies)
        choice = choose(validations)

        stages = self.method.personal_rounds + 1
        candidates = max([len(scores["loss"]) // stages for scores in validations.values()] or [1])

        def unpack(pick: int) -> dict[str, int]:
            # With no validation data anywhere: the last candidate, not personalised.
            personal, candidate = divmod(pick, candidates) if validations else (0, -1)
            return {"personal_rounds": personal, "candidate": candidate}

        requests, picks = [], {reply.client: unpack(choice.of(reply.client)) for reply in replies}
        for client, pick in picks.items():
            request = self._request(stage, client, "finish", last)
            version = last + pick["personal_rounds"] if pick["personal_rounds"] else request.version
            tensors = request.tensors | prefixed(disclosed, "disclosed/")
            requests.append(
                replace(request, version=version, candidate=pick["candidate"], tensors=tensors)
            )
        scores = {r.client: r.values["test"] | picks[r.client] for r in self._exchange(requests)}

        records = [*progress.history, self._take_cost()]
        facts = {
            "selected_round": stage.round,
            "validation": choice.metric,
            "validation_loss": choice.loss,
            "choice": unpack(choice.federation),
            "steps": sum(record["steps"] for record in records),
            "seconds": sum(record["seconds"] for record in records),
            "megabytes": sum(r["bytes_down"] + r["bytes_up"] for r in records) / 1e6,
        }
        return Outcome(weights_in(stage.server) | disclosed, scores, progress.history, facts)

    def _request(self, stage: ServerState, client: str, task: Any, round: int) -> Request:
        stages = [*self.progress.stages(), *self._saved.stages()]
        keep = tuple(sorted({each.versions.get(client, START) for each in stages}))
        version = stage.versions.get(client, START)
        return Request(client, task, round, version, keep, tensors=weights_in(stage.server))

    def _exchange(self, requests: Iterable[Request]) -> list[Reply]:
        sent = list(requests)
        replies = sorted(self.executor.exchange(sent), key=lambda r: r.client) if sent else []
        self._cost["steps"] += sum(reply.values.get("steps", 0) for reply in replies)
        if not self.method.pools_data:
            self._cost["bytes_down"] += sum(size_in_bytes(request.tensors) for request in sent)
            self._cost["bytes_up"] += sum(size_in_bytes(reply.tensors) for reply in replies)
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
            **self._take_cost(),
        }

    def _take_cost(self) -> Record:
        """What was spent since the last call."""
        cost, began = {key: int(value) for key, value in self._cost.items()}, self._clock
        self._cost, self._clock = dict.fromkeys(cost, 0), time.monotonic()
        return {**cost, "seconds": self._clock - began}

    def _checkpoint_is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self.settings.checkpoint_seconds

    def _save(self) -> None:
        save_checkpoint(self.folder, self.progress)
        self._saved, self._saved_at = self.progress, time.monotonic()


def _validations(replies: Iterable[Reply]) -> dict[str, Any]:
    return {r.client: r.values["validation"] for r in replies if "validation" in r.values}


def _merit(record: Record) -> tuple[float, float]:
    """Ties go to the lower loss, and then to the later round."""
    return record["validation"] or 0.0, -(record["validation_loss"] or 0.0)
