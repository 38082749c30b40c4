"""A finished run, opened for use: `Run` is what users hold, and `StoredRun` what lies behind it."""

import copy
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from unskew.answers.rule import Rule
from unskew.config.files import suggest, validate
from unskew.config.training import Settings
from unskew.data import InputSpec
from unskew.errors import InputError
from unskew.models.adapters import merge_adapters
from unskew.randomness import generator, seeded_torch
from unskew.runs.answers_file import read_cases, read_rule
from unskew.runs.files import read_tensors
from unskew.runs.folder import RunFolder
from unskew.runs.results import Results
from unskew.runs.results_file import read_confusions, read_scores, with_confusions
from unskew.runs.run_config import InitialModel, RunConfig, check_sensitivity
from unskew.tensors import Tensors
from unskew.text import some


class NoSharedModel(InputError):
    """The run's method keeps part of every model private."""


class StoredRun:
    """Everything in a finished run folder. The user's own code is needed only for a model."""

    def __init__(self, path: str | os.PathLike[str], method: Any = None, backbone: Any = None):
        self.folder = RunFolder(path)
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

    def model(self, client: str | None) -> nn.Module:
        """A new module at each call, so that moving or training it changes no other."""
        network, trunk = self.network(client), self._initial_model.trunk
        if trunk is None:
            return network
        _restored(trunk, read_tensors(self.folder.trunk))
        if self._initial_model.embedder is None:
            return merge_adapters(network)
        return nn.Sequential(copy.deepcopy(trunk), network).eval()

    def rule(self, client: str | None, sensitivity: Mapping[str, float] | None = None) -> Rule:
        """The shared model belongs to no site, so it is not calibrated.

        `sensitivity` takes the place of what the run was trained with.
        """
        own = None if client is None else read_rule(self.folder.client(client))
        rule = own or Rule.plain(self.spec.task, self.spec.target)
        if not sensitivity:
            return rule if sensitivity is None else replace(rule, operating_points=[])
        if client is None:
            raise InputError("A sensitivity is reached at one site. Name it with --client.")
        asked = validate(Settings, {"sensitivity": sensitivity}).sensitivity or {}
        check_sensitivity(asked, self.spec.task, self.classes)
        if (cases := read_cases(self.folder.client(client))) is None:
            raise InputError(
                f"{self.folder.path} lacks the held-out cases of {client}, which a threshold is "
                "set on. Train or adapt again, with labels."
            )
        return rule.operating_at({self.classes.index(c): s for c, s in asked.items()}, cases)

    def network(self, client: str | None) -> nn.Module:
        """The part of a model that was trained: all of it but a frozen trunk."""
        method = self._initial_model.method
        weights = read_tensors(self.folder.shared if client is None else self._client_file(client))
        # A client that joined without labels has the shared network, with statistics of its own.
        is_shared = client is None or "unlabelled" in self.results["clients"][client]
        with seeded_torch(generator(0)):
            network = method.shared_network() if is_shared else method.network()
        if client is None and not set(network.state_dict()) <= set(weights):
            raise NoSharedModel(
                f"The method {self.results['method']} makes no shared model. "
                f"Choose a client with --client: {some(self.clients)}."
            )
        return _restored(network, weights)

    def _client_file(self, client: str) -> Path:
        if client not in self.clients:
            raise InputError(
                f"{self.folder.path} has no client {client!r}.{suggest(client, self.clients)} "
                f"It has {some(self.clients)}; `unskew adapt` adds a new one."
            )
        path = self.folder.client_model(client)
        if not path.exists():
            raise InputError(f"The model of {client!r} is private and not in this copy: {path}.")
        return path

    @cached_property
    def _initial_model(self) -> InitialModel:
        return self.run_config.build(self.spec, len(self.classes))


class Run:
    """The results and models of a finished run. It needs no training data and no network.

    `train`, `resume`, `adapt` and `load` return one. It can stand wherever a path is expected.

    Args:
        path: The run folder.
        method: Your own method, if the run used one. Only `model` needs it.
        backbone: Your own backbone, if the run used one. Only `model` needs it.

    Attributes:
        path: The run folder.
        classes: The names of the classes, in the order of a model's outputs.
        clients: The names of the clients that have a model.

    Raises:
        InputError: The folder holds no run, or one that is unfinished or damaged.
    """

    def __init__(self, path: str | os.PathLike[str], method: Any = None, backbone: Any = None):
        self._stored = StoredRun(path, method, backbone)
        self._confusions = read_confusions(self._stored.folder)
        self.path = self._stored.folder.path
        self.classes = self._stored.classes
        self.clients = self._stored.clients

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def __fspath__(self) -> str:
        return str(self.path)

    @cached_property
    def results(self) -> Results:
        """The content of results.json, with each confusion matrix that `clients/` holds.

        For example, `results["accuracy"]["own"]` is the mean test accuracy over the clients, and
        `results["clients"][name]["accuracy"]` is that of one client.
        """
        whole = with_confusions(self._stored.results, self._confusions, len(self.classes))
        return cast(Results, whole)

    @property
    def history(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl: for each round, its losses, validation scores and cost."""
        return self._stored.folder.read_history()

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one input: (3, side, side) for images, and (features,) for vectors."""
        shape = self._stored.spec.shape
        return (shape[-1], *shape[:-1])

    def model(self, client: str | None = None) -> nn.Module:
        """Make a client's own model, or the shared one.

        Args:
            client: The client whose model to make. Without one, you get the shared model.

        Returns:
            A new module on the CPU, in evaluation mode. It maps a float batch of `input_shape`
            to logits, or to a regression's value. Images are RGB, with values from 0 to 1. It takes
            a table's encoded features and applies no threshold; `predict` and `export` do both.

        Raises:
            InputError: The client is unknown, its model is not in this copy of the folder, the
                method makes no shared model, or code of your own was not passed again.
        """
        model, rule = self._stored.model(client), self._stored.rule(client)
        if (rule.scale, rule.shift) != ([1], [0]):
            for name, values in {"output_scale": rule.scale, "output_shift": rule.shift}.items():
                model.register_buffer(name, torch.tensor(values), persistent=False)
            model.register_forward_hook(_rescaled)
        return model


RunOrPath = Run | str | os.PathLike[str]


def load(run: str | os.PathLike[str], *, method: Any = None, backbone: Any = None) -> Run:
    """Open a finished run.

    Opening a folder never imports code. To use the models of a run that had a method or a
    backbone of your own, pass that again.

    Args:
        run: The run folder.
        method: Your own method, as a subclass of `Method` or as `module:name`.
        backbone: Your own backbone, as you gave it to `train`.

    Returns:
        The run, with its results and its models.

    Raises:
        InputError: The folder holds no run, or one that is unfinished or damaged.
    """
    return Run(run, method, backbone)


def open_run(run: RunOrPath, method: Any = None, backbone: Any = None) -> StoredRun:
    """A `Run` brings along the code that it was opened with."""
    if not isinstance(run, Run):
        return StoredRun(run, method, backbone)
    return StoredRun(
        run.path,
        run._stored.method if method is None else method,
        run._stored.backbone if backbone is None else backbone,
    )


def _rescaled(model: Any, inputs: tuple[Tensor], outputs: Tensor) -> Tensor:
    """A hook, so that the model keeps its class and the names of its parts."""
    return torch.addcmul(model.output_shift, outputs, model.output_scale)


def _restored(network: nn.Module, weights: Tensors) -> nn.Module:
    try:
        network.load_state_dict({name: weights[name] for name in network.state_dict()})
    except (KeyError, RuntimeError) as error:
        raise InputError(f"The stored weights do not fit this network: {error}") from None
    return network.eval()
