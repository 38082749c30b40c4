"""A new site gets a model of its own from a finished run, with no other site's data."""

import os
import time
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

from unskew.config.layers import Values, gather, validate
from unskew.config.settings import Settings
from unskew.data import Client, Examples, Federation, concatenate, has_labels
from unskew.data.scaling import cells_in, in_form
from unskew.data.sources.raw import Naming
from unskew.data.unlabelled import read_unlabelled
from unskew.engine.client.features import embed
from unskew.engine.client.inputs import Hardware
from unskew.engine.client.runtime import ClientRuntime
from unskew.engine.messages import PERSONALISE, Request
from unskew.engine.stages import Outcome
from unskew.engine.stages.selection import FEWEST_EXAMPLES, choose
from unskew.errors import InputError, UnskewWarning, explaining_failures
from unskew.inputs import InputSpec
from unskew.inputs.example import Levels
from unskew.inputs.tables.encoding import allowing_for
from unskew.progress import log
from unskew.randomness import generator
from unskew.runs.features_file import has_features, read_features
from unskew.runs.folder import RunFolder
from unskew.runs.run_config import InitialModel, RunConfig
from unskew.runs.storage import read_tensors
from unskew.runs.trained import RunOrPath, StoredRun, open_run
from unskew.tasks import TASKS
from unskew.tensors import Tensors
from unskew.text import suggest
from unskew.workflows import leaks
from unskew.workflows.choose_settings import metric_for, usual_weights
from unskew.workflows.disclosure import pooled_moments, simulated_floor
from unskew.workflows.lifecycle import describe_source, finish_run, restore_initial_model, start_run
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
SPLIT_FROM = 200
SPLIT_FROM_PER_CLASS = 30
"""With fewer labelled examples than either, none is set aside for validation or testing."""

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
    run's pooled sums, and trains the method's personal phases. The new folder gets a report.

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
        if not _is_stranger(origin, federation, client):
            federation = replace(federation, split_at_random=frozenset())
        run_config = _with_enough_steps(run_config, len(federation.clients[client].train), given)
        data |= {"fingerprint": federation.fingerprint, "benchmark": federation.benchmark}
        data |= {"skipped": len(federation.skipped)}
        scales = [scale for _, scale in federation.spec.scales]
        cells = cells_in(federation.clients[client].train)
        join = partial(_train, federation)
    else:
        examples, scales = _read_unlabelled(origin, source, client, run_config.settings)
        join, cells = partial(join_unlabelled, examples), None
    spec = _with_scales(origin.spec, client, scales)
    spec = replace(spec, window=run_config.settings.window or spec.window)
    if cells:
        spec = replace(spec, table=allowing_for(cells, spec.table))

    with folder.locked():
        folder.check_vacant(overwrite)
        began = time.monotonic()
        with folder.replaced() as draft:  # there is nothing to resume, so a failure leaves no trace
            start_run(draft, run_config, spec, origin.classes, [client], data)
            scores, facts = join(origin, draft, run_config, client)
            facts |= {key: origin.results[key] for key in ("selected_round", "choice")}
            facts |= {"adapted": True, "seconds": time.monotonic() - began, "megabytes": 0.0}
            shared, pooled = _server_state(origin)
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
    changes = reading_settings(origin, source) | DEFAULTS | ALONE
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
    """Else the origin's sums hold some of its examples, and no fold could leave those out."""
    examples = concatenate(list(federation.clients[client].splits().values()))
    is_known = leaks.trained_on(origin.folder, federation).includes(examples).any()
    return not is_known and client not in origin.manifest["clients"]


def _own_spec(origin: StoredRun, client: str) -> InputSpec:
    """A new site's images decide their own depth, as every site's did in training."""
    return replace(origin.spec, scales=tuple(s for s in origin.spec.scales if s[0] == client))


def _with_scales(spec: InputSpec, client: str, scales: list[Levels]) -> InputSpec:
    """The shared model keeps the scales that it was trained at, but not the sites' names."""
    shared = sorted({("", scale) for _, scale in spec.scales})
    return replace(spec, scales=(*shared, *((client, scale) for scale in scales)))


def _with_enough_steps(run_config: RunConfig, examples: int, given: Values) -> RunConfig:
    is_open = not given.keys() & {"local_epochs", "local_steps"}
    if is_open and examples < FEWEST_STEPS * run_config.settings.batch_size:
        return run_config.with_settings(local_steps=FEWEST_STEPS)
    return run_config


def _read_labelled(
    origin: StoredRun, source: Any, client: str, settings: Settings, given: Values
) -> Federation:
    """The user's own splits and shares always hold. Ours are made only of plentiful data."""
    shares = {key: 0.0 for key in ("validation_share", "test_share") if key not in given}
    load = partial(load_labelled, origin, source, client=client, like=_own_spec(origin, client))
    whole = load(settings.model_copy(update=shares))
    if shares and len(whole.clients[client].train) >= _plenty(origin):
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


def _train(
    federation: Federation, origin: StoredRun, folder: RunFolder, run_config: RunConfig, client: str
) -> tuple[Values, Values]:
    """One site solves what it can in closed form, trains alone, and is validated and tested."""
    settings = run_config.settings
    leaks.record(folder, federation.clients)  # the origin's records stay with the origin
    initial_model = restore_initial_model(folder, run_config)
    as_read = federation
    if initial_model.embedder is not None:
        federation = embed(federation, initial_model.embedder, Hardware.for_trunk(settings))
    method, shared, pooled = initial_model.method, *_server_state(origin)
    method.personal_rounds = settings.rounds if method.personal_phases() else 0
    pooled |= _exact_moments(origin, initial_model, shared)
    runtime = ClientRuntime(initial_model, federation, settings, folder, as_read=as_read)
    if method.personal_rounds and _may_forget(origin, federation.clients[client]):
        if not pooled and len(set(federation.clients[client].train.labels)) == 1:
            raise InputError(
                "All these examples have one class, so training on them would only do harm. Add "
                "examples of another class, or pass --unlabelled."
            )
        runtime.trainer.spares_absent_classes = True
    for step in runtime.stages.for_newcomers():
        message = step.send(shared | pooled, client, generator(settings.seed, step.name))
        runtime.handle([Request(client, step.name, tensors=message)])
    request = Request(client, PERSONALISE, tensors=shared)
    if method.personal_rounds:
        log.info("Training %s for %d rounds", client, method.personal_rounds)
    (trained,) = runtime.handle([request])

    facts = {"validation": None, "validation_loss": None, "steps": trained.values["steps"]}
    # The federation's number of personal rounds is not borrowed: its sites had trained already.
    # A closed form needs no training, so there it is kept only if validation speaks for it.
    unvalidated = method.personal_rounds, origin.results["choice"]["candidate"]
    rounds, candidate = (0, method.solved_candidate) if pooled else unvalidated
    validation = trained.values.get("validation")
    if validation and validation["count"] >= FEWEST_EXAMPLES and None not in validation["metric"]:
        choice = choose({client: validation}, method.doubts())
        rounds, candidate = choice.unpack(client, method.personal_rounds).values()
        facts |= {"validation": choice.metric, "validation_loss": choice.loss}
    (tested,) = runtime.handle([request.final(rounds, candidate, shared=shared)])
    return tested.values["test"] | {"personal_rounds": rounds, "candidate": candidate}, facts


def _may_forget(origin: StoredRun, site: Client) -> bool:
    """The shared model knows all classes, and a few examples cannot show that one never occurs."""
    is_few = sum(map(len, site.splits().values())) < _plenty(origin)
    return is_few and TASKS[origin.spec.task].is_single_label and origin.has_shared_model()


def _plenty(origin: StoredRun) -> int:
    return max(SPLIT_FROM, SPLIT_FROM_PER_CLASS * len(origin.classes))


def _exact_moments(origin: StoredRun, model: InitialModel, shared: Tensors) -> Tensors:
    """Whoever has all the sites' private folders need not make do with the blurred ones."""
    folders = {name: origin.folder.client(name) for name in origin.clients}
    if origin.run_config.settings.epsilon or not all(map(has_features, folders.values())):
        return {}
    features = model.method.task.input_shape[0]
    clients = {name: read_features(folder, features) for name, folder in folders.items()}
    spec = InputSpec((features,), task=origin.spec.task)
    sites = in_form(Federation(clients, origin.classes, spec, ""), replace(origin.spec, beside=()))
    return pooled_moments(model, sites, simulated_floor(sites), shared)


def _server_state(origin: StoredRun) -> tuple[Tensors, Tensors]:
    """The shared weights, and any pooled sums."""
    folder = origin.folder
    has_pooled = origin.results.get("pooled")  # so that a lost file is noticed
    return read_tensors(folder.shared), read_tensors(folder.pooled) if has_pooled else {}
