"""Everything that the report shows and that needs data, stored when a simulation ends."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unskew.analysis.branches import BranchAnalysis
from unskew.analysis.convergence import ConvergenceWatcher
from unskew.analysis.inspection import measure_skew
from unskew.analysis.sampling import HeldOutSample
from unskew.data import Examples, Federation
from unskew.engine.client.inputs import read
from unskew.engine.client.runtime import ClientRuntime
from unskew.methods.exchange import Update
from unskew.names import warn
from unskew.runs.checkpoint import Record, ServerState
from unskew.runs.migrate import FORMAT
from unskew.runs.storage import write_json, write_tensors

EXAMPLES_FILE = "examples.safetensors"
"""In a site's private folder: all that belongs to single examples."""
CLASS_COUNTS_FILE = "class-counts.json"
"""Also private: how many training examples the site has of each class."""
IMAGES_PER_CLIENT = 8
LARGEST_IMAGE = 96

_skews: dict[str, dict[str, Any]] = {}
"""By the data's fingerprint, since the runs of a comparison share their data."""


@contextmanager
def at_worst_a_warning(what: str) -> Iterator[None]:
    """Hours of training must not be lost to a failure in describing them."""
    try:
        yield
    except Exception as error:
        warn(f"{what} failed, which does not affect the training: {error!r}")


class Diagnostics:
    """Of one simulation. `federation` is as it was read, before any frozen trunk."""

    def __init__(self, runtime: ClientRuntime, federation: Federation) -> None:
        self.runtime, self.federation = runtime, federation

    def watch(self, stage: ServerState, updates: Sequence[Update]) -> Record:
        with at_worst_a_warning("Measuring convergence"):
            return self._watcher(stage, updates)
        return {}

    def store(self) -> None:
        """Call it once the sites' models are written."""
        stored: dict[str, Any] = {"format": FORMAT}
        with at_worst_a_warning("Describing the data"):
            stored["data"] = _describe(self.federation)
            self._store_class_counts()
        with at_worst_a_warning("Probing the models"):
            if sample := HeldOutSample.of(self.runtime.federation):
                analysis = BranchAnalysis(self.runtime, sample)
                stored |= analysis.measure()
                if self.federation.benchmark or self.runtime.settings.show_images:
                    self._store_examples(analysis)
            else:
                stored["not_probed"] = "No site has validation data."
        with at_worst_a_warning("Storing the diagnostics"):
            write_json(self.runtime.folder.diagnostics, stored)

    @cached_property
    def _watcher(self) -> ConvergenceWatcher:
        return ConvergenceWatcher(self.runtime)

    def _store_class_counts(self) -> None:
        for name, client in self.federation.clients.items():
            counts = np.bincount(client.train.labels, minlength=len(self.federation.classes))
            write_json(self.runtime.folder.client(name) / CLASS_COUNTS_FILE, counts.tolist())

    def _store_examples(self, analysis: BranchAnalysis) -> None:
        originals: HeldOutSample | None = analysis.sample
        if self.runtime.settings.freeze:  # the same examples, as images
            members = {n: self.federation.clients[n] for n in self.runtime.federation.clients}
            originals = HeldOutSample.of(replace(self.federation, clients=members))
        for client in analysis.sample.clients:
            tensors = analysis.per_example(client)
            if originals and self.federation.spec.input.has_pixels:
                shown = originals.examples.take(originals.rows(client)[:IMAGES_PER_CLIENT])
                tensors["images"] = _thumbnails(shown)
            write_tensors(self.runtime.folder.client(client) / EXAMPLES_FILE, tensors)


def _describe(federation: Federation) -> dict[str, Any]:
    if federation.fingerprint not in _skews:
        _skews[federation.fingerprint] = measure_skew(federation)
    return {
        "attribute": federation.attribute,
        "clients": list(federation.clients),
        "skew": _skews[federation.fingerprint],
    }


def _thumbnails(examples: Examples) -> Tensor:
    images = read(examples)
    if images.shape[1] <= LARGEST_IMAGE:
        return images
    smaller = F.interpolate(images.movedim(-1, 1).float(), LARGEST_IMAGE, mode="area")
    return smaller.movedim(1, -1).round().to(torch.uint8)
