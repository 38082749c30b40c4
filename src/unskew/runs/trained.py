"""The models and rules in a finished run's folder."""

import copy
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from unskew.config.layers import validate
from unskew.config.settings import Settings
from unskew.encoders.adapters import merge_adapters
from unskew.encoders.networks import Joined
from unskew.errors import InputError
from unskew.evaluation.rule import Rule
from unskew.inputs import InputSpec
from unskew.randomness import generator, seeded_torch
from unskew.runs import migrate
from unskew.runs.answers_file import read_cases, read_rule
from unskew.runs.folder import RunFolder
from unskew.runs.results_file import read_scores
from unskew.runs.run_config import InitialModel, RunConfig, check_sensitivity
from unskew.runs.storage import read_tensors
from unskew.tensors import Tensors
from unskew.text import some, suggest


class NoSharedModel(InputError):
    """The run's method keeps part of every model private."""


class StoredRun:
    """Everything in a finished run folder. The user's own code is needed only for a model."""

    def __init__(self, path: str | os.PathLike[str], method: Any = None, backbone: Any = None):
        self.folder = RunFolder(path).current()
        self.manifest = self.folder.read_manifest()
        if not self.folder.finished:
            raise InputError(f"{path} has not finished. {self.folder.how_to_go_on()}")
        self.method, self.backbone = method, backbone
        self.results = read_scores(self.folder)
        self.classes: tuple[str, ...] = tuple(self.manifest["classes"])
        self.clients: tuple[str, ...] = tuple(self.results["clients"])
        self.spec = InputSpec.in_manifest(self.manifest)

    @cached_property
    def run_config(self) -> RunConfig:
        return RunConfig.from_folder(self.folder, self.method, self.backbone)

    def spec_of(self, client: str | None) -> InputSpec:
        """What one model takes. It needs no column for which it has found no use."""
        spec = self.spec.of_client(client)
        if not spec.beside:
            return spec
        is_used = self.uses_columns(client)
        beside = (
            f._replace(optional=not is_used or (f.optional and not client)) for f in spec.beside
        )
        return replace(spec, beside=tuple(beside))

    def uses_columns(self, client: str | None) -> bool:
        if not (count := len(self.spec.beside)):
            return False
        x = torch.eye(count + 1, self._initial_model.method.task.input_shape[0]).flip(1)
        x[-1] = 0
        with torch.no_grad():
            outputs = self.network(client)(x)
        return bool((outputs - outputs[-1]).abs().max() > 1e-4)

    def model(self, client: str | None) -> nn.Module:
        """A new module at each call, so that moving or training it changes no other."""
        network, trunk = self.network(client), self._initial_model.trunk
        is_joined = self.spec.is_pooled or self.spec.beside
        form = self.spec.is_pooled, 0 if self.uses_columns(client) else len(self.spec.beside)
        if trunk is None:
            return Joined(nn.Identity(), network, *form) if is_joined else network
        _restored(trunk, read_tensors(self.folder.trunk))
        if self._initial_model.embedder is None:
            return merge_adapters(network)
        if is_joined:
            return Joined(copy.deepcopy(trunk), network, *form).eval()
        return nn.Sequential(copy.deepcopy(trunk), network).eval()

    @property
    def is_constant(self) -> bool:
        """Whether the shared model is a closed form that no two classes went into."""
        weights = read_tensors(self.folder.shared).get("head.weight")
        is_solved = self._initial_model.method.final_head is not None
        return is_solved and weights is not None and not weights.any()

    def rule(self, client: str | None, sensitivity: Mapping[str, float] | None = None) -> Rule:
        """The shared model belongs to no site, so it is not calibrated.

        `sensitivity` takes the place of what the run was trained with.
        """
        own = None if client is None else read_rule(self._client_file(client).parent)
        rule = own or Rule.plain(self.spec.task, self.spec.target)
        asked = validate(Settings, {"sensitivity": sensitivity}).sensitivity
        if not asked:
            return rule if sensitivity is None else replace(rule, operating_points=[])
        if client is None:
            raise InputError("A sensitivity is reached at one site. Name it with --site.")
        check_sensitivity(asked, self.spec.task, self.classes)
        if (cases := read_cases(self.folder.client(client))) is None:
            raise InputError(
                f"{self.folder.path} lacks the held-out cases of {client}, which a threshold is "
                "set on. Train or adapt again, with labels."
            )
        return rule.operating_at({self.classes.index(c): s for c, s in asked.items()}, cases)

    def network(self, client: str | None) -> nn.Module:
        """The part of a model that was trained: all of it but a frozen trunk."""
        if self.folder.read_manifest() != self.manifest:  # its classes may be in another order
            raise InputError(f"Another run has replaced {self.folder.path}. Load it again.")
        method = self._initial_model.method
        weights = read_tensors(self.folder.shared if client is None else self._client_file(client))
        # A site that joined without labels has the shared network, with statistics of its own.
        is_shared = client is None or "unlabelled" in self.results["clients"][client]
        with seeded_torch(generator(0)):
            network = method.shared_network() if is_shared else method.network()
        if client is None and not set(network.state_dict()) <= set(weights):
            raise NoSharedModel(
                f"The method {self.results['method']} makes no shared model. "
                f"Choose a site with --site: {some(self.clients)}."
            )
        return _restored(network, weights)

    def has_shared_model(self) -> bool:
        try:
            self.network(None)
        except NoSharedModel:
            return False
        return True

    def _client_file(self, client: str) -> Path:
        if client not in self.clients:
            raise InputError(
                f"{self.folder.path} has no site {client!r}.{suggest(client, self.clients)} "
                f"It has {some(self.clients)}. `unskew adapt` gives any other a run of its own."
            )
        path = self.folder.client_model(client)
        if not path.exists():
            raise InputError(f"The model of {client!r} is private and not in this copy: {path}.")
        return path

    @cached_property
    def _initial_model(self) -> InitialModel:
        return self.run_config.build(self.spec, len(self.classes))


class OpenedRun:
    """Stands for a run's path, and brings along the code that the run was opened with."""

    _stored: StoredRun

    def __fspath__(self) -> str:
        return str(self._stored.folder.path)


RunOrPath = str | os.PathLike[str]


def open_run(run: RunOrPath, method: Any = None, backbone: Any = None) -> StoredRun:
    if isinstance(run, OpenedRun):
        method = run._stored.method if method is None else method
        backbone = run._stored.backbone if backbone is None else backbone
    return StoredRun(os.fspath(run), method, backbone)


def _restored(network: nn.Module, weights: Tensors) -> nn.Module:
    weights = migrate.weights(weights, network.state_dict())
    try:
        network.load_state_dict({name: weights[name] for name in network.state_dict()})
    except (KeyError, RuntimeError) as error:
        raise InputError(f"The stored weights do not fit this network: {error}") from None
    return network.eval()
