"""Trains sites whose data this process holds, stacking those that can be."""

import gc
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unskew.config.settings import Settings
from unskew.data import Examples
from unskew.encoders.normalisation import ages
from unskew.engine.client.augmentation import measure_style
from unskew.engine.client.balance import ClassBalance, class_balance
from unskew.engine.client.batches import Batches
from unskew.engine.client.groups import ReusedModel, SingleClient, StackedClients
from unskew.engine.client.inputs import Hardware, read
from unskew.engine.client.local import Job, LocalTraining
from unskew.engine.messages import POOL
from unskew.errors import Diverged, UnskewWarning
from unskew.methods.method_checks import check_type
from unskew.methods.phase import Phase
from unskew.randomness import generator, seeded_torch
from unskew.tensors import Tensors, Transform, all_finite, section, sections_in

GPU_MEMORY_SHARE = 0.25
"""Training data stays on a GPU if it takes at most this share of the free memory."""


@dataclass(frozen=True)
class RoundStart:
    """What a site begins a round with."""

    weights: Tensors
    message: Tensors
    private: Tensors


@dataclass(frozen=True)
class Trained:
    weights: Tensors
    losses: dict[str, float]
    phase_steps: int
    steps: int
    """Over all phases."""


class Trainer:
    def __init__(
        self,
        reused: ReusedModel,
        data: Mapping[str, Examples],
        classes: Sequence[str],
        settings: Settings,
        hardware: Hardware,
        transform: Transform | None = None,
    ) -> None:
        self.reused, self.data, self.classes = reused, data, classes
        self.settings, self.hardware, self.transform = settings, hardware, transform
        self.stacks = settings.executor == "stacked"
        self.spares_absent_classes, self.hastens_statistics = False, True
        self._styles: dict[str, Tensors] = {}
        self._on_gpu: dict[str, Tensor] = {}
        if hardware.device.type == "cuda":
            size = sum(len(each) * each.inputs(slice(1)).nbytes for each in data.values())
            if size <= GPU_MEMORY_SHARE * torch.cuda.mem_get_info(hardware.device)[0]:
                self._on_gpu = {name: read(each).to(hardware.device) for name, each in data.items()}

    def train(
        self,
        starts: Mapping[str, RoundStart],
        phases: Callable[[Tensors], Sequence[Phase]],
        round: int,
        rate: float,
    ) -> dict[str, Trained]:
        groups: dict[Any, dict[str, Job]] = defaultdict(dict)
        for client, start in starts.items():
            job = self._job(client, round, start)
            groups[job.form() if self.stacks else client][client] = job
        trained: dict[str, Trained] = {}
        for jobs in groups.values():
            try:
                trained |= self._train_together(jobs, phases, round, rate)
                continue
            except RuntimeError as error:
                if len(jobs) == 1:
                    raise
                reason = str(error).splitlines()[0]
            # Only here has the error let go of the failed stack, whose memory may be the trouble.
            gc.collect()
            warnings.warn(f"Cannot stack sites: {reason}", UnskewWarning, stacklevel=1)
            for client in jobs:
                trained |= self.train({client: starts[client]}, phases, round, rate)
        return trained

    def style(self, client: str) -> Tensors:
        if client not in self._styles:
            self._styles[client] = measure_style(self.data[client], self.hardware)
        return self._styles[client]

    def class_counts(self, client: str) -> Tensor:
        return torch.from_numpy(np.bincount(self.data[client].labels, minlength=len(self.classes)))

    def balance(self, client: str) -> ClassBalance:
        counts = self.class_counts(client)
        balance = class_balance(counts, self.classes, self.settings)
        return balance.sparing(counts == 0) if self.spares_absent_classes else balance

    def _job(self, client: str, round: int, start: RoundStart) -> Job:
        rng = generator(self.settings.seed, round, client, "batches")
        batches = Batches(
            self.data[client],
            self.settings,
            self.hardware,
            rng,
            self._on_gpu.get(client),
            self.transform,
        )
        if styles := section(start.message, "style/"):
            batches.restyle(self.style(client), styles)
        private = sections_in(start.private)
        young = ages(start.weights) if self.hastens_statistics or round == 1 else {}
        return Job(start.weights, start.message, private, batches, self.balance(client), young)

    def _train_together(
        self,
        jobs: Mapping[str, Job],
        phases: Callable[[Tensors], Sequence[Phase]],
        round: int,
        rate: float,
    ) -> dict[str, Trained]:
        members = list(jobs.values())
        first = members[0]
        group = (
            StackedClients(self.reused, [job.weights for job in members])
            if len(members) > 1
            else SingleClient(self.reused, first.weights)
        )
        declared = phases(first.message)
        check_type("What `phases` gives", declared, Phase, many=True)
        training = LocalTraining(group, members, self.settings, self.hardware)
        dropout = generator(self.settings.seed, round, next(iter(jobs)), "dropout")
        with seeded_torch(dropout, self.hardware.device):
            losses = training.run(declared, rate)
        trained = {}
        for client, weights, terms in zip(jobs, group.weights(), losses, strict=True):
            if not (all(map(math.isfinite, terms.values())) and all_finite(weights)):
                raise Diverged(
                    f"Training diverged in round {round} at site "
                    f"{'pooled' if client == POOL else client!r}: the loss is not finite. "
                    "Start again with a lower --lr."
                )
            steps = first.batches.steps
            trained[client] = Trained(weights, terms, steps, steps * len(declared))
        return trained
