"""A run folder's life: it is started, its network is restored, and it is finished."""

import os
import platform
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from torch import nn

from unskew.config.settings import Settings
from unskew.data import BENCHMARKS
from unskew.engine.stages import Outcome
from unskew.errors import InputError, explaining_failures
from unskew.inputs import InputSpec
from unskew.runs import migrate
from unskew.runs.config_file import checksum
from unskew.runs.folder import RunFolder
from unskew.runs.migrate import FORMAT
from unskew.runs.results import assemble_results
from unskew.runs.results_file import write_results
from unskew.runs.run_config import InitialModel, RunConfig
from unskew.runs.snapshots import START, Snapshots
from unskew.runs.storage import read_tensors, write_json, write_tensors, write_text
from unskew.tensors import Tensors, weights_of
from unskew.workflows.choose_settings import is_solved


@explaining_failures()
def start_run(
    folder: RunFolder,
    run_config: RunConfig,
    spec: InputSpec,
    classes: Sequence[str],
    clients: Sequence[str],
    data: Mapping[str, Any],
    trunk: Path | None = None,
) -> None:
    """Write all that a run needs to go on alone. The caller holds the lock.

    `trunk` is another run's file, to take in place of the published weights.
    """
    init = run_config.settings.init
    initial_model = run_config.build(spec, len(classes), not (init or trunk), is_new=bool(init))
    if trunk and initial_model.trunk is not None:
        _restore(initial_model.trunk, trunk)
    private = _inherit(initial_model, RunFolder(init), classes, clients) if init else {}
    config = run_config.toml()
    versions = {name: version(name) for name in ("unskew", "torch", "numpy")}
    manifest = {
        "format": FORMAT,
        "classes": list(classes),
        "clients": list(clients),
        "input": asdict(spec),
        "data": data,
        "code": run_config.method_hash(),
        "config": checksum(tomllib.loads(config)),
        "versions": versions | {"python": platform.python_version()},
    }
    folder.clear()
    write_text(folder.config, config)
    write_tensors(folder.initial, weights_of(initial_model.network))
    if initial_model.trunk is not None:
        write_tensors(folder.trunk, weights_of(initial_model.trunk))
    for client, weights in private.items():
        Snapshots(folder.client(client)).write(START, weights)
    write_json(folder.manifest, manifest)  # last, since it marks the run as started


def restore_initial_model(folder: RunFolder, run_config: RunConfig) -> InitialModel:
    """The run's method, with its network at the initial weights."""
    manifest = folder.read_manifest()
    initial_model = run_config.build(InputSpec.in_manifest(manifest), len(manifest["classes"]))
    _restore(initial_model.network, folder.initial)
    if initial_model.trunk is not None:
        _restore(initial_model.trunk, folder.trunk)
    return replace(initial_model, hastens_statistics="migrated_from" not in manifest)


def finish_run(
    folder: RunFolder, settings: Settings, outcome: Outcome, held_out: Mapping[str, Any]
) -> None:
    """results.json comes last, since it marks the run as finished."""
    write_tensors(folder.shared, outcome.shared)
    if outcome.pooled:
        write_tensors(folder.pooled, outcome.pooled)
    results = assemble_results(
        settings, outcome.clients, held_out, outcome.history, **outcome.facts
    )
    results |= {"pooled": True} if outcome.pooled else {}
    if unit := folder.read_manifest()["data"].get("unit"):
        guarantee = {"epsilon": settings.epsilon, "delta": settings.delta_or_usual, "unit": unit}
        results["privacy"] = guarantee
    for stale in (folder.report, folder.report_numbers):
        stale.unlink(missing_ok=True)
    write_results(folder, results)
    folder.drop_checkpoints()


def describe_source(source: Any) -> str | None:
    """What `resume` can read again: an absolute path or a benchmark's name."""
    if isinstance(source, str) and source in BENCHMARKS:
        return source
    return str(Path(source).resolve()) if isinstance(source, str | os.PathLike) else None


def _restore(network: nn.Module, path: Path) -> None:
    weights = migrate.weights(read_tensors(path), network.state_dict())
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(
            f"{path} does not fit the network. Pass the method and the backbone as they were when "
            f"the run began. PyTorch said: {' '.join(str(error).split())}"
        ) from None


def _inherit(
    initial_model: InitialModel, earlier: RunFolder, classes: Sequence[str], clients: Sequence[str]
) -> dict[str, Tensors]:
    """Load an earlier run's shared weights, and return the private ones of returning sites."""
    same_classes = earlier.read_manifest()["classes"] == list(classes)

    def fitting(network: nn.Module, weights: Tensors) -> Tensors:
        state = network.state_dict()
        kept = {
            name: value
            for name, value in migrate.weights(weights, state).items()
            if name in state and (same_classes or "head" not in name.split(".")[:2])
        }
        if weights and (not kept or any(state[n].shape != v.shape for n, v in kept.items())):
            if is_solved(earlier.read_config()) and not initial_model.method.final_head:
                raise InputError(
                    f"{earlier.path} was solved in closed form, so it has no trained network to go "
                    "on from. To train in rounds, leave out --init. To solve it again, leave out "
                    "--method and the settings of training, such as --rounds."
                )
            raise InputError(
                f"The weights of {earlier.path} do not fit this network. With --init, leave "
                "--backbone, --freeze and --image-size as they were."
            )
        return kept

    if (initial_model.trunk is not None) != earlier.trunk.exists():
        raise InputError(
            f"With --init, --freeze, --unfreeze and --lora must be as in {earlier.path}."
        )
    if initial_model.trunk is not None:
        initial_model.trunk.load_state_dict(
            fitting(initial_model.trunk, read_tensors(earlier.trunk))
        )
    shared = fitting(initial_model.network, read_tensors(earlier.shared))
    # A new site's private weights start as the first sites' did, which may be pretrained.
    initial = fitting(initial_model.network, read_tensors(earlier.initial))
    initial_model.network.load_state_dict(initial | shared, strict=False)
    private = {}
    for client in clients:
        if earlier.client_model(client).exists():
            own = fitting(initial_model.network, read_tensors(earlier.client_model(client)))
            private[client] = {n: v for n, v in own.items() if initial_model.method.is_private(n)}
    if not shared and not any(private.values()):
        raise InputError(f"{earlier.path} has no shared weights to start from.")
    return private
