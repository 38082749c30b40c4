"""Before a run starts: its data is read, and checked against its settings and its folder."""

import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from unskew.config.settings import Settings
from unskew.data import Federation, Source, load_federation
from unskew.data.sources.mask_folders import holds_masks
from unskew.data.sources.walking import Walk, npz_files
from unskew.encoders.architecture import fetch_weights, preferred_input
from unskew.engine.client.augmentation import transformed
from unskew.engine.client.inputs import read
from unskew.errors import HoldsMasks, InputError, UnskewWarning
from unskew.inputs import InputSpec
from unskew.inputs.images.formats import is_image_name
from unskew.names import likeness
from unskew.runs.folder import (
    ASSESSMENT,
    MANIFEST,
    REGRESSION,
    REPORT,
    REPORT_NUMBERS,
    REPRODUCTION,
    RunFolder,
    new_folder,
)
from unskew.runs.run_config import RunConfig, check_named
from unskew.tasks import TASKS
from unskew.text import suggest
from unskew.workflows import leaks
from unskew.workflows.choose_settings import SPLIT_SETTINGS, choose_settings, solves
from unskew.workflows.privacy import with_delta_for
from unskew.workflows.run import Run

FEWEST_IN_A_SUM = 3


def new_run_folder(source: Source) -> Path:
    """Named after the data and the time. It lies outside the data, also for `unskew train .`."""
    is_named = isinstance(source, str | os.PathLike)
    data, runs = Path(str(source)).resolve() if is_named else Path("run"), Path("runs")
    if is_named and runs.resolve().is_relative_to(data):
        runs = data.parent / "runs"
    return new_folder(runs, data.stem[:40])


def check_out(out: Path, source: Source, init: str | None) -> None:
    """Refuse a place for results that would spoil what they are made from."""
    if init and Path(init).resolve() == out.resolve():
        raise InputError(f"{out} is the run to start from. Choose another --out.")
    is_folder = isinstance(source, str | os.PathLike) and Path(source).is_dir()
    if is_folder and out.resolve().is_relative_to(Path(str(source)).resolve()):
        raise InputError(f"{out} lies in the data, where it would pass for a site. Move --out.")


def check_tables_vacant(out: Path, tables: Iterable[str], ours: bool, work: str) -> None:
    """Refuse to write tables and a report over files that other work has left."""
    marks = (MANIFEST, ASSESSMENT, REGRESSION, REPRODUCTION, REPORT, REPORT_NUMBERS)
    in_the_way = (out / name for name in (*tables, *marks))
    if out.is_file() or (not ours and any(map(Path.exists, in_the_way))):
        raise InputError(f"This {work} would overwrite what is at {out}. Choose another --out.")


def fetch_before_decoding(source: Source, settings: Settings) -> None:
    """Images may take minutes to decode, which is long to wait to hear that there is no network."""
    if not isinstance(source, str | os.PathLike):
        return
    path = Path(source).expanduser()
    if holds_masks(path) and not TASKS[settings.task].has_masks:
        raise HoldsMasks(path)
    if path.is_dir() and not npz_files(path) and any(map(is_image_name, Walk().images(path))):
        fetch_weights(settings)


def load_data(source: Source, settings: Settings, **options: Any) -> Federation:
    size, interpolation = preferred_input(settings)
    if settings.init:  # its weights expect a table's columns in its own order
        earlier = InputSpec.in_manifest(RunFolder(settings.init).read_manifest())
        options["like"] = replace(earlier, scales=(), plain_reading=False)
        if not joins_columns(settings):
            options["like"] = replace(options["like"], beside=())
    options.setdefault("joins_columns", joins_columns(settings))
    return load_federation(
        source, settings, default_size=size, interpolation=interpolation, **options
    )


def joins_columns(settings: Settings) -> bool:
    """Only the closed form can tell whether the columns beside an image help."""
    return solves(settings.method) and settings.freeze and not settings.epsilon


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
    if (trusted := settings.trusted_sites or 1) > max(sites - 1, 1):
        raise InputError(
            f"--trusted-sites must be below the number of sites, {sites}, and it is {trusted}. "
            "Each site knows its own noise, so only the others' hides anything from it."
        )


def prepare(run_config: RunConfig, federation: Federation) -> RunConfig:
    """Check the settings against the data, and resolve them."""
    settings, names = run_config.settings, list(federation.clients)
    for client in settings.hold_out:
        if client not in names:
            raise InputError(
                f"Cannot hold out {client!r}: no such site.{suggest(client, names)} "
                f"The sites are {', '.join(names[:10])}{', ...' * (len(names) > 10)}. "
                "Repeat --hold-out for several; `each` is for `compare`."
            )
    training = [name for name in names if name not in settings.hold_out]
    if not training:
        raise InputError("Every site is held out, so none is left to train.")
    if (settings.clients_per_round or 0) > len(training):
        raise InputError(
            f"--clients-per-round is {settings.clients_per_round}, "
            f"but only {len(training)} sites train."
        )
    check_classes(settings, federation.classes)
    _check_labels_differ(federation, training)
    check_secure_sum(settings, len(training))
    if settings.init:
        _check_init(settings, Run(settings.init), training, federation.classes)
    if run_config.transform:  # so that a faulty one is refused before any run starts
        first = read(federation.clients[training[0]].train, slice(8))
        transformed(federation.spec.input, first, run_config.transform)
    leaks.check(federation, settings)
    _warn_of_traps(run_config, federation, training)
    chosen = choose_settings(run_config.given, federation.spec, len(training))
    return with_delta_for(chosen, [federation.clients[name] for name in training])


def _check_labels_differ(federation: Federation, training: list[str]) -> None:
    labels = np.concatenate([federation.clients[name].train.labels for name in training])
    if TASKS[federation.spec.task].is_single_label and len(np.unique(labels)) == 1:
        raise InputError(
            f"All training examples have one class, {federation.classes[labels[0]]!r}, so there "
            "is nothing to learn. Check the labels, or add examples of another class."
        )
    if "event" in (task := TASKS[federation.spec.task]).label_roles and not any(
        task.strata(federation.clients[name].train.truth).any() for name in training
    ):
        raise InputError("No training example has an event. Check the column of events.")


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
        ("site", earlier.clients, training, "its private weights start anew"),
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
    has_rounds = not run_config.method.freezes or (
        not (federation.spec.input.is_features or settings.freeze)
    )
    clients = [federation.clients[name] for name in training]
    if skipped := federation.skipped:
        message = f"Skipped {len(skipped)} unreadable files, such as {skipped[0]}."
        warnings.warn(message, UnskewWarning, stacklevel=1)
    if not any(len(client.validation) for client in clients) and has_rounds:
        message = "No site has validation data, so the last round is kept."
        warnings.warn(message, UnskewWarning, stacklevel=1)
