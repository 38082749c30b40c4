"""A finished run, opened for use."""

import os
from functools import cached_property
from typing import Any

from torch import nn

from unskew.config.files import suggest
from unskew.data import InputSpec
from unskew.errors import InputError
from unskew.randomness import generator, seeded_torch
from unskew.runs.files import read_json, read_tensors
from unskew.runs.folder import RunFolder
from unskew.runs.recipe import Blueprint, Recipe


class Run:
    """The results and models in a run folder. It needs no training data and no network."""

    def __init__(self, path: str | os.PathLike[str], method: Any = None, backbone: Any = None):
        self._folder = RunFolder(path)
        self._manifest = self._folder.read_manifest()
        if not self._folder.finished:
            raise InputError(f"{path} has not finished. Continue it with `unskew resume {path}`.")
        self._code = {"method": method, "backbone": backbone}
        self.path = self._folder.path
        self.results: dict[str, Any] = read_json(self._folder.results)
        """The content of results.json."""
        self.classes: tuple[str, ...] = tuple(self._manifest["classes"])
        """In the order of a model's outputs."""
        self.clients: tuple[str, ...] = tuple(self.results["clients"])

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def history(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl, one per round."""
        return self._folder.read_history()

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Of one input to a model: (3, side, side) for images, (features,) for vectors."""
        return (self._spec.shape[-1], *self._spec.shape[:-1])

    def model(self, client: str | None = None) -> nn.Module:
        """A client's own model, or the shared one, on the CPU and in evaluation mode.

        It maps a float batch of `input_shape` (for images, RGB in [0, 1]) to logits.
        """
        network = self._network(client)
        if self._trunk is None:
            return network
        return nn.Sequential(self._trunk, network).eval()

    def _network(self, client: str | None) -> nn.Module:
        """The part of a model that was trained."""
        method = self._blueprint.method
        path = self._folder.shared if client is None else self._client_file(client)
        weights = read_tensors(path)
        with seeded_torch(generator(0)):
            network = method.shared_network() if client is None else method.network()
        if client is None and not set(network.state_dict()) <= set(weights):
            raise InputError(
                f"The method {self.results['method']} makes no shared model. "
                f"Choose a client with --client: {', '.join(self.clients[:10])}."
            )
        _restore(network, weights)
        return network.eval()

    def _client_file(self, client: str) -> Any:
        if client not in self.clients:
            raise InputError(
                f"{self.path} has no client {client!r}.{suggest(client, self.clients)} "
                f"It has {', '.join(self.clients[:10])}; `unskew adapt` adds a new one."
            )
        path = self._folder.client_model(client)
        if not path.exists():
            raise InputError(f"The model of {client!r} is private and not in this copy: {path}.")
        return path

    @cached_property
    def _spec(self) -> InputSpec:
        return spec_in(self._manifest)

    @cached_property
    def _recipe(self) -> Recipe:
        return Recipe.from_folder(self._folder, **self._code)

    @cached_property
    def _blueprint(self) -> Blueprint:
        return self._recipe.build(self._spec, len(self.classes))

    @cached_property
    def _trunk(self) -> nn.Module | None:
        trunk = self._blueprint.trunk
        if trunk is not None:
            _restore(trunk, read_tensors(self._folder.trunk))
        return trunk


def load(run: str | os.PathLike[str], *, method: Any = None, backbone: Any = None) -> Run:
    """Open a finished run. Pass again any method or backbone of your own that it used."""
    return Run(run, method, backbone)


def spec_in(manifest: dict[str, Any]) -> InputSpec:
    return InputSpec(tuple(manifest["input"]["shape"]), manifest["input"]["interpolation"])


def _restore(network: nn.Module, weights: dict[str, Any]) -> None:
    try:
        network.load_state_dict({name: weights[name] for name in network.state_dict()})
    except (KeyError, RuntimeError) as error:
        raise InputError(f"The stored weights do not fit this network: {error}") from None
