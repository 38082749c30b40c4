"""From what a user gave to settings and data that are checked and leave nothing to decide."""

import os
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from unskew.config.layers import Values, suggest
from unskew.config.plugins import is_plugin, is_published
from unskew.config.presets import PRESET_BACKBONES, solved_again
from unskew.config.settings import Settings
from unskew.data import Federation, InputSpec, Source, load_federation
from unskew.data.sources.kinds import npz_files
from unskew.data.sources.walking import Walk
from unskew.encoders.architecture import fetch_weights, preferred_input, starts_trained
from unskew.engine.client.augmentation import transformed
from unskew.engine.client.inputs import Hardware, read
from unskew.engine.simulation.executors import resolve_execution
from unskew.errors import InputError, UnskewWarning
from unskew.methods import alternating_only
from unskew.names import likeness
from unskew.runs.folder import ASSESSMENT, MANIFEST, REPORT, REPORT_NUMBERS, REPRODUCTION, RunFolder
from unskew.runs.run_config import RunConfig, check_named
from unskew.workflows import leaks, privacy
from unskew.workflows.run import Run

FEWEST_IN_A_SUM = 3
FROZEN_ROUNDS = 10
"""The default under `freeze`: small branches on good features converge quickly."""
SPLIT_SETTINGS = ("split_seed", "validation_share", "test_share")


def make_run_config(values: Mapping[str, Any]) -> RunConfig:
    inherited = inherited_from_init(values)
    if inherited:
        inherited |= solved_again(values, RunFolder(Run(values["init"])).read_config())
    run_config = RunConfig.from_values(inherited | dict(values))
    Hardware.choose(run_config.settings.device)
    return run_config


def inherited_from_init(values: Mapping[str, Any]) -> Values:
    """The earlier run's network, and its splits, so that what it trained on stays out of tests."""
    if not isinstance(values.get("init"), str):
        return {}
    earlier = RunFolder(Run(values["init"])).read_config()
    if is_plugin(str(earlier.get("backbone"))) and "backbone" not in values:
        raise InputError(f"{values['init']} used your own backbone. Pass it again as --backbone.")
    form = ["backbone", "backbone_config", "layers", "deviations", "width", "image_size"]
    form += ["pretrained", "freeze", "unfreeze", "lora", "task", "window"]
    return {key: earlier[key] for key in (*form, *SPLIT_SETTINGS) if key in earlier}


def new_run_folder(source: Source) -> Path:
    """Named after the data and the time. It lies outside the data, also for `unskew train .`."""
    is_named = isinstance(source, str | os.PathLike)
    data, runs = Path(str(source)).resolve() if is_named else Path("run"), Path("runs")
    if is_named and runs.resolve().is_relative_to(data):
        runs = data.parent / "runs"
    name = f"{data.stem[:40]}-{time.strftime('%Y%m%d-%H%M%S')}"
    places = (runs / (f"{name}-{number}" if number > 1 else name) for number in count(1))
    return next(place for place in places if not place.exists())


def check_out(out: Path, source: Source, init: str | None) -> None:
    """Refuse a place for results that would spoil what they are made from."""
    if init and Path(init).resolve() == out.resolve():
        raise InputError(f"{out} is the run to start from. Choose another --out.")
    is_folder = isinstance(source, str | os.PathLike) and Path(source).is_dir()
    if is_folder and out.resolve().is_relative_to(Path(str(source)).resolve()):
        raise InputError(f"{out} lies in the data, where it would pass for a client. Move --out.")


def check_tables_vacant(out: Path, tables: Iterable[str], ours: bool, work: str) -> None:
    """Refuse to write tables and a report over files that other work has left."""
    marks = (MANIFEST, ASSESSMENT, REPRODUCTION, REPORT, REPORT_NUMBERS)
    in_the_way = (out / name for name in (*tables, *marks))
    if out.is_file() or (not ours and any(map(Path.exists, in_the_way))):
        raise InputError(f"This {work} would overwrite what is at {out}. Choose another --out.")


def fetch_before_decoding(source: Source, settings: Settings) -> None:
    """Images may take minutes to decode, which is long to wait to hear that there is no network."""
    if not isinstance(source, str | os.PathLike):
        return
    path = Path(source).expanduser()
    if path.is_dir() and not npz_files(path) and any(Walk(settings.edition).images(path)):
        fetch_weights(settings)


def load_data(source: Source, settings: Settings, **options: Any) -> Federation:
    size, interpolation = preferred_input(settings)
    if settings.init:  # its weights expect a table's columns in its own order
        earlier = InputSpec.in_manifest(RunFolder(settings.init).read_manifest())
        options["like"] = replace(earlier, edition=settings.edition, scales=())
    return load_federation(
        source, settings, default_size=size, interpolation=interpolation, **options
    )


def resolve(run_config: RunConfig, spec: InputSpec, clients: int) -> RunConfig:
    """Fill in the settings that depend on the data, the backbone or the machine."""
    settings = run_config.settings
    is_presets = settings.preset and settings.backbone in PRESET_BACKBONES
    if is_presets and not spec.is_image:  # vectors are features already
        unset = ["backbone", "backbone_config", "layers", "deviations", "feature_precision"]
        run_config = run_config.with_settings(freeze=False, **dict.fromkeys(unset))
        settings = run_config.settings
    backbone = settings.backbone or ("small" if spec.is_image else "mlp")
    for flag in ("freeze", "unfreeze", "lora"):
        if getattr(settings, flag) and not starts_trained(settings):
            raise InputError(f"--{flag} needs a trained backbone, such as --backbone resnet18.")
    if settings.transform and (settings.freeze or settings.epsilon):
        raise InputError(
            "A transform needs a backbone that trains, since a frozen one sees each input once. "
            "Leave it out, or use --unfreeze or --lora without --epsilon."
        )
    is_tuned = is_published(backbone) and starts_trained(settings)
    gentle = is_tuned and not (settings.freeze or settings.lora)
    lr = {"sgd": 0.03, "adamw": 0.001}[settings.optimizer] / (10 if gentle else 1)
    few_rounds = settings.freeze and "rounds" not in settings.model_fields_set
    run_config = run_config.with_settings(
        rounds=FROZEN_ROUNDS if few_rounds else settings.rounds,
        backbone=backbone,
        image_size=spec.shape[0] if spec.is_image else None,
        lr=settings.lr or lr,
        class_weights=settings.class_weights or usual_weights(settings.task, settings.metric),
        augment=settings.augment if spec.is_image and not settings.freeze else (),
    )
    privacy.check(run_config.settings, spec)
    per_round = (
        1 if run_config.method.pools_data else min(clients, settings.clients_per_round or clients)
    )
    device = Hardware.choose(settings.device).device
    return run_config.with_settings(**resolve_execution(run_config.settings, per_round, device))


def usual_weights(task: str, metric: str) -> str:
    return "balanced" if task == "classification" and metric != "accuracy" else "none"


def check_classes(settings: Settings, classes: Sequence[str]) -> None:
    for key in ("class_weights", "sensitivity"):
        table = getattr(settings, key)
        check_named(key, table if isinstance(table, dict) else (), classes)


def check_secure_sum(settings: Settings, sites: int) -> None:
    if settings.secure_sum and sites < FEWEST_IN_A_SUM:
        raise InputError(
            f"--secure-sum needs at least {FEWEST_IN_A_SUM} sites, and there are {sites}. With "
            "two, each could work out the other's part."
        )
    if settings.secure_sum and (settings.clients_per_round or sites) != sites:
        raise InputError("A secure sum needs every site, so leave out --clients-per-round.")


def prepare(run_config: RunConfig, federation: Federation) -> RunConfig:
    """Check the settings against the data, and resolve them."""
    settings, names = run_config.settings, list(federation.clients)
    for client in settings.hold_out:
        if client not in names:
            raise InputError(
                f"Cannot hold out {client!r}: no such client.{suggest(client, names)} "
                f"The clients are {', '.join(names[:10])}{', ...' * (len(names) > 10)}. "
                "Repeat --hold-out for several; `each` is for `compare`."
            )
    training = [name for name in names if name not in settings.hold_out]
    if not training:
        raise InputError("Every client is held out, so none is left to train.")
    if (settings.clients_per_round or 0) > len(training):
        raise InputError(
            f"--clients-per-round is {settings.clients_per_round}, "
            f"but only {len(training)} clients train."
        )
    check_classes(settings, federation.classes)
    _check_labels_differ(federation, training)
    check_secure_sum(settings, len(training))
    if settings.init:
        _check_init(settings, Run(settings.init), training, federation.classes)
    if run_config.transform:  # so that a faulty one is refused before any run starts
        transformed(read(federation.clients[training[0]].train, slice(8)), run_config.transform)
    leaks.check(federation, settings)
    _warn_of_traps(run_config, federation, training)
    return resolve(run_config, federation.spec, len(training))


def _check_labels_differ(federation: Federation, training: list[str]) -> None:
    labels = np.concatenate([federation.clients[name].train.labels for name in training])
    if federation.spec.task == "classification" and len(np.unique(labels)) == 1:
        raise InputError(
            f"All training examples have one class, {federation.classes[labels[0]]!r}, so there "
            "is nothing to learn. Check the labels, or add examples of another class."
        )


def _check_init(
    settings: Settings, earlier: Run, training: list[str], classes: Sequence[str]
) -> None:
    before = RunFolder(earlier).read_config()
    changed = [key for key in SPLIT_SETTINGS if getattr(settings, key) != before.get(key)]
    if changed and set(training) & set(earlier.clients):
        raise InputError(
            f"{changed[0]} differs from that of {settings.init}, so examples that it trained on "
            "would choose and calibrate the new model. Leave it as it was, or leave out --init."
        )
    for kind, old, new, loss in [
        ("class", earlier.classes, classes, "the last layer starts anew"),
        ("client", earlier.clients, training, "its private weights start anew"),
    ]:
        gone = {likeness(name): name for name in old if name not in new}
        if name := next((n for n in new if n not in old and likeness(n) in gone), None):
            warnings.warn(
                f"The {kind} {name!r} is spelt {gone[likeness(name)]!r} in {settings.init}. It "
                f"counts as a new {kind}, so {loss}.",
                UnskewWarning,
                stacklevel=1,
            )


def _warn_of_traps(run_config: RunConfig, federation: Federation, training: list[str]) -> None:
    settings = run_config.settings
    older = alternating_only(run_config.options.model_fields_set)
    if settings.method == "dfl" and settings.edition > 1 and older:
        message = (
            f"Only the recipe dfl-alternating has the option {older[0]}, so that runs in place of "
            "dfl. Name it as the method, or leave the option out."
        )
        warnings.warn(message, UnskewWarning, stacklevel=1)
    has_rounds = not run_config.method.freezes or (federation.spec.is_image and not settings.freeze)
    clients = [federation.clients[name] for name in training]
    if skipped := federation.skipped:
        message = f"Skipped {len(skipped)} unreadable files, such as {skipped[0]}."
        warnings.warn(message, UnskewWarning, stacklevel=1)
    if not any(len(client.validation) for client in clients) and has_rounds:
        message = "No client has validation data, so the last round is kept."
        warnings.warn(message, UnskewWarning, stacklevel=1)
