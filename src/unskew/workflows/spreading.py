"""Work spread over jobs through submitit: on this machine's GPUs and cores, or on Slurm."""

import os
import re
import shutil
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from tempfile import mkdtemp
from typing import Any, Self, TypeVar

import torch

from unskew.data import Client, Federation
from unskew.engine.client.features import embed
from unskew.engine.client.inputs import Hardware
from unskew.errors import InputError, UnskewError, UnskewWarning
from unskew.inputs.images.cache import private_cache
from unskew.progress import log
from unskew.runs.run_config import RunConfig

MOST_JOBS = 1000
MINUTES = {"local": 365 * 24 * 60, "slurm": 24 * 60}

T = TypeVar("T")
Share = tuple[int, int]
"""Job i, counted from 1, of n."""


@dataclass(frozen=True)
class Spread:
    engine: str
    count: int

    @classmethod
    def parse(cls, text: str | None) -> Self | None:
        if text is None:
            return None
        match = re.fullmatch(r"(local|slurm):(\d{1,9})", str(text))
        if not match or not 1 <= int(match[2]) <= MOST_JOBS:
            raise InputError(
                f"--spread takes local:N or slurm:N, with N from 1 to {MOST_JOBS:,}, not {text!r}."
            )
        if find_spec("submitit") is None:
            raise InputError("--spread needs: pip install 'unskew[cluster]'")
        if match[1] == "slurm" and not shutil.which("sbatch"):
            raise InputError("--spread slurm needs `sbatch`. Run it on a cluster's login node.")
        return cls(match[1], int(match[2]))

    def run(self, work: Callable[[Share], T]) -> list[T]:
        """Each job's result. The jobs' folder is kept only if one fails, for its logs."""
        import submitit

        parent = private_cache("jobs")
        folder = mkdtemp(dir=parent)  # only this user can write what is unpickled there
        executor = submitit.AutoExecutor(folder, cluster=self.engine)
        executor.update_parameters(name="unskew", timeout_min=MINUTES[self.engine])
        gpus = _gpus() if self.engine == "local" else None
        shares = [(number, self.count) for number in range(1, self.count + 1)]
        jobs = executor.submit_array([_Job(work, share, gpus) for share in shares])
        log.info("Waiting for %d jobs. Their logs are in %s", self.count, folder)
        try:
            outcomes = [job.result() for job in jobs]
        except BaseException as error:
            for job in jobs:
                job.cancel(check=False)
            if isinstance(error, submitit.core.utils.UncompletedJobError):
                raise UnskewError(
                    f"A job failed or ran out of time. See the logs in {folder}, and repeat the "
                    "command to go on."
                ) from error
            raise
        shutil.rmtree(folder, ignore_errors=True)
        for message in dict.fromkeys(message for _, said in outcomes for message in said):
            warnings.warn(message, UnskewWarning, stacklevel=1)
        for failure in (result for result, _ in outcomes if isinstance(result, UnskewError)):
            raise failure
        return [result for result, _ in outcomes]


@dataclass(frozen=True)
class _Job:
    work: Callable[[Share], Any]
    share: Share
    gpus: list[str] | None
    """Those to choose from, where the engine does not share out the machine."""

    def __call__(self) -> tuple[Any, list[str]]:
        """The result or its explained failure, and the warnings."""
        if self.gpus is not None:
            self._take_part_of_machine(self.gpus)
        with warnings.catch_warnings(record=True) as caught:
            try:
                result = self.work(self.share)
            except UnskewError as error:
                result = error
        return result, [str(each.message) for each in caught if each.category is UnskewWarning]

    def _take_part_of_machine(self, gpus: list[str]) -> None:
        index, count = self.share[0] - 1, self.share[1]
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus[index % len(gpus)] if gpus else ""
        if sys.platform == "linux":
            cores = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, cores[index % len(cores) :: count])
        torch.set_num_threads(max(1, torch.get_num_threads() // count))


def cache_features(
    run_config: RunConfig, federation: Federation, share: Share, precision: str | None = None
) -> None:
    """Put every nth input's features into the cache, where the run will find them.

    A run on another machine looks for them in its own `precision`.
    """
    settings, rows = run_config.settings, slice(share[0] - 1, None, share[1])
    clients = {
        name: Client(*(part.take(rows) for part in client.splits().values()))
        for name, client in federation.clients.items()
    }
    build = partial(run_config.build, federation.spec, len(federation.classes))
    trunk, loaded = build().embedder, build(load_weights=True).embedder
    if trunk is not None and loaded is not None and any(len(c.train) for c in clients.values()):
        # As a run restores it: a library notes where weights came from, and the cache would see it.
        trunk.load_state_dict(loaded.state_dict())
        own = Hardware.for_trunk(settings)
        hardware = Hardware(own.device, precision or own.precision)
        embed(replace(federation, clients=clients), trunk, hardware)


def _gpus() -> list[str]:
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = torch.cuda.device_count()
    return named.split(",")[:count] if named else list(map(str, range(count)))
