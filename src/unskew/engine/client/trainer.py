"""Trains clients whose data this process holds, stacking those that can be."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unskew.config.training import Settings
from unskew.data import Examples
from unskew.engine.client.augmentation import measure_style
from unskew.engine.client.batches import Batches
from unskew.engine.client.groups import ReusedModel, SingleClient, StackedClients
from unskew.engine.client.inputs import Hardware, read
from unskew.engine.client.local import Job, LocalTraining
from unskew.engine.messages import POOL
from unskew.errors import Diverged, UnskewWarning
from unskew.methods.contract import Phase
from unskew.randomness import generator, seeded_torch
from unskew.tensors import Tensors, all_finite, section

RESIDENT_SHARE = 0.25
"""Training data stays on a GPU if it takes at most this share of the free memory."""


@dataclass(frozen=True)
class Trained:
    weights: Tensors
    losses: dict[str, float]
    steps: int


class Trainer:
    def __init__(
        self,
        reused: ReusedModel,
        data: Mapping[str, Examples],
        classes: Sequence[str],
        settings: Settings,
        hardware: Hardware,
    ) -> None:
        self.reused, self.data, self.classes = reused, data, classes
        self.settings, self.hardware = settings, hardware
        self.stacks = settings.executor == "stacked"
        self._styles: dict[str, Tensors] = {}
        self._on_gpu: dict[str, Tensor] = {}
        if hardware.device.type == "cuda":
            size = sum(len(each) * each.inputs(slice(1)).nbytes for each in data.values())
            if size <= RESIDENT_SHARE * torch.cuda.mem_get_info(hardware.device)[0]:
                self._on_gpu = {name: read(each).to(hardware.device) for name, each in data.items()}

    def train(
        self,
        starts: Mapping[str, tuple[Tensors, Tensors]],
        phases: Callable[[Tensors], Sequence[Phase]],
        round: int,
        rate: float,
    ) -> dict[str, Trained]:
        """One round for each client, from its (weights, message)."""
        groups: dict[Any, dict[str, Job]] = defaultdict(dict)
        for client, start in starts.items():
            job = self._job(client, round, *start)
            groups[job.form() if self.stacks else client][client] = job
        trained: dict[str, Trained] = {}
        for jobs in groups.values():
            try:
                trained |= self._train_together(jobs, phases, round, rate)
            except RuntimeError as error:
                if len(jobs) == 1:
                    raise
                reason = str(error).splitlines()[0]
                warnings.warn(f"Cannot stack clients: {reason}", UnskewWarning, stacklevel=1)
                for client in jobs:
                    trained |= self.train({client: starts[client]}, phases, round, rate)
        return trained

    def style(self, client: str) -> Tensors:
        if client not in self._styles:
            self._styles[client] = measure_style(self.data[client], self.hardware)
        return self._styles[client]

    def class_counts(self, client: str) -> Tensor:
        return torch.from_numpy(np.bincount(self.data[client].labels, minlength=len(self.classes)))

    def class_weights(self, client: str) -> Tensor:
        """Balanced weights have a mean of 1 over the client's training examples."""
        weights = self.settings.class_weights
        if weights == "balanced":
            counts = self.class_counts(client)
            return counts.sum() / (counts > 0).sum() / counts.clamp(min=1)
        by_name = weights if isinstance(weights, dict) else {}
        return torch.tensor([by_name.get(name, 1.0) for name in self.classes])

    def _job(self, client: str, round: int, weights: Tensors, message: Tensors) -> Job:
        rng = generator(self.settings.seed, round, client, "batches")
        batches = Batches(
            self.data[client], self.settings, self.hardware, rng, self._on_gpu.get(client)
        )
        if styles := section(message, "style/"):
            batches.restyle(self.style(client), styles)
        return Job(weights, message, batches, self.class_weights(client))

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
        training = LocalTraining(group, members, self.settings, self.hardware)
        dropout = generator(self.settings.seed, round, next(iter(jobs)), "dropout")
        with seeded_torch(dropout, self.hardware.device):
            losses = training.run(declared, rate)
        trained = {}
        for client, weights, terms in zip(jobs, group.weights(), losses, strict=True):
            if not (all(map(math.isfinite, terms.values())) and all_finite(weights)):
                raise Diverged(
                    f"Training diverged in round {round} at client "
                    f"{'pooled' if client == POOL else client!r}: the loss is not finite. "
                    "The last good checkpoint is kept. Start again with a lower --lr."
                )
            trained[client] = Trained(weights, terms, first.batches.steps * len(declared))
        return trained
