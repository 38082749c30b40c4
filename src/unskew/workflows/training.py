"""Train one method in a simulation, or go on with a run that was interrupted."""

import os
import warnings
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from unskew.config.files import Config, gather
from unskew.data import Federation, Source, concatenate, load_federation
from unskew.engine.executors import simulate
from unskew.engine.features import embed
from unskew.engine.host import Host
from unskew.engine.inputs import Hardware
from unskew.engine.loop import Callback, RoundLoop
from unskew.engine.scoring import probabilities, scores_of
from unskew.errors import InputError, UnskewWarning
from unskew.progress import log
from unskew.runs.folder import RunFolder, command_behind
from unskew.runs.recipe import Recipe
from unskew.runs.trained import Run, spec_in
from unskew.tensors import Tensors
from unskew.workflows.lifecycle import describe_source, finish_run, restore_blueprint, start_run
from unskew.workflows.preparation import check_out, load_data, make_recipe, prepare


def train(
    source: Source,
    *,
    out: str | os.PathLike[str],
    config: Config = None,
    overwrite: bool = False,
    callback: Callback | None = None,
    **settings: Any,
) -> Run:
    """Train one method on `source`, simulating every client on this machine.

    Args:
        source: A benchmark's name, a folder, a CSV manifest, or a mapping from each client's name
            to `(x, y)` arrays or a torch data set.
        out: The run folder to make.
        config: A TOML file of settings, which `settings` override.
        overwrite: Replace a run that is already in `out`.
        callback: Called with each round's line of metrics.jsonl.
        **settings: Any setting, such as `method="fedavg"` or `rounds=50`. `method` may also be a
            subclass of `Method`, and `backbone` an `nn.Module` or a function that makes one.
    """
    recipe = make_recipe(gather(config, settings))
    folder = RunFolder(out)
    check_out(folder.path, source, recipe.settings.init)
    # Refuse before the data is read. Only the lock tells a live run from a dead one.
    with folder.locked() if folder.started else nullcontext():
        folder.check_vacant(overwrite)
    federation = load_data(source, recipe.settings)
    recipe = prepare(recipe, federation)
    with folder.locked():
        folder.check_vacant(overwrite)
        begin(folder, recipe, federation, source)
        carry_on(folder, recipe, federation, callback)
        if recipe.settings.diagnostics:
            leave_report(folder.path)
    return Run(out, *recipe.own_code())


def resume(
    run: str | os.PathLike[str],
    source: Source | None = None,
    *,
    method: Any = None,
    backbone: Any = None,
    workers: int | None = None,
    device: str | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    callback: Callback | None = None,
) -> Run:
    """Go on from a run's last checkpoint. A finished run is returned as it is.

    Pass `source` if the data has moved or came from Python, and `method` or `backbone` if the
    run used your own.
    """
    folder = RunFolder(run)
    manifest = folder.read_manifest()
    if folder.finished:
        return Run(run, method, backbone)
    if command := command_behind(manifest):
        raise InputError(f"{run} is not a simulation. To go on, repeat its `{command}` command.")
    machine = gather(None, {"workers": workers, "device": device, "data_dir": data_dir})
    recipe = Recipe.from_folder(folder, method, backbone, **machine)
    if recipe.code_hash() != manifest["code"]:
        message = f"The code of the method or backbone has changed since {folder.path} began."
        warnings.warn(f"{message} The run will mix the two.", UnskewWarning, stacklevel=2)
    source = manifest["data"]["source"] if source is None else source
    if source is None:
        raise InputError(f"The data of {run} was not read from a file. Pass it again as `source`.")
    with folder.locked():
        interpolation = spec_in(manifest).interpolation
        federation = load_federation(source, recipe.settings, interpolation=interpolation)
        if federation.fingerprint != manifest["data"]["fingerprint"]:
            raise InputError(
                f"The data has changed since {run} began, so it cannot be resumed. "
                "Put the data back, or start a new run."
            )
        if not folder.finished:
            carry_on(folder, recipe, federation, callback)
            if recipe.settings.diagnostics:
                leave_report(folder.path)
    return Run(run, method, backbone)


def begin(folder: RunFolder, recipe: Recipe, federation: Federation, source: Source) -> None:
    data = {
        "source": describe_source(source),
        "fingerprint": federation.fingerprint,
        "benchmark": federation.benchmark,
        "skipped": len(federation.skipped),
    }
    clients = [name for name in federation.clients if name not in recipe.settings.hold_out]
    start_run(folder, recipe, federation.spec, federation.classes, clients, data)


def carry_on(
    folder: RunFolder, recipe: Recipe, federation: Federation, callback: Callback | None
) -> None:
    """Simulate a started run to its end. The caller holds the lock."""
    settings = recipe.settings
    blueprint, as_read = restore_blueprint(folder, recipe), federation
    if blueprint.trunk is not None:
        hardware = Hardware.choose(settings.device)
        federation = embed(federation, blueprint.trunk, hardware)
    members = {n: c for n, c in federation.clients.items() if n not in settings.hold_out}
    host = Host(blueprint, replace(federation, clients=members), settings, folder)
    diagnostics = None
    if settings.diagnostics:
        from unskew.analysis.diagnostics import Diagnostics

        diagnostics = Diagnostics(host, as_read)
    watcher = diagnostics.watch if diagnostics else None
    with simulate(host) as executor:
        loop = RoundLoop(
            host.method, settings, list(members), executor, folder, host.initial, watcher
        )
        outcome = loop.run(callback)
        held_out = _score_held_out(host, federation, outcome.shared)
        if diagnostics:
            diagnostics.store()
    finish_run(folder, settings, outcome, held_out)


def leave_report(folder: Path) -> None:
    """The imports take seconds, which `diagnostics=False` is spared."""
    from unskew.analysis.diagnostics import at_worst_a_warning

    with at_worst_a_warning("Writing the report"):
        from unskew.workflows.report import report

        log.info("Writing the report")
        report(folder)


def _score_held_out(host: Host, federation: Federation, shared: Tensors) -> dict[str, Any]:
    model = host.shared_model(shared)
    if model is None:
        return {}
    scores = {}
    for name in host.settings.hold_out:
        examples = concatenate(list(federation.clients[name].splits().values()))
        predicted = probabilities(model, examples, len(federation.classes), host.hardware)
        scores[name] = scores_of(predicted, examples.labels) | {"examples": len(examples)}
    return scores
