"""The client half of a run. A simulation hosts every client, and a real site hosts one."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from torch import nn

from unskew.config.training import Settings
from unskew.data import Federation, concatenate
from unskew.engine.client.groups import ReusedModel
from unskew.engine.client.inputs import Hardware
from unskew.engine.client.local import learning_rate
from unskew.engine.client.scoring import (
    fit_statistics,
    outputs,
    probabilities,
    scores_of,
    validation_scores,
)
from unskew.engine.client.trainer import Trainer
from unskew.engine.messages import POOL, Reply, Request
from unskew.randomness import generator, seeded_torch
from unskew.runs.files import write_tensors
from unskew.runs.folder import RunFolder
from unskew.runs.records import write_client_records
from unskew.runs.run_config import InitialModel
from unskew.runs.snapshots import START, Snapshots
from unskew.tensors import Tensors, prefixed, section, weights_in, weights_of


class ClientRuntime:
    """Answers requests from a client's data and from its private state in the run folder."""

    def __init__(
        self,
        initial_model: InitialModel,
        federation: Federation,
        settings: Settings,
        folder: RunFolder,
    ) -> None:
        self.method, self.federation = initial_model.method, federation
        self.settings, self.folder = settings, folder
        self.hardware = Hardware.choose(settings.device, settings.precision)
        self.reused = ReusedModel(
            initial_model.network.to(self.hardware.device, self.hardware.dtype)
        )
        self.initial = weights_of(initial_model.network)
        data = {name: client.train for name, client in federation.clients.items()}
        if self.method.pools_data:
            data[POOL] = concatenate(list(data.values()))
        self.trainer = Trainer(self.reused, data, federation.classes, settings, self.hardware)

    def handle(self, requests: Sequence[Request]) -> list[Reply]:
        """Requests of one task and round. Those that train may be stacked."""
        if requests[0].task == "train":
            return self._train(requests)
        if requests[0].task == "personalise":
            return self._personalise(requests)
        answer = {"greet": self._greet, "validate": self._validate_only, "finish": self._finish}
        return [answer[request.task](request) for request in requests]

    def weights(self, request: Request) -> Tensors:
        """The client's model at the request's message and version."""
        return self._assembled(self._private(request), request.tensors)

    def shared_model(self, weights: Tensors) -> nn.Module | None:
        """None for a method whose server does not hold a whole model."""
        reused = self._shared_reused
        return reused.load(weights).eval() if set(reused.state) <= set(weights) else None

    def _greet(self, request: Request) -> Reply:
        style = self.trainer.style(request.client) if self.settings.restyle else {}
        return self._reply(request, tensors=prefixed(style, "style/"))

    def _validate_only(self, request: Request) -> Reply:
        return self._reply(request, values=self._validation(request.client, self.weights(request)))

    def _train(self, requests: Sequence[Request]) -> list[Reply]:
        round = requests[0].round
        private = {request.client: self._private(request) for request in requests}
        starts = {
            r.client: (self._assembled(private[r.client], r.tensors), r.tensors) for r in requests
        }
        phases = partial(self.method.phases, round)
        trained = self.trainer.train(starts, phases, round, learning_rate(self.settings, round))
        replies = []
        for request in requests:
            client, result = request.client, trained[request.client]
            counts = self.trainer.class_counts(client)
            kept, sent = self.method.reply(result.weights, private[client], counts)
            if kept:
                self._snapshots(client).keep_only(request.keep)
                self._snapshots(client).write(round, kept)
            values: dict[str, Any] = {"losses": result.losses, "steps": result.steps}
            if request.validate:
                # The last round's model, untouched by what was sent for this one's training.
                before = self._assembled(private[client], weights_in(request.tensors))
                values |= self._validation(client, before)
            replies.append(self._reply(request, round if kept else START, values, sent))
        return replies

    def _personalise(self, requests: Sequence[Request]) -> list[Reply]:
        """Validate the selected round's model, then again after each personal round.

        The model after p personal rounds is the snapshot `request.round + p`.
        """
        assert self.settings.lr is not None
        weights = {request.client: self.weights(request) for request in requests}
        disclosed = {client: self.method.disclose(each) for client, each in weights.items()}
        stages = {client: [self._validation(client, each)] for client, each in weights.items()}
        steps = dict.fromkeys(weights, 0)
        for done in range(self.method.personal_rounds):
            round = requests[0].round + done + 1
            starts: dict[str, Any] = {client: (each, {}) for client, each in weights.items()}
            rate = self.settings.lr * (1 - done / self.method.personal_rounds)
            trained = self.trainer.train(
                starts, lambda _: self.method.personal_phases(), round, rate
            )
            for client, result in trained.items():
                weights[client] = result.weights
                steps[client] += result.steps
                self._snapshots(client).write(round, result.weights)
                stages[client].append(self._validation(client, result.weights))
        return [
            self._reply(
                request,
                values={"steps": steps[request.client], **_joined(stages[request.client])},
                tensors=disclosed[request.client],
            )
            for request in requests
        ]

    def _finish(self, request: Request) -> Reply:
        """Store the client's model, and score it and the shared one on test data."""
        name, classes = request.client, self.federation.classes
        client = self.federation.clients[name]
        weights = self.weights(request) | self.method.adopt(request.candidate)
        model = self._model(name, weights)
        write_tensors(self.folder.client_model(name), weights_of(model))
        predicted = probabilities(model, client.test, len(classes), self.hardware)
        write_client_records(self.folder.client(name), client, classes, predicted)

        scores = scores_of(predicted, client.test.labels)
        scores |= {split: len(examples) for split, examples in client.splits().items()}
        scores["shared"] = None
        if shared := self.shared_model(
            weights_in(request.tensors) | section(request.tensors, "disclosed/")
        ):
            predicted = probabilities(shared, client.test, len(classes), self.hardware)
            scores["shared"] = scores_of(predicted, client.test.labels)
            del scores["shared"]["confusion"]
        return self._reply(request, values={"test": scores})

    def _validation(self, client: str, weights: Tensors) -> dict[str, Any]:
        examples = self.federation.clients[client].validation
        if not len(examples):
            return {}
        candidates = partial(self.method.candidates, self._model(client, weights))
        logits = outputs(candidates, examples, self.hardware)
        class_weights = self.trainer.class_weights(client)
        scores = validation_scores(logits, examples.labels, class_weights, self.settings.metric)
        return {"validation": scores}

    def _model(self, client: str, weights: Tensors) -> nn.Module:
        model = self.reused.load(weights).eval()
        if self.settings.reestimate:
            fit_statistics(model, self.federation.clients[client].train, self.hardware)
        return model

    @cached_property
    def _shared_reused(self) -> ReusedModel:
        with seeded_torch(generator(0)):
            network = self.method.shared_network()
        return ReusedModel(network.to(self.hardware.device, self.hardware.dtype))

    def _assembled(self, private: Tensors, message: Tensors) -> Tensors:
        return self.initial | self.method.assemble(private, message)

    def _private(self, request: Request) -> Tensors:
        return self._snapshots(request.client).read(request.version)

    def _snapshots(self, client: str) -> Snapshots:
        return Snapshots(self.folder.client(client))

    def _reply(
        self,
        request: Request,
        version: int = START,
        values: dict[str, Any] | None = None,
        tensors: Tensors | None = None,
    ) -> Reply:
        examples = len(self.trainer.data[request.client])
        return Reply(request.client, examples, version, values or {}, tensors or {})


def _joined(stages: list[dict[str, Any]]) -> dict[str, Any]:
    """Several validations as one, whose candidates are theirs end to end."""
    if not stages[0]:
        return {}
    lists = {
        key: [value for stage in stages for value in stage["validation"][key]]
        for key in ("metric", "loss")
    }
    return {"validation": stages[0]["validation"] | lists}
