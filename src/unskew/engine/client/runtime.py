"""The site half of a run. A simulation runs every site, and a real site one."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from unskew.config.settings import Settings
from unskew.data import Examples, Federation, concatenate, group_numbers
from unskew.data.floors import floored
from unskew.data.masks import vouched_for
from unskew.engine.client.answering import Answering, remember_appearance
from unskew.engine.client.groups import ReusedModel
from unskew.engine.client.inputs import Hardware, chunks
from unskew.engine.client.label_check import check_labels
from unskew.engine.client.local import learning_rate
from unskew.engine.client.mask_scores import check_values, draw_overlays, score_masks
from unskew.engine.client.masks import as_slices, overlaps, validation_overlap
from unskew.engine.client.measuring import measure
from unskew.engine.client.scoring import (
    fit_statistics,
    joined_validations,
    outputs,
    raw_outputs,
    validation_scores,
)
from unskew.engine.client.trainer import RoundStart, Trainer
from unskew.engine.messages import (
    POOL,
    SHARED,
    Reply,
    Request,
)
from unskew.engine.stages import Stages
from unskew.engine.stages.exchange import ExchangeStage
from unskew.errors import InputError
from unskew.evaluation.rule import Rule
from unskew.methods.closed_form import Company, gathers_moments
from unskew.methods.exchange import HELD_OUT, LocalResult, TrainingData
from unskew.methods.method_checks import tensors_from
from unskew.metrics import Array
from unskew.privacy.floor import Floor
from unskew.randomness import generator, seeded_torch
from unskew.runs.answers_file import read_rule
from unskew.runs.folder import RunFolder
from unskew.runs.records import write_tested
from unskew.runs.run_config import InitialModel
from unskew.runs.snapshots import CLOSED, START, Snapshots
from unskew.runs.storage import write_tensors
from unskew.tasks import TASKS
from unskew.tensors import Tensors, copied, section, split_off, weights_in, weights_of

SHOWN = "shown"
"""Beside the test scores of a real site, those without its classes of few patients."""


class ClientRuntime:
    """Answers requests from a site's data and from its private state in the run folder.

    A method gets copies of all tensors, so what it changes in place reaches no other site.
    What rests on fewer patients than the `floor` is hidden from what it measures.
    """

    def __init__(
        self,
        initial_model: InitialModel,
        federation: Federation,
        settings: Settings,
        folder: RunFolder,
        floor: Floor | None = None,
        as_read: Federation | None = None,
        absent_lift: float | None = None,
    ) -> None:
        """`as_read` holds the inputs that came before any frozen trunk.

        An `absent_lift` is for `Answering`.
        """
        self.as_read, self.absent_lift = as_read or federation, absent_lift
        self.method, self.federation = initial_model.method, federation
        self.settings, self.folder, self.floor = settings, folder, floor or Floor()
        self.hardware = Hardware.for_training(settings)
        network = initial_model.network.to(self.hardware.device, self.hardware.dtype)
        self.reused, self.initial = ReusedModel(network), weights_of(network)
        self.stages = Stages(self.method, self.initial)
        data = {
            name: as_slices(c.train)
            if federation.spec.has_masks
            else c.train.learned(federation.spec)
            for name, c in federation.clients.items()
        }
        if self.method.pools_data:
            data[POOL] = concatenate(list(data.values()))
        self.trainer = Trainer(
            self.reused, data, federation.classes, settings, self.hardware, initial_model.transform
        )
        self.trainer.hastens_statistics = initial_model.hastens_statistics

    def handle(self, requests: Sequence[Request]) -> list[Reply]:
        """Requests of one stage and round. Those that train may be stacked."""
        with self.hardware.deterministic():
            return self.stages.by_name[requests[0].stage].reply(self, requests)

    def weights(self, request: Request) -> Tensors:
        """The site's model at the request's version and the weights of its message."""
        if request.version > request.round:  # a personal model is whole already
            return self._private(request)
        return self._assembled(self._private(request), copied(weights_in(request.tensors)))

    def shared_model(self, weights: Tensors) -> nn.Module | None:
        """None for a method whose server does not hold a whole model."""
        reused = self._shared_reused
        return reused.load(weights).eval() if set(reused.state) <= set(weights) else None

    def plain_scores(
        self, model: nn.Module, examples: Examples, client: str | None = None
    ) -> dict[str, Any]:
        """Of the shared model, which is not calibrated. A `client` records each example's part."""
        found = self._outputs(model, examples)
        rule = Rule.plain(self.settings.task, self.federation.spec.target)
        if client is not None:
            folder, metric = self.folder.client(client), self.settings.metric
            write_tested(folder, "shared", rule, rule.answer(found), examples, metric)
        return rule.scores(found, examples.truth)

    def exchange(self, stage: ExchangeStage, request: Request) -> Reply:
        start = self._start(request)
        kept, sent = self._answer(stage, request, start, copied(start.weights))
        for name in (name for name in weights_in(kept) if not self.method.is_private(name)):
            raise InputError(
                f"The exchange {request.stage!r} keeps {name!r}, which is a shared weight. Name it "
                "in `is_private`, or keep it in a section."
            )
        if kept:
            self._snapshots(request.client).add(CLOSED if stage.follows_rounds else START, kept)
        return self._reply(request, tensors=sent)

    def train(self, stage: ExchangeStage, requests: Sequence[Request]) -> list[Reply]:
        round = requests[0].round
        rate = learning_rate(self.settings, round)
        starts = {request.client: self._start(request) for request in requests}
        trained = self.trainer.train(starts, partial(self.method.phases, round), round, rate)

        replies = []
        for request in requests:
            client, result = request.client, trained[request.client]
            values: dict[str, Any] = {"losses": result.losses, "steps": result.steps}
            if request.validate:  # the last round's model, untouched by this one's sections
                values |= self._validation(client, self.weights(request))
            training = {"rate": rate, "steps": result.phase_steps, "losses": result.losses}
            kept, sent = self._answer(stage, request, starts[client], result.weights, **training)
            if kept:
                self._snapshots(client).keep_only(request.keep)
                self._snapshots(client).write(round, kept)
            replies.append(self._reply(request, round if kept else START, values, sent))
        return replies

    def _answer(
        self,
        stage: ExchangeStage,
        request: Request,
        start: RoundStart,
        weights: Tensors,
        **training: Any,
    ) -> tuple[Tensors, Tensors]:
        """Measure, and let the exchange say what is kept and what is sent."""
        client = request.client
        counts, measured = self.trainer.class_counts(client), {}
        visible = cache(partial(self._visible, client, stage))
        if stage.exchange.measure:
            measured = measure(
                stage.exchange.measure,
                self._model(client, weights),
                visible(),
                self.trainer.balance(client),
                start.message,
                start.private,
                self.hardware,
                self.settings.task,
            )
        style = partial(self.trainer.style, client)
        result = LocalResult(
            weights,
            start.private,
            start.message,
            measured,
            counts,
            style,
            floor=self.floor,
            **training,
        )
        if stage.gathers and not stage.trains:
            result = replace(result, data=lambda: self._training_data(client, weights, visible()))
        return self._conclude(stage, client, result)

    def _conclude(
        self, stage: ExchangeStage, client: str, result: LocalResult
    ) -> tuple[Tensors, Tensors]:
        if stage not in self.stages.for_newcomers():
            return stage.kept_and_sent(result)
        data = partial(self._training_data, client, result.weights)
        with torch.no_grad():
            return stage.kept_and_sent(replace(result, data=data))

    def _visible(self, client: str, stage: ExchangeStage) -> Examples:
        examples, task = self.trainer.data[client], TASKS[self.settings.task]
        floor = self.floor if gathers_moments(stage.exchange) else replace(self.floor, hidden=())
        has_cells = examples.input.is_features and not self.settings.freeze
        return floored(examples, task, len(self.federation.classes), floor, has_cells)

    def _training_data(
        self, client: str, weights: Tensors, only: Examples | None = None
    ) -> TrainingData:
        examples = self.trainer.data[client] if only is None else only
        return TrainingData(
            self._model(client, weights),
            lambda rows: chunks(examples.take(rows.numpy()), self.hardware),
            torch.tensor(examples.labels),
            torch.from_numpy(group_numbers(examples)),
            self.trainer.balance(client).weights,
            None if examples.targets is None else torch.tensor(examples.targets),
        )

    def validate(self, request: Request) -> Reply:
        return self._reply(request, values=self._validation(request.client, self.weights(request)))

    def personalise(self, requests: Sequence[Request]) -> list[Reply]:
        """Validate the selected round's model, then again after each personal round.

        The model after p personal rounds is the snapshot `request.round + p`.
        """
        assert self.settings.lr is not None
        weights = {request.client: self.weights(request) for request in requests}
        tried = {client: [self._validation(client, each)] for client, each in weights.items()}
        steps = dict.fromkeys(weights, 0)
        for done in range(self.method.personal_rounds):
            round = requests[0].round + done + 1
            starts = {client: RoundStart(each, {}, {}) for client, each in weights.items()}
            rate = self.settings.lr * (1 - done / self.method.personal_rounds)
            trained = self.trainer.train(
                starts, lambda _: self.method.personal_phases(), round, rate
            )
            for client, result in trained.items():
                weights[client] = result.weights
                steps[client] += result.steps
                self._snapshots(client).write(round, result.weights)
                tried[client].append(self._validation(client, result.weights))
        return [
            self._reply(r, values={"steps": steps[r.client], **joined_validations(tried[r.client])})
            for r in requests
        ]

    def test(self, request: Request) -> Reply:
        """Store the site's model, and score it and the shared one on test data."""
        name = request.client
        client = self.federation.clients[name]
        model = self._model(name, self.method.final_own(self.weights(request), request.candidate))
        private, folder = self._private(request), self.folder.client(name)
        company = Company.of(self.method, private)
        if company and not self.settings.epsilon:  # whether it stops would tell of the data
            check_labels(name, client.train, self.federation, company)
        write_tensors(self.folder.client_model(name), weights_of(model))
        shared = self.shared_model(section(request.tensors, SHARED))
        if self.federation.spec.has_masks:
            scores = self._finish_masks(name, model, shared)
        else:
            scores = Answering(
                name, self.federation, self.settings, folder, self.absent_lift
            ).finish(model, self.hardware, section(private, HELD_OUT), company)
        remember_appearance(folder, self.as_read.clients[name].train)
        scores |= {split: len(examples) for split, examples in client.splits().items()}
        values = {"test": scores | self._shared_scores(shared, client.test, name)}
        if len(shown := self._scorable(client.test)) < len(client.test) and (
            rule := read_rule(folder)
        ):
            found = self._outputs(model, shown)
            values[SHOWN] = rule.scores(found, shown.truth) | self._shared_scores(shared, shown)
            if not len(shown):  # or the missing scores would pass for a broken model's
                values[SHOWN]["test"] = 0

        return self._reply(request, values=values)

    def _finish_masks(self, name: str, own: nn.Module, shared: nn.Module | None) -> dict[str, Any]:
        federation, folder, hardware = self.federation, self.folder.client(name), self.hardware
        if shared and not vouched_for(self.settings.class_map or {}):
            check_values(shared, name, federation.clients[name].train, federation.classes, hardware)
        scores, found = score_masks(own, name, federation, folder, hardware)
        if self.settings.show_images and len(found):
            draw_overlays(own, name, federation, found, folder, hardware)
        return scores

    def _outputs(self, model: nn.Module, examples: Examples) -> Array:
        spec, classes = self.federation.spec, self.federation.classes
        if spec.has_masks:
            return overlaps(model.eval(), examples, spec, classes, self.hardware)
        return raw_outputs(model, examples, len(classes), self.hardware)

    def _shared_scores(
        self, shared: nn.Module | None, examples: Examples, client: str | None = None
    ) -> dict[str, Any]:
        scores = self.plain_scores(shared, examples, client) if shared else {}
        return {"shared": {key: v for key, v in scores.items() if key != "confusion"} or None}

    def _scorable(self, examples: Examples) -> Examples:
        """A score that counts each class would tell how a class's only patient fared."""
        task, classes = TASKS[self.settings.task], len(self.federation.classes)
        if not task.is_single_label:
            is_open = self.floor.patients <= 1 or not len(examples)
            groups = group_numbers(examples)
            is_shown = is_open or task.is_scorable(examples.truth, groups)
            if task.has_masks:  # the distance is of the marked ones alone, and so nearly is Dice
                is_shown = not 0 < len({*groups[examples.truth.any(1)]}) < self.floor.patients
            return examples if is_shown else examples.take(slice(0))
        kept = floored(examples, task, classes, Floor(self.floor.patients), False)
        # Without the few cases, the score of the one class that is left would only flatter.
        is_left_alone = len(kept) < len(examples) and len(np.unique(kept.labels)) < 2
        return kept.take(slice(0)) if is_left_alone else kept

    def _validation(self, client: str, weights: Tensors) -> dict[str, Any]:
        examples = self._scorable(self.federation.clients[client].validation)
        examples = examples.learned(self.federation.spec)
        if not len(examples):
            return {}
        candidates = partial(self.method.candidates, self._model(client, weights))
        if self.federation.spec.has_masks:
            classes = len(self.federation.classes)
            return {"validation": validation_overlap(candidates, examples, classes, self.hardware)}
        logits = outputs(candidates, examples, self.hardware)
        class_weights = self.trainer.balance(client).weights
        scores = validation_scores(logits, examples, class_weights, self.settings)
        return {"validation": scores}

    def _model(self, client: str, weights: Tensors) -> nn.Module:
        model = self.reused.load(weights).eval()
        if self.settings.reestimate:
            fit_statistics(model, self.trainer.data[client], self.hardware)
        return model

    @cached_property
    def _shared_reused(self) -> ReusedModel:
        with seeded_torch(generator(0)):
            network = self.method.shared_network()
        return ReusedModel(network.to(self.hardware.device, self.hardware.dtype))

    def _start(self, request: Request) -> RoundStart:
        private, message = self._private(request), copied(request.tensors)
        return RoundStart(self._assembled(private, message), message, private)

    def _assembled(self, private: Tensors, message: Tensors) -> Tensors:
        return self.initial | tensors_from("`assemble`", self.method.assemble(private, message))

    def _private(self, request: Request) -> Tensors:
        snapshots, stage = self._snapshots(request.client), self.stages.by_name[request.stage]
        private = snapshots.read(request.version)
        if request.version > request.round:
            return private
        if self.stages.aside:
            aside, _ = split_off(snapshots.read(START), self.stages.aside)
            if stage.trains:  # which would move large sections to the GPU for nothing
                private, aside = split_off(private, self.stages.aside)[1], weights_in(aside)
            private |= aside
        return private | (snapshots.read(CLOSED) if stage.follows_rounds else {})

    def _snapshots(self, client: str) -> Snapshots:
        return Snapshots(self.folder.client(client))

    def _size(self, client: str) -> int:
        """A volume counts once, however many slices it has."""
        own = self.federation.clients.get(client)
        return len(own.train if own else self.trainer.data[client])

    def _reply(
        self,
        request: Request,
        version: int = START,
        values: dict[str, Any] | None = None,
        tensors: Tensors | None = None,
    ) -> Reply:
        examples = self._size(request.client)
        return Reply(request.client, examples, version, values or {}, tensors or {})
