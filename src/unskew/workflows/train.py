"""Train one method in a simulation, or go on with a run that was interrupted."""

import os
import warnings
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from unskew.config.layers import Config, Values, gather
from unskew.config.plugins import hub_location
from unskew.config.settings import Settings
from unskew.data import Client, Federation, Source, concatenate, load_federation
from unskew.data.masks import or_segmentation
from unskew.data.scaling import in_form
from unskew.encoders.architecture import starts_trained
from unskew.engine.client.features import embed
from unskew.engine.client.inputs import Hardware
from unskew.engine.client.runtime import ClientRuntime
from unskew.engine.server import Callback, Server
from unskew.engine.simulation.executors import simulate
from unskew.errors import InputError, UnskewWarning, explaining_failures
from unskew.inputs import InputSpec
from unskew.methods.closed_form import gathers_moments
from unskew.privacy.floor import FEWEST_PATIENTS
from unskew.progress import log
from unskew.runs.config_file import checksum
from unskew.runs.features_file import write_features
from unskew.runs.folder import RunFolder, command_behind
from unskew.runs.run_config import InitialModel, RunConfig
from unskew.tasks import TASKS
from unskew.tensors import Tensors
from unskew.text import some
from unskew.workflows import leaks, privacy
from unskew.workflows.choose_settings import TRAINED_METHOD, choose_settings, with_tuning
from unskew.workflows.disclosure import public_moments, simulated_floor
from unskew.workflows.lifecycle import describe_source, finish_run, restore_initial_model, start_run
from unskew.workflows.preparation import (
    check_out,
    fetch_before_decoding,
    load_data,
    new_run_folder,
    prepare,
)
from unskew.workflows.run import Run
from unskew.workflows.spreading import Share, Spread, cache_features
from unskew.workflows.tracking import Track, Tracker


@explaining_failures()
@or_segmentation
def train(
    source: Source,
    *,
    out: str | os.PathLike[str] | None = None,
    config: Config = None,
    overwrite: bool = False,
    callback: Callback | None = None,
    track: Track = None,
    spread: str | None = None,
    **settings: Any,
) -> Run:
    """Give each site in `source` its own model, simulating them all on this machine.

    With no settings this solves the closed form, for images on a pretrained backbone. To train in
    rounds, name a `method` or set something that only training uses, such as `rounds`. To go on
    with a run that was interrupted, repeat the call with the same `out`.

    Args:
        source: A benchmark's name, a folder, a manifest or a table, a data frame, or a mapping
            from each site's name to `(x, y)` arrays, a data frame or a torch data set.
        out: The run folder to make; by default a new one under `runs/`.
        config: A TOML file of settings, which `settings` override.
        overwrite: Replace a run that is already in `out`. It answers until the new one is done.
        callback: Called with each round's line of metrics.jsonl.
        track: `tensorboard`, `mlflow`, `wandb`, a function that takes each event, or several.
        spread: `local:N` or `slurm:N`, to compute a frozen backbone's features in N jobs.
        **settings: Any setting, such as `method="fedavg"` or `rounds=50`. `method` may also be a
            subclass of `Method`, `backbone` an `nn.Module` or a function that makes one, and
            `transform` a function.

    Returns:
        The finished run, with its results and its models.
    """
    values, tracker, jobs = gather(config, settings), Tracker(track), Spread.parse(spread)
    if callback and "preset" not in values:  # it waits for rounds
        values = {"method": TRAINED_METHOD} | values
    run_config = choose_settings(for_images := with_tuning(values, source))
    out = new_run_folder(source) if out is None else out
    folder = RunFolder(out)
    check_out(folder.path, source, run_config.settings.init)
    # Refuse before the data is read. Only the lock tells a live run from a dead one.
    with folder.locked() if folder.started else nullcontext():
        if not overwrite and folder.started and folder.finished and _lacks_report(folder):
            raise InputError(
                f"{out} holds a finished run without its report. Write that with `unskew resume "
                f"{out}`. To start anew, choose another --out or pass --overwrite."
            )
        goes_on = not overwrite and _is_unfinished(folder)
        if not goes_on:
            folder.check_vacant(overwrite)
    fetch_before_decoding(source, run_config.settings)
    federation = load_data(source, run_config.settings)
    if not federation.spec.input.has_pixels and for_images != values:
        run_config = choose_settings(values)
        with warnings.catch_warnings(action="ignore", category=UnskewWarning):  # said just now
            federation = load_data(source, run_config.settings)
    run_config = prepare(run_config, federation)
    if jobs and not run_config.settings.freeze:
        raise InputError("For one run, --spread needs a frozen backbone, as with --preset quick.")
    if jobs:
        precision = Hardware.for_trunk(run_config.settings).precision
        jobs.run(partial(_cache_features, source, values, precision))
    with folder.locked():
        if goes_on and _is_unfinished(folder) and _is_repeat(folder, run_config, federation):
            log.info("Going on with the unfinished run in %s.", folder.path)
            new = folder
        else:
            folder.check_vacant(overwrite)
            begin(new := folder.for_new_run(), run_config, federation, source)
        carry_on(new, run_config, federation, callback, tracker)
        folder.take_over()
        if run_config.settings.diagnostics:
            leave_report(folder.path)
    return Run(out, *run_config.own_code())


@explaining_failures()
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
    transform: Any = None,
    track: Track = None,
) -> Run:
    """Go on from a run's last checkpoint. A finished run only gets a report that it lacks.

    Args:
        run: The run folder.
        source: The data, if it has moved or came from Python. It must not have changed.
        method: Your own method, if the run used one.
        backbone: Your own backbone, if the run used one.
        workers: The number of processes that train sites.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        data_dir: The folder of the benchmarks' files.
        callback: Called with each round's line of metrics.jsonl.
        transform: Your own transform, if the run used one.
        track: As for `train`.

    Returns:
        The finished run.
    """
    home, tracker = RunFolder(run).home, Tracker(track)
    folder = home.latest()
    manifest = folder.read_manifest()
    if folder.finished:
        with nullcontext() if folder is home else home.locked():  # which lets it take over
            if _lacks_report(home):
                leave_report(home.path)
        return Run(home.path, method, backbone)
    if command := command_behind(manifest):
        raise InputError(f"{run} is not a simulation. To go on, repeat its `{command}` command.")
    machine = gather(None, {"workers": workers, "device": device, "data_dir": data_dir})
    if (recorded := folder.read_config().get("transform")) and transform is None:
        raise InputError(
            f"{run} was trained with your own transform, {recorded}. A run folder never imports "
            "code: if you trust it, pass it again as --transform."
        )
    if transform is not None and not recorded:
        raise InputError(f"{run} was trained without a transform.")
    run_config = RunConfig.from_folder(folder, method, backbone, transform=transform, **machine)
    if not run_config.same_code_as(manifest):
        message = f"The code of the method or backbone may have changed since {folder.path} began."
        warnings.warn(f"{message} If so, the run will mix the two.", UnskewWarning, stacklevel=2)
    here = Hardware.for_trunk(run_config.settings).precision
    if (began := manifest["data"].get("feature_precision", here)) != here:
        message = f"{folder.path} began with features in {began}, and this machine gives {here}."
        warnings.warn(f"{message} Its weights will differ slightly.", UnskewWarning, stacklevel=2)
    source = manifest["data"]["source"] if source is None else source
    if source is None:
        raise InputError(f"The data of {run} was not read from a file. Pass it again as `source`.")
    with home.locked():
        spec = replace(InputSpec.in_manifest(manifest), scales=())
        federation = load_federation(
            source, run_config.settings, interpolation=spec.interpolation, like=spec
        )
        if federation.fingerprint != manifest["data"]["fingerprint"]:
            raise InputError(
                f"The data has changed since {run} began, or this release splits it another way, "
                "so it cannot be resumed. Put the data back, or start a new run."
            )
        if not home.latest().finished:
            carry_on(folder, run_config, federation, callback, tracker)
            home.take_over()
            if run_config.settings.diagnostics:
                leave_report(home.path)
    return Run(home.path, method, backbone)


def begin(folder: RunFolder, run_config: RunConfig, federation: Federation, source: Source) -> None:
    data = {
        "source": describe_source(source),
        "fingerprint": federation.fingerprint,
        "benchmark": federation.benchmark,
        "skipped": len(federation.skipped),
    }
    data |= {"unit": privacy.unit_of(federation)} if run_config.settings.epsilon else {}
    if run_config.settings.freeze:
        data["feature_precision"] = Hardware.for_trunk(run_config.settings).precision
    clients = _members(federation, run_config.settings)
    spec = privacy.scaled(federation, run_config.settings)
    init = run_config.settings.init
    earlier = leaks.trained_on(RunFolder(init), federation) if init else None
    start_run(folder, run_config, spec, federation.classes, list(clients), data)
    leaks.record(folder, clients, earlier)


def carry_on(
    folder: RunFolder,
    run_config: RunConfig,
    federation: Federation,
    callback: Callback | None,
    tracker: Tracker | None = None,
) -> None:
    """Simulate a started run to its end. The caller holds the lock."""
    settings = run_config.settings
    earlier = leaks.recorded_earlier(folder)
    if earlier is None:  # it has no records yet
        earlier = leaks.check(federation, settings)
        leaks.record(folder, _members(federation, settings), earlier)
    federation = leaks.withhold(federation, settings.hold_out, earlier)
    if settings.epsilon:  # the run's scale has noise
        federation = in_form(federation, InputSpec.in_manifest(folder.read_manifest()))
    initial_model, as_read = restore_initial_model(folder, run_config), federation
    if initial_model.embedder is not None:
        federation = embed(federation, initial_model.embedder, Hardware.for_trunk(settings))
    simulate_run(folder, settings, initial_model, federation, as_read, callback, tracker)


def simulate_run(
    folder: RunFolder,
    settings: Settings,
    initial_model: InitialModel,
    federation: Federation,
    as_read: Federation,
    callback: Callback | None = None,
    tracker: Tracker | None = None,
) -> None:
    """`federation` holds what the network takes, and `as_read` what came before any trunk."""
    if initial_model.method.final_head:
        for name, client in federation.clients.items():
            write_features(folder.client(name), client)
    members = _members(federation, settings)
    training = replace(federation, clients=members)
    floor = simulated_floor(training)
    held = [name for place, name in enumerate(training.classes) if place in floor.hidden]
    exchanges = initial_model.method.exchanges()
    is_solved = any(map(gathers_moments, (*exchanges.opening, *exchanges.closing)))
    if held and is_solved and not settings.epsilon:
        log.info(
            "Fewer than %d patients train for %s, so only their own sites' models learn that.",
            *(FEWEST_PATIENTS, some(held)),
        )
    if federation.spec.input.has_pixels and not (starts_trained(settings) or settings.init):
        log.info("The network %s starts from random weights.", settings.backbone)
    runtime = privacy.runtime_for(initial_model, training, folder, as_read, floor)
    diagnostics = None
    if settings.diagnostics and TASKS[settings.task].is_single_label:  # its probes need classes
        from unskew.analysis.diagnostics import Diagnostics

        diagnostics = Diagnostics(runtime, as_read)
    watcher = diagnostics.watch if diagnostics else None
    tracker = tracker or Tracker(None)
    # In this order, since workers must not be forked beside a tracker's threads.
    with simulate(runtime) as executor, tracker.opened(folder):
        outcome = runtime.stages.run(Server(members, executor, folder, callback, watcher, tracker))
        held_out = _score_held_out(runtime, federation, outcome.shared)
        tracker.tested(len(outcome.history), outcome.clients, held_out, settings.task)
        if diagnostics:
            diagnostics.store()
    if outcome.pooled and not settings.epsilon:  # strangers may get these
        empty = {name: 0 * v for name, v in outcome.pooled.items() if "totals/" in name}
        safe = public_moments(initial_model, training, outcome.shared) or empty
        outcome = replace(outcome, pooled=outcome.pooled | safe)
    finish_run(folder, settings, outcome, held_out)


def leave_report(folder: Path) -> None:
    """The imports take seconds, which `diagnostics=False` is spared."""
    from unskew.analysis.diagnostics import at_worst_a_warning

    with at_worst_a_warning("Writing the report"):
        from unskew.workflows.report import report

        log.info("Writing the report")
        report(folder)


def _cache_features(source: Source, values: Values, precision: str, share: Share) -> None:
    run_config = choose_settings(values)
    federation = load_data(source, run_config.settings)
    cache_features(prepare(run_config, federation), federation, share, precision)


def _is_unfinished(folder: RunFolder) -> bool:
    has_begun = folder.started and folder.initial.exists() and folder.latest() is folder
    return has_begun and not folder.finished and not command_behind(folder.read_manifest())


def _is_repeat(folder: RunFolder, run_config: RunConfig, federation: Federation) -> bool:
    """Whether the run in the folder is known to have begun with the same settings, data and code.

    An object or a file of the user's may have changed under its name, so that takes `resume`.
    """
    manifest, settings = folder.read_manifest(), run_config.settings
    location = hub_location(settings.backbone or "")
    own = [*run_config.own_code(), settings.transform, settings.weights, settings.init]
    return (
        not (location and Path(location).is_dir())
        and all(each is None for each in own)
        and checksum(folder.read_config()) == checksum(run_config.values())
        and manifest["data"]["fingerprint"] == federation.fingerprint
        and manifest["code"] == run_config.method_hash()
    )


def _lacks_report(folder: RunFolder) -> bool:
    is_due = folder.read_config().get("diagnostics") and not command_behind(folder.read_manifest())
    return bool(is_due) and not (folder.report.exists() and folder.report_numbers.exists())


def _members(federation: Federation, settings: Settings) -> dict[str, Client]:
    return {name: c for name, c in federation.clients.items() if name not in settings.hold_out}


def _score_held_out(
    runtime: ClientRuntime, federation: Federation, shared: Tensors
) -> dict[str, Any]:
    model = runtime.shared_model(shared)
    if model is None:
        return {}
    scores = {}
    for name in runtime.settings.hold_out:
        parts = federation.clients[name].splits().values()
        examples = concatenate([part for part in parts if len(part)])
        scores[name] = runtime.plain_scores(model, examples, name) | {"examples": len(examples)}
    return scores
