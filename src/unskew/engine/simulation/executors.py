"""Executors of a simulation: in this process, or in worker processes."""

import multiprocessing
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import groupby

import numpy as np
import torch

from unskew.config.settings import Settings
from unskew.engine.client.runtime import ClientRuntime
from unskew.engine.messages import Executor, Reply, Request
from unskew.engine.simulation.workers import Workers

STACK_SIZE = {"cpu": 10, "cuda": 100}


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def can_fork() -> bool:
    """Forking is unsafe off Linux, and once autograd has started a GPU's threads."""
    return sys.platform == "linux" and not torch.cuda.is_available()


def resolve_execution(
    settings: Settings, per_round: int, device: torch.device
) -> dict[str, object]:
    """The executor and the threads per site, by a fixed rule and never by timing."""
    overhead_bound = {"tiny", "mlp", "small", "cnn"} if device.type == "cuda" else {"tiny", "mlp"}
    stacks = (settings.freeze or settings.backbone in overhead_bound) and per_round >= 4
    executor = settings.executor
    if executor == "auto":
        executor = "stacked" if stacks else "clients"
    cores_would_idle = not can_fork() or (2 * per_round < cores() and not stacks)
    return {
        "executor": executor,
        "threads": settings.threads or (cores() if cores_would_idle else 1),
    }


class Simulation:
    """Cuts an exchange into parcels. They never depend on the workers, so neither do results."""

    def __init__(self, runtime: ClientRuntime, workers: Workers | None) -> None:
        self.runtime, self.workers = runtime, workers

    def exchange(self, requests: Sequence[Request]) -> list[Reply]:
        parcels = sorted(self._parcels(requests), key=self._work, reverse=True)
        answers = self.workers.map(parcels) if self.workers else map(self.runtime.handle, parcels)
        return [reply for replies in answers for reply in replies]

    def _parcels(self, requests: Sequence[Request]) -> Iterator[list[Request]]:
        device, settings = self.runtime.hardware.device.type, self.runtime.settings
        size = (settings.stack_size or STACK_SIZE[device]) if settings.executor == "stacked" else 1
        fewest = 2 if device == "cpu" and not settings.stack_size else 1  # to busy two cores
        # Sites of like size take as many steps, which stacking needs.
        ordered = sorted(requests, key=lambda r: (r.stage, self._work([r]), r.client))
        for _, same_stage in groupby(ordered, key=lambda request: request.stage):
            group = list(same_stage)
            count = max(-(-len(group) // size), min(len(group), fewest))
            for part in np.array_split(np.arange(len(group)), count):
                yield [group[index] for index in part]

    def _work(self, parcel: list[Request]) -> int:
        data, stages = self.runtime.trainer.data, self.runtime.stages.by_name
        return sum(len(data[r.client]) * (4 if stages[r.stage].trains else 1) for r in parcel)


@contextmanager
def simulate(runtime: ClientRuntime) -> Iterator[Executor]:
    settings = runtime.settings
    count = min(settings.workers or cores(), len(runtime.federation.clients))
    before = torch.get_num_threads()
    torch.set_num_threads(settings.threads or 1)
    try:
        # A worker of the user's own pool may start no processes. Results do not depend on them.
        may_fork = can_fork() and not multiprocessing.current_process().daemon
        if count > 1 and settings.threads == 1 and may_fork:
            with closing(Workers(runtime.handle, count)) as workers:
                yield Simulation(runtime, workers)
        else:
            yield Simulation(runtime, None)
    finally:
        torch.set_num_threads(before)
