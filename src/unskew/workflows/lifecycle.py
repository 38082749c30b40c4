"""A run folder's life: it is started, its network is restored, and it is finished."""

import os
import platform
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from torch import nn

from unskew.config.training import Settings
from unskew.data import BENCHMARKS, InputSpec
from unskew.engine.loop import Outcome
from unskew.errors import InputError
from unskew.runs.files import read_tensors, write_json, write_tensors, write_text
from unskew.runs.folder import FORMAT, RunFolder
from unskew.runs.recipe import Blueprint, Recipe
from unskew.runs.results import assemble_results
from unskew.runs.snapshots import START, Snapshots
from unskew.runs.trained import spec_in
from unskew.tensors import Tensors, weights_of


def start_run(
    folder: RunFolder,
    recipe: Recipe,
    spec: InputSpec,
    classes: Sequence[str],
    clients: Sequence[str],
    data: Mapping[str, Any],
) -> None:
    """Write all that a run needs to go on alone. The caller holds the lock."""
    init = recipe.settings.init
    blueprint = recipe.build(spec, len(classes), load_weights=not init)
    private = _inherit(blueprint, RunFolder(init), classes, clients) if init else {}
    folder.clear()
    write_text(folder.config, recipe.toml())
    write_tensors(folder.initial, weights_of(blueprint.network))
    if blueprint.trunk is not None:
        write_tensors(folder.trunk, weights_of(blueprint.trunk))
    for client, weights in private.items():
        Snapshots(folder.client(client)).write(START, weights)
    versions = {name: version(name) for name in ("unskew", "torch", "numpy")}
    manifest = {
        "format": FORMAT,
        "classes": list(classes),
        "clients": list(clients),
        "input": asdict(spec),
        "data": data,
        "code": recipe.code_hash(),
        "versions": versions | {"python": platform.python_version()},
    }
    write_json(folder.manifest, manifest)


def restore_blueprint(folder: RunFolder, recipe: Recipe) -> Blueprint:
    """The run's method, with its network at the initial weights."""
    manifest = folder.read_manifest()
    blueprint = recipe.build(spec_in(manifest), len(manifest["classes"]))
    blueprint.network.load_state_dict(read_tensors(folder.initial))
    if blueprint.trunk is not None:
        blueprint.trunk.load_state_dict(read_tensors(folder.trunk))
    return blueprint


def finish_run(
    folder: RunFolder, settings: Settings, outcome: Outcome, held_out: Mapping[str, Any]
) -> None:
    """results.json comes last, since it marks the run as finished."""
    write_tensors(folder.shared, outcome.shared)
    results = assemble_results(
        settings, outcome.clients, held_out, outcome.history, **outcome.facts
    )
    for stale in (folder.report, folder.report_numbers):
        stale.unlink(missing_ok=True)
    write_json(folder.results, results)
    folder.drop_checkpoints()


def describe_source(source: Any) -> str | None:
    """What `resume` can read again: an absolute path or a benchmark's name."""
    if isinstance(source, str) and source in BENCHMARKS:
        return source
    return str(Path(source).resolve()) if isinstance(source, str | os.PathLike) else None


def _inherit(
    blueprint: Blueprint, earlier: RunFolder, classes: Sequence[str], clients: Sequence[str]
) -> dict[str, Tensors]:
    """Load an earlier run's shared weights, and return the private ones of returning clients."""
    same_classes = earlier.read_manifest()["classes"] == list(classes)

    def fitting(network: nn.Module, weights: Tensors) -> Tensors:
        state = network.state_dict()
        kept = {
            name: value
            for name, value in weights.items()
            if name in state and (same_classes or "head" not in name.split(".")[:2])
        }
        if weights and (not kept or any(state[n].shape != v.shape for n, v in kept.items())):
            raise InputError(
                f"The weights of {earlier.path} do not fit this network. With --init, leave "
                "--backbone, --freeze and --image-size as they were."
            )
        return kept

    if (blueprint.trunk is not None) != earlier.trunk.exists():
        raise InputError(f"With --init, --freeze must be as it was in {earlier.path}.")
    if blueprint.trunk is not None:
        blueprint.trunk.load_state_dict(fitting(blueprint.trunk, read_tensors(earlier.trunk)))
    shared = fitting(blueprint.network, read_tensors(earlier.shared))
    # A new client's private weights start as the first clients' did, which may be pretrained.
    initial = fitting(blueprint.network, read_tensors(earlier.initial))
    blueprint.network.load_state_dict(initial | shared, strict=False)
    private = {}
    for client in clients:
        if earlier.client_model(client).exists():
            own = fitting(blueprint.network, read_tensors(earlier.client_model(client)))
            private[client] = {n: v for n, v in own.items() if blueprint.method.is_private(n)}
    if not shared and not any(private.values()):
        raise InputError(f"{earlier.path} has no shared weights to start from.")
    return private
