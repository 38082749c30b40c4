"""The tensors that a method's replies hold. Both sides work this out for themselves.

A method declares its parts. Their tensors' names and shapes come from letting it reply once to
each exchange, untrained and on made-up inputs.
"""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unskew.config.settings import Settings
from unskew.deploy.protocol.wire import ProtocolError, quoted
from unskew.engine.client.inputs import Hardware
from unskew.engine.client.measuring import add_measurement
from unskew.engine.stages import Stages
from unskew.engine.stages.exchange import STATISTICS, ExchangeStage
from unskew.errors import InputError
from unskew.inputs import InputSpec
from unskew.methods.exchange import LocalResult, Part, TrainingData, Update
from unskew.methods.phase import Batch
from unskew.privacy import fixed_point
from unskew.privacy.gaussian import Budget
from unskew.randomness import generator
from unskew.runs.run_config import InitialModel
from unskew.runs.snapshots import START
from unskew.tasks import TASKS
from unskew.tensors import Tensors, all_finite, copied, weights_of

MADE_UP_EXAMPLES = 8


@dataclass(frozen=True)
class ReplySchema:
    stages: Stages
    initial: Tensors
    """The network's first weights, in the precision of training."""
    replies: dict[str, Tensors]
    """For each exchange, an example of everything that a reply may hold."""
    keeps_state: bool
    candidates: int
    classes: int
    agrees_on_scale: bool
    """Whether sites first send the sums of a table's columns, or of a regression's values."""

    @classmethod
    def of(cls, model: InitialModel, settings: Settings, spec: InputSpec, classes: int) -> Self:
        method, hardware = model.method, Hardware(torch.device("cpu"), settings.precision)
        network = copy.deepcopy(model.network).to(hardware.dtype).eval()
        initial, rng = weights_of(network), generator(0, "schema")
        stages = Stages(method, initial)
        count = 2 if spec.has_masks else MADE_UP_EXAMPLES  # maps take long, and nothing is measured
        x = torch.from_numpy(rng.random((count, *spec.network_shape)))
        with torch.no_grad():
            x = hardware.place(x if model.embedder is None else model.embedder(x.float()))
            x = F.pad(x, (0, len(spec.beside))) if spec.beside else x
            candidates = len(method.candidates(network, x))

        # The server's half is played only as far as a reply may depend on it.
        own = [*stages.opening, *filter(None, [stages.rounds]), *stages.closing]
        readers = [step for step in own if step.reads_message]
        server = method.start(copied(initial)) if readers else {}
        private: Tensors = {}
        replies, keeps_state = {}, False
        for step in stages.exchanges.values():
            message = copied(step.send(server, "site", rng)) if step in readers else {}
            result = _made_up_result(step, network, x, classes, private, message)
            with torch.set_grad_enabled(step not in stages.for_newcomers()):
                kept, sent = step.kept_and_sent(result)
            _check_class_counts(step, sent, classes)
            if step is stages.rounds:
                keeps_state, private = bool(kept), {} if kept else private
            private, replies[step.name] = private | kept, sent
            readers = [each for each in readers if each is not step]
            if readers and step in own:
                server = step.merge(server, [Update("site", len(x), sent)], rng)
        return cls(
            stages,
            initial,
            replies,
            keeps_state,
            candidates,
            classes,
            spec.needs_sums,
        )

    def parts(self, stage: str) -> dict[str, Part]:
        """The part of each tensor in a reply."""
        return {
            name: self.stages.exchanges[stage].part_of(name) for name in self.replies.get(stage, {})
        }

    def all_parts(self) -> set[Part]:
        return {part for stage in self.replies for part in self.parts(stage).values()}

    def consents(self) -> list[str]:
        named = {part.consent for part in self.all_parts() if part.consent}
        return sorted(named | ({STATISTICS} if self.agrees_on_scale else set()))

    def allowed(self, stage: str, consents: Collection[str]) -> Tensors:
        """What is left of a reply under these consents."""
        return {
            name: self.replies[stage][name]
            for name, part in self.parts(stage).items()
            if part.consent is None or part.consent in consents
        }

    def version_after(self, stage: str, round: int) -> int:
        return round if self.stages.by_name[stage].trains and self.keeps_state else START

    def check(self, stage: str, tensors: Tensors) -> None:
        """The optional tensors under one consent must be all there or all absent."""
        parts, names = self.parts(stage), set(map(fixed_point.plain_name, tensors))
        given = {p.consent or "" for name, p in parts.items() if name in names or not p.optional}
        expected = self.allowed(stage, given)
        if expected and (step := self.stages.exchanges[stage]).is_summed:
            expected = step.in_fixed_point(Update("", 1, expected), 1)
        check_tensors(tensors, expected)


@torch.no_grad()
def _made_up_result(
    step: ExchangeStage,
    network: nn.Module,
    x: Tensor,
    classes: int,
    private: Tensors,
    message: Tensors,
) -> LocalResult:
    y, ones = torch.arange(len(x)) % classes, x.new_ones(classes)
    task, targets = step.method.task.settings.task, None
    if not TASKS[task].is_single_label:
        y, targets = torch.zeros_like(y), torch.eye(len(x), classes).to(x)
    batch = Batch(x, y, ones, message, {}, x.new_empty(len(x), 0), private, 0.0, targets, task)
    measure = step.exchange.measure
    measured = add_measurement({}, measure(network, batch)) if measure else {}
    style = {"mean": torch.zeros(x.shape[1]), "deviation": torch.ones(x.shape[1])}
    counts = y.bincount(minlength=classes)
    data = TrainingData(
        network, lambda rows: iter([x[rows]]), y, torch.arange(len(x)), ones, targets
    )
    data = replace(data, units=data.groups, budget=Budget(1e6))  # so that the noise hides nothing
    weights = weights_of(network)
    return LocalResult(
        weights, private, message, measured, counts, lambda: style, 1, 1, lambda: data
    )


def _check_class_counts(step: ExchangeStage, sent: Tensors, classes: int) -> None:
    for name, value in sent.items():
        part = step.part_of(name)
        if part.counts and part.consent is None and value.shape != (classes,):
            raise InputError(f"{name} needs no consent, so it must hold one count per class.")


def check_tensors(tensors: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    for name in sorted(tensors.keys() ^ expected.keys()):
        problem = "missing" if name in expected else "not declared"
        raise ProtocolError(f"the tensor {quoted(name)} is {problem}")
    for name, value in tensors.items():
        if _form(value) != _form(expected[name]):
            raise ProtocolError(f"the tensor {name} is {_form(value)}, not {_form(expected[name])}")
        if not all_finite({name: value}):
            raise ProtocolError(f"the tensor {name} is not finite")
        if (
            name.endswith((".running_var", "/deviation"))
            and value.is_floating_point()
            and (value < 0).any()
        ):
            raise ProtocolError(f"the tensor {name} is negative")


def _form(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
