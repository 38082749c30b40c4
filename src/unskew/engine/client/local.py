"""The one local training loop: a group of sites goes through a round's phases."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from unskew.config.settings import Settings
from unskew.encoders.normalisation import frozen_mode, keeping_up
from unskew.engine.client.balance import ClassBalance
from unskew.engine.client.batches import Batches
from unskew.engine.client.groups import ClientGroup
from unskew.engine.client.inputs import Hardware
from unskew.errors import InputError
from unskew.methods.method_checks import tensors_from
from unskew.methods.phase import Batch, Phase
from unskew.tensors import Tensors


@dataclass(frozen=True)
class Job:
    """One site's part in a round."""

    weights: Tensors
    message: Tensors
    private: Tensors
    batches: Batches
    balance: ClassBalance
    ages: dict[str, int]
    """Of the BatchNorm layers whose statistics must keep up."""

    def form(self) -> tuple[Any, ...]:
        """Jobs of the same form can be stacked."""
        shapes = [
            frozenset((name, value.shape) for name, value in tensors.items())
            for tensors in (self.message, self.private)
        ]
        young = frozenset(self.ages.items())
        return self.batches.index.shape, self.batches.fresh_steps, young, *shapes


def learning_rate(settings: Settings, round: int) -> float:
    assert settings.lr is not None
    if settings.schedule == "constant":
        return settings.lr
    return settings.lr * (1 + math.cos(math.pi * (round - 1) / settings.rounds)) / 2


class LocalTraining:
    def __init__(
        self, group: ClientGroup, jobs: Sequence[Job], settings: Settings, hardware: Hardware
    ) -> None:
        self.group, self.settings, self.hardware = group, settings, hardware
        self.batches = [job.batches for job in jobs]
        self.labels = group.join([batches.labels for batches in self.batches], 1)
        targets = [batches.targets for batches in self.batches if batches.targets is not None]
        self.targets = [group.join(targets, 1)] if targets else []
        """One tensor or none, since None cannot be stacked."""
        self.class_weights = group.join([hardware.place(job.balance.weights) for job in jobs])
        self.class_offsets = group.join([hardware.place(job.balance.offsets) for job in jobs])
        self.message = self._join([job.message for job in jobs])
        self.private = self._join([job.private for job in jobs])
        self.ages = jobs[0].ages
        self.frozen: dict[str, list[Tensor]] = defaultdict(list)

    def run(self, phases: Sequence[Phase], rate: float) -> list[dict[str, float]]:
        """Train, and return each site's mean of every loss term, as `phase/term`."""
        self.group.network.train()
        means: Tensors = {}
        for phase in phases:
            means |= {f"{phase.name}/{term}": v for term, v in self._train(phase, rate).items()}
        # Only now is anything read back, so a GPU never waits between steps.
        by_term = {term: self.group.split(value.cpu()) for term, value in means.items()}
        return [{t: float(v[k]) for t, v in by_term.items()} for k in range(len(self.batches))]

    def _join(self, members: Sequence[Tensors]) -> Tensors:
        return {
            name: self.group.join([self.hardware.place(member[name]) for member in members])
            for name in members[0]
        }

    def _train(self, phase: Phase, rate: float) -> Tensors:
        optimiser = self._optimiser(phase, rate)
        steps = self.batches[0].steps
        noise = self.group.join([batches.noise(phase.noise) for batches in self.batches], 1)
        totals: Tensors = {}
        for step in range(steps):
            x = self._inputs(step)
            with self.hardware.autocast(), keeping_up(self.group.network, self.ages, step):
                frozen = self._frozen_features(phase, step, x)
                terms = self.group.call(
                    partial(_loss, phase, self.settings.task),
                    self._restyled(x, step) if phase.restyled else x,
                    self.labels.select(-2, step),
                    self.class_weights,
                    self.message,
                    frozen,
                    noise.select(-3, step),
                    self.private,
                    self.class_offsets,
                    *(targets.select(-3, step) for targets in self.targets),
                )
            torch.stack(list(terms.values())).sum().backward()
            if self.settings.clip_norm:
                self.group.clip_gradients(self.settings.clip_norm)
            optimiser.step()
            optimiser.zero_grad()
            totals = {term: totals.get(term, 0) + value.detach() for term, value in terms.items()}
        return {term: total / steps for term, total in totals.items()}

    def _optimiser(self, phase: Phase, rate: float) -> torch.optim.Optimizer:
        """A new one for each phase. All kinds work value by value, so stacking changes nothing."""
        groups: dict[float, list[Tensor]] = defaultdict(list)
        for name, weight in self.group.trainable.items():
            names = self.group.names[name]
            factors = [f for part, f in phase.trains.items() if _lies_in(names, part)]
            weight.requires_grad_(bool(factors))
            if factors:
                groups[factors[-1]].append(weight)
        parts = [{"params": weights, "lr": rate * factor} for factor, weights in groups.items()]
        if not parts:
            raise InputError(
                f"The phase {phase.name!r} trains {list(phase.trains)}, but the network has no "
                "such weights. Name its submodules, such as extractor or head."
            )
        decay = self.settings.weight_decay
        if self.settings.optimizer != "sgd":
            kind = torch.optim.AdamW if self.settings.optimizer == "adamw" else torch.optim.Adam
            return kind(parts, weight_decay=decay, fused=True)
        return torch.optim.SGD(
            parts, momentum=self.settings.momentum, weight_decay=decay, fused=True
        )

    def _inputs(self, step: int) -> Tensor:
        stored = [batches.stored_inputs(step) for batches in self.batches]
        kind = self.batches[0].examples.input
        return self.hardware.prepared(kind, self.group.join(stored, kind.stack_dim))

    def _restyled(self, x: Tensor, step: int) -> Tensor:
        styles = [batches.styles for batches in self.batches if batches.styles]
        if not styles:
            return x
        scale, shift = (self.group.join([s[part][step] for s in styles], 1) for part in (0, 1))
        pixels = (..., *[None] * (x.ndim - scale.ndim))
        return torch.addcmul(shift[pixels], x, scale[pixels])

    def _frozen_features(self, phase: Phase, step: int, x: Tensor) -> Tensors:
        if step >= self.batches[0].fresh_steps and phase.frozen:
            places = self.group.join([batches.first_seen[step] for batches in self.batches])
            return {
                name: torch.cat(self.frozen[name], -2).take_along_dim(places[..., None], -2)
                for name in phase.frozen
            }
        if missing := [name for name in phase.frozen if len(self.frozen[name]) <= step]:
            with frozen_mode(self.group.network, self.settings.reestimate):
                for name in missing:
                    self.frozen[name].append(self.group.call(phase.frozen[name], self.message, x))
        return {name: self.frozen[name][step] for name in phase.frozen}


def _loss(phase: Phase, task: str, model: Any, *fields: Any) -> Tensors:
    batch = replace(Batch(*fields), task=task)
    terms = tensors_from(f"loss in the phase {phase.name!r}", phase.loss(model, batch))
    for name in (name for name, term in terms.items() if term.numel() != 1):
        raise InputError(f"The loss term {name!r} must be one number. Take its mean.")
    return terms


def _lies_in(names: Sequence[str], part: str) -> bool:
    return not part or any(name == part or name.startswith(f"{part}.") for name in names)
