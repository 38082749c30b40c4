"""A new site gets a model of its own from a finished run, with no other site's data."""

import os
import time
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

from unskew.config.layers import Values, gather, validate
from unskew.config.settings import Settings
from unskew.data import Examples, Federation, concatenate, has_labels
from unskew.data.disagreements import refuse_clipped
from unskew.data.scaling import cells_in
from unskew.data.sources.raw import Naming
from unskew.data.unlabelled import read_unlabelled
from unskew.engine.client.inputs import Hardware
from unskew.engine.stages import Outcome
from unskew.errors import InputError, UnknownClass, UnskewWarning, explaining_failures
from unskew.inputs import InputSpec
from unskew.inputs.example import Levels
from unskew.inputs.tables.encoding import allowing_for
from unskew.names import key_of
from unskew.runs.folder import RunFolder
from unskew.runs.run_config import RunConfig
from unskew.runs.trained import RunOrPath, StoredRun, open_run
from unskew.text import suggest
from unskew.workflows import leaks
from unskew.workflows.choose_settings import metric_for, solves, usual_weights
from unskew.workflows.labelled_site import join_labelled, plenty
from unskew.workflows.lifecycle import describe_source, finish_run, start_run
from unskew.workflows.other_sites import server_state
from unskew.workflows.prediction import load_labelled, reading_settings
from unskew.workflows.preparation import check_classes
from unskew.workflows.run import Run
from unskew.workflows.train import leave_report
from unskew.workflows.unlabelled_site import fewest_examples, join_unlabelled

DEFAULTS: Values = {"rounds": 10, "local_epochs": 1, "local_steps": None, "device": "auto"}
"""Not taken from the run, whose values suited a federation and another machine."""
ALONE: Values = {"hold_out": (), "clients_per_round": None, "executor": "clients", "restyle": False}
FEWEST_STEPS = 10
"""Per round, since an epoch over a handful of examples is a step or two."""

ADJUSTABLE = (
    *("rounds", "local_epochs", "local_steps", "batch_size", "lr", "augment", "reestimate"),
    *("metric", "seed", "validation_share", "test_share", "split_seed", "examples_per_client"),
    *("skip_unreadable", "data_dir", "device", "precision", "diagnostics"),
    *("column", "ignore_column", "class_map", "window", "sensitivity", "subgroup", "times"),
)
"""The other settings shape the network or the federation, and stay as they were."""


@explaining_failures()
def adapt(
    run: RunOrPath,
    source: Any,
    *,
    client: str,
    out: str | os.PathLike[str],
    unlabelled: bool = False,
    overwrite: bool = False,
    method: Any = None,
    backbone: Any = None,
    **settings: Any,
) -> Run:
    """Make a run folder with the shared model of `run` and a model for `client`.

    Unlabelled data re-estimates the shared model's early BatchNorm statistics, or takes the site's
    offset out of a closed form on images. With labels, the site solves any closed form from the
    run's pooled sums, and trains the method's personal phases, unless its few labels show that the
    shared model suits it. The new folder gets a report.

    Args:
        run: A finished run, or its folder. It is not changed.
        source: The site's labelled data as `train` takes it, with or without the site level,
            or unlabelled inputs as `predict` takes them. A list of paths is always unlabelled.
        client: The name of the new site.
        out: The run folder to make.
        unlabelled: Use no labels: subfolders are not classes, and an .npz file's `y` is not read.
        overwrite: Replace a run that is already in `out`.
        method: Your own method, if the run used one.
        backbone: Your own backbone, if the run used one.
        **settings: Changes to the run's settings of local training, such as `rounds` or `lr`.

    Returns:
        The new run.
    """
    origin, folder = open_run(run, method, backbone), RunFolder(out)
    if not client.strip():
        raise InputError("The site needs a name. Give one with --site.")
    if folder.path.resolve().is_relative_to(origin.folder.path.resolve()):
        raise InputError(f"Adapting leaves {origin.folder.path} as it is. Choose another --out.")
    folder.check_vacant(overwrite)
    given = gather(None, settings)
    run_config = _run_config(origin, source, given)
    data: dict[str, Any] = {"source": describe_source(source), "fingerprint": None, "adapted": True}
    if not unlabelled and has_labels(source, Naming.of(run_config.settings).label):
        federation = _read_labelled(origin, source, client, run_config.settings, given)
        if len(federation.clients[client].test):
            federation = leaks.withhold(
                federation, (), leaks.check(federation, run_config.settings)
            )
        is_stranger = _is_stranger(origin, federation, client)
        if not is_stranger:
            federation = replace(federation, split_at_random=frozenset())
        data |= {"fingerprint": federation.fingerprint, "benchmark": federation.benchmark}
        data |= {"skipped": len(federation.skipped)}
        scales = [scale for _, scale in federation.spec.scales]
        cells = cells_in(federation.clients[client].train)
        join = partial(join_labelled, federation, given, is_stranger)
    else:
        examples, scales = _read_unlabelled(origin, source, client, run_config.settings)
        join, cells = partial(join_unlabelled, examples), None
    spec = _with_scales(origin.spec, client, scales)
    spec = replace(spec, window=run_config.settings.window or spec.window)
    if cells:
        refuse_clipped(cells, spec.table, client, Naming.of(run_config.settings).settled)
        spec = replace(spec, table=allowing_for(cells, spec.table))

    with folder.locked():
        folder.check_vacant(overwrite)
        began = time.monotonic()
        with folder.replaced() as draft:  # there is nothing to resume, so a failure leaves no trace
            start_run(draft, run_config, spec, origin.classes, [client], data)
            scores, facts = join(origin, draft, run_config, client)
            facts |= {key: origin.results[key] for key in ("selected_round", "choice")}
            facts |= {"adapted": True, "seconds": time.monotonic() - began, "megabytes": 0.0}
            shared, pooled = server_state(origin)
            outcome = Outcome(shared, {client: scores}, (), facts, pooled)
            finish_run(draft, run_config.settings, outcome, held_out={})
        if run_config.settings.diagnostics:
            leave_report(folder.path)
    return Run(out, *run_config.own_code())


def _run_config(origin: StoredRun, source: Any, given: Values) -> RunConfig:
    for key in sorted(given.keys() - ADJUSTABLE):
        raise InputError(
            f"Adapting has no setting {key!r}.{suggest(key, ADJUSTABLE)} "
            f"It takes {', '.join(ADJUSTABLE)}."
        )
    if origin.run_config.settings.epsilon and not solves(origin.run_config.settings.method):
        raise InputError(
            f"{origin.folder.path} was trained with DP-SGD, and cannot be adapted. Use its shared "
            "model, or train again with --epsilon and no --method."
        )
    changes = reading_settings(origin, source) | DEFAULTS | ALONE
    changes["fewest_steps"] = None if "local_epochs" in given else FEWEST_STEPS
    changes |= validate(Settings, given).model_dump(include=set(given))
    changes["init"] = str(origin.folder.path)
    earlier = origin.run_config.settings
    if changes.get("metric", earlier.metric) != earlier.metric:
        changes["class_weights"] = usual_weights(earlier.task, changes["metric"])
    if earlier.freeze or origin.spec.input.is_features:
        changes["augment"] = ()
    Hardware.choose(changes["device"])
    run_config = origin.run_config.with_settings(**changes)
    check_classes(run_config.settings, origin.classes)
    return run_config.with_settings(metric=metric_for(run_config))


def _is_stranger(origin: StoredRun, federation: Federation, client: str) -> bool:
    """Else the origin has learned from some of its examples, which would flatter any score."""
    examples = concatenate(list(federation.clients[client].splits().values()))
    is_known = leaks.trained_on(origin.folder, federation).includes(examples).any()
    return not is_known and key_of(client) not in map(key_of, origin.manifest["clients"])


def _own_spec(origin: StoredRun, client: str) -> InputSpec:
    """A new site's images decide their own depth, as every site's did in training."""
    return replace(origin.spec, scales=tuple(s for s in origin.spec.scales if s[0] == client))


def _with_scales(spec: InputSpec, client: str, scales: list[Levels]) -> InputSpec:
    """The shared model keeps the scales that it was trained at, but not the sites' names."""
    shared = sorted({("", scale) for _, scale in spec.scales})
    return replace(spec, scales=(*shared, *((client, scale) for scale in scales)))


def _read_labelled(
    origin: StoredRun, source: Any, client: str, settings: Settings, given: Values
) -> Federation:
    """The user's own splits and shares always hold. Ours are made only of plentiful data."""
    shares = {key: 0.0 for key in ("validation_share", "test_share") if key not in given}
    load = partial(load_labelled, origin, source, client=client, like=_own_spec(origin, client))
    try:
        whole = load(settings.model_copy(update=shares))
    except UnknownClass as error:
        if origin.spec.table:
            raise
        raise InputError(f"{error} If these are no classes at all, pass --unlabelled.") from error
    if shares and len(whole.clients[client].train) >= plenty(origin):
        with warnings.catch_warnings(action="ignore", category=UnskewWarning):  # said just now
            return load(settings)
    return whole


def _read_unlabelled(
    origin: StoredRun, source: Any, client: str, settings: Settings
) -> tuple[Examples, list[Levels]]:
    fewest = fewest_examples(origin)
    if isinstance(source, tuple) and len(source) == 2 and has_labels(source):
        source = source[0]  # of an (x, y) pair
    spec = _own_spec(origin, client)
    examples, scales = read_unlabelled(
        source, spec, settings.skip_unreadable, Naming.of(settings, False)
    )
    if len(examples) < fewest:
        raise InputError(
            f"Statistics of only {len(examples)} examples would do harm. "
            f"Give at least {fewest}, or use the shared model."
        )
    return examples, scales
