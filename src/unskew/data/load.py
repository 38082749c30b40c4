"""From any source to a Federation."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unskew.config.data import DataSettings
from unskew.data.benchmarks import BENCHMARKS, load_benchmark
from unskew.data.classes import (
    doubtful_classes,
    doubtful_times,
    doubtful_values,
    settle_classes,
    with_one_spelling,
)
from unskew.data.dealing import deal
from unskew.data.declared import declared
from unskew.data.disagreements import (
    disagreements,
    refusal,
    refuse_other_notation,
    without_disputed,
)
from unskew.data.federation import Client, Examples, Federation
from unskew.data.fingerprint import fingerprint, with_cells
from unskew.data.identities import identities_of
from unskew.data.masks import doubtful_masks, side_for, with_named_values
from unskew.data.patients.grouping import summary
from unskew.data.pooling import per_group
from unskew.data.scaling import NO_CELLS, in_form, scaled_anew, sums_by_site
from unskew.data.sheets.leakage import disguised_labels
from unskew.data.sources.raw import Datasets, Naming, RawDataset
from unskew.data.sources.reader import Source, read_datasets
from unskew.data.splits import split_datasets, torn_groups
from unskew.errors import InputError
from unskew.inputs import InputSpec
from unskew.inputs.arrays import conform
from unskew.inputs.columns import first_columns
from unskew.inputs.example import Indices, stacks_in
from unskew.inputs.images.decoding import refuse_unreadable
from unskew.inputs.images.rescaling import scales_in
from unskew.inputs.images.scale_checks import check_scales
from unskew.inputs.stacks import Stored
from unskew.inputs.tables.encoding import check_cells, require_columns
from unskew.names import UnknownClient, only_site, tidy, warn
from unskew.progress import log
from unskew.tasks import TASKS, Task
from unskew.tasks.classification import index_labels
from unskew.text import printable, some

DEFAULT_SIZE = 32
POOL = "the pooled data"
_DEALING = ("deal", "label_skew", "quantity_skew", "corruptions")
_BENCHMARK_SETTINGS = ("clients", "skew", "skew_strength", "label_skew", "test_per_client")


class Survey(NamedTuple):
    federation: Federation
    datasets: Mapping[str, RawDataset] = {}
    """What was read on the way to it, of a user's own data that is not dealt."""
    doubts: tuple[str, ...] = ()
    """What the user must settle before training."""


def load_federation(
    source: Source,
    settings: DataSettings,
    *,
    default_size: int | None = None,
    interpolation: Literal["bilinear", "bicubic"] = "bilinear",
    classes: Sequence[str] | None = None,
    client: str | None = None,
    trains: bool = True,
    like: InputSpec | None = None,
    joins_columns: bool = False,
) -> Federation:
    """Read, check and split a source.

    Images get the side `settings.image_size`, else `default_size`, else a benchmark's own or 32.
    `classes` fixes the class list. With `client`, only that site is loaded, and the source may
    be that site's data alone. Unless `trains` is false, each site needs training examples,
    data that may give wrong scores is refused, and copies of training examples are left out.
    With `like`, a stored model's spec, pixels are scaled and columns ordered as they were for it.
    Without it, `joins_columns` makes inputs of the columns beside an image or a text.

    >>> demo = load_federation("demo", DataSettings(clients=2))
    >>> [len(examples) for examples in demo.clients["client-0"].splits().values()]
    [255, 45, 500]
    """
    federation, datasets, doubts = survey(
        source, settings, default_size, interpolation, classes, client, like, trains, joins_columns
    )
    if trains and doubts:
        raise InputError(doubts[0])
    for name, dataset in datasets.items():
        if trains and not len(federation.clients[name].train):
            raise InputError(f"{dataset.where} has no training examples. Put some in `train`.")
    if trains and any(each.clues or each.fields for each in datasets.values()):
        log.info("%s", summary(datasets, Naming.of(settings)))
    if trains and (beside := federation.spec.of_columns.table_columns):
        log.info("The columns %s are inputs too, wherever they help.", some(beside, 20))
    return federation


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Every example is a few objects without cycles, which the collector would walk many times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collecting()
def survey(
    source: Source,
    settings: DataSettings,
    default_size: int | None = None,
    interpolation: Literal["bilinear", "bicubic"] = "bilinear",
    classes: Sequence[str] | None = None,
    client: str | None = None,
    like: InputSpec | None = None,
    trains: bool = True,
    joins_columns: bool = False,
) -> Survey:
    side = settings.image_size or default_size
    if (settings.quantity_skew or settings.corruptions) and not settings.deal:
        raise InputError("quantity_skew and corruptions shape dealt sites. Add --deal N.")
    if settings.deal and classes is None and client is None:
        undealt = settings.model_copy(update=dict.fromkeys([*_DEALING, "examples_per_client"]))
        read = partial(
            survey,
            source,
            undealt,
            default_size,
            interpolation,
            like=like,
            trains=trains,
            joins_columns=joins_columns,
        )
        try:
            whole = read(client=POOL)
        except UnknownClient:
            whole = read()
        return Survey(deal(whole.federation, settings), doubts=whole.doubts)
    if isinstance(source, Federation):
        return Survey(_narrow(source, classes, client))
    if isinstance(source, str) and source in BENCHMARKS:
        if not TASKS[settings.task].is_single_label:
            raise InputError(
                f"The benchmark {source} has one class per image, so leave out --task."
            )
        benchmark = load_benchmark(source, settings, side, interpolation)
        return Survey(_narrow(benchmark, classes, client))
    _check_settings(settings)
    shape = (side or DEFAULT_SIZE, side or DEFAULT_SIZE, 3)
    naming = Naming.of(settings, is_own=classes is None)
    naming = replace(naming, joins_columns=joins_columns)
    if like:
        naming = replace(
            naming, joins_columns=bool(like.beside), takes_series=like.input.has_slices
        )
    like = like or InputSpec(shape)
    spec = replace(like.of_client(client), shape=shape, interpolation=interpolation)
    spec = replace(
        spec,
        window=settings.window or spec.window,
        task=settings.task,
        dictionary=settings.dictionary,
    )
    vouched, naming = naming.features, naming.for_model(like.table or like.beside)
    datasets = read_datasets(source, spec, client and tidy(client), naming)
    if client is not None:
        datasets = {client: datasets[tidy(client)]}
    if spec.has_masks:
        datasets = with_named_values(datasets, settings.class_map or {}, classes)
    elif settings.class_map:
        datasets = {n: d.renamed(settings.class_map, TASKS[spec.task]) for n, d in datasets.items()}
    datasets = with_one_spelling(datasets, classes, TASKS[spec.task])
    infos = (info for dataset in datasets.values() for info in dataset.infos)
    spec = replace(spec, columns=first_columns(infos, spec))
    for name, each in datasets.items():
        conformed = conform(each.inputs, each.infos, spec.of_client(name), each.where)
        datasets[name] = replace(each, infos=conformed)
    doubts = [d for each in datasets.values() for d in (*each.doubts, *torn_groups(each))]
    federation = _assemble(datasets, settings, spec, classes, trains and not doubts)
    is_table = any(each.cells for each in datasets.values())
    if settings.per == "group":
        federation = per_group(federation)
    if spec.has_masks:
        side = side_for(datasets, settings.image_size)
        federation = in_form(federation, replace(spec, shape=(side, side, 3)))
        doubts += [] if classes else doubtful_masks(datasets, settings.class_map or {})
    elif like.table or like.target or like.beside:
        federation = in_form(federation, like)
    else:
        sums, own = sums_by_site(federation), is_table and declared(federation.spec, settings)
        federation = in_form(federation, own) if own else scaled_anew(federation, sums)
        if (found := disagreements(sums, naming.settled)) and is_table:
            doubts.append(refusal(found))
        elif found:
            federation = in_form(federation, without_disputed(federation.spec, found))

    if federation.spec.beside:
        federation = replace(federation, fingerprint=with_cells(federation))

    for dataset in datasets.values():
        if like.beside and not trains:
            require_columns(
                [f.key[0] for f in (dataset.beside or NO_CELLS).fields], like.beside, dataset.where
            )
        if dataset.beside and like.beside:
            refuse_other_notation(dataset.beside, like.beside, dataset.where, vouched)
        if dataset.cells and federation.spec.table:
            check_cells(dataset.cells, federation.spec.table, dataset.where)
            # A real site is alone here, and has only the dictionary to differ from.
            is_alone = federation.spec.is_declared and len(datasets) == 1
            known = federation.spec.table if is_alone else like.table

            refuse_other_notation(dataset.cells, known, dataset.where, vouched)
    if classes is None:
        doubts += doubtful_classes(datasets, federation.classes, TASKS[spec.task])
        doubts += [*doubtful_values(federation, naming), *doubtful_times(federation, naming)]
    if federation.spec.table:
        doubts += disguised_labels(datasets, naming)
    return Survey(federation, datasets, tuple(dict.fromkeys(map(printable, doubts))))


def _assemble(
    datasets: Datasets,
    settings: DataSettings,
    spec: InputSpec,
    classes: Sequence[str] | None,
    trains: bool,
) -> Federation:
    """Check a user's own sites against each other, and split them."""
    _check_datasets(datasets, settings.skip_unreadable)
    check_scales(
        {
            each.where: ((a.name for a in each.annotations), each.infos, spec.of_client(name))
            for name, each in datasets.items()
        }
    )
    first = next(iter(datasets.values()))
    scales = tuple((name, s) for name in datasets for s in scales_in(datasets[name].infos, spec))
    spec = replace(spec, shape=first.shape, kind=first.input.name, table=(), scales=scales)
    task = TASKS[spec.task]
    classes = settle_classes(datasets, classes, task)

    identities = {name: identities_of(dataset) for name, dataset in datasets.items()}
    strata = datasets
    if not task.is_single_label and settings.epsilon is None:
        strata = {name: dataset.stratified(task) for name, dataset in datasets.items()}
    clients = {
        name: _client(datasets[name], splits, identities[name], classes, task)
        for name, splits in split_datasets(strata, identities, settings, trains).items()
    }

    def content(name: str, examples: Examples) -> bytes:
        parts = [datasets[name].infos[row].digest for row in examples.rows]
        parts += [] if examples.masks is None else [mask.digest for mask in examples.masks]
        return "".join(parts).encode()

    skipped = tuple(name for dataset in datasets.values() for name in dataset.unreadable)
    identity = fingerprint(clients, classes, spec, content)
    ours = frozenset(n for n, d in datasets.items() if not any(a.split for a in d.annotations))
    return Federation(
        clients, tuple(classes), spec, identity, skipped=skipped, split_at_random=ours
    )


def _client(
    dataset: RawDataset,
    splits: Mapping[str, Indices],
    identities: NDArray[Any],
    classes: Sequence[str],
    task: Task,
) -> Client:
    parts, store = {}, dataset.cells or dataset.inputs
    for split, rows in splits.items():
        annotations = [dataset.annotations[row] for row in rows.tolist()]
        names = [annotation.name for annotation in annotations]
        truth = task.truth_of([each.label for each in annotations], names, classes, dataset.where)
        labels, targets = (truth, None) if task.is_single_label else (np.zeros_like(rows), truth)
        examples = Examples(dataset.input, store, rows, labels, np.array(names, object))
        subgroups = np.fromiter((each.subgroups for each in annotations), object, len(rows))
        parts[split] = replace(
            examples,
            identities=identities[rows],
            targets=targets,
            subgroups=subgroups,
            stacks=stacks_in(dataset.infos, rows),
            masks=np.fromiter((a.mask for a in annotations), object) if task.has_masks else None,
            columns=Stored(dataset.beside, rows) if dataset.beside else None,
        )
    return Client(**parts)


def _check_settings(settings: DataSettings) -> None:
    if settings.validation_share + settings.test_share >= 1:
        raise InputError("validation_share and test_share leave nothing to train on. Lower them.")
    if ignored := [key for key in _BENCHMARK_SETTINGS if getattr(settings, key) is not None]:
        warn(
            f"Ignored, because they only shape built-in benchmarks: {', '.join(ignored)}. To deal "
            "your own data to sites, use --deal N."
        )


def _check_datasets(datasets: Datasets, skip_unreadable: bool) -> None:
    if not skip_unreadable:
        refuse_unreadable([info for dataset in datasets.values() for info in dataset.infos])
    first = next(iter(datasets.values()))
    for dataset in datasets.values():
        if all(info.problem for info in dataset.infos):
            advice = dataset.infos[0].problem if dataset.infos else "Add some, or remove it."
            raise InputError(f"{dataset.where} has no readable examples. {advice}")
        if bool(dataset.cells) != bool(first.cells):
            raise InputError(
                f"Of {first.where} and {dataset.where}, only one is a table of features."
            )
        if dataset.input is not first.input and dataset.input.has_pixels and first.input.has_pixels:
            are_volumes = first.input.has_slices and dataset.input.has_slices
            raise InputError(
                f"{first.where} has {first.input.name}, but {dataset.where} has "
                f"{dataset.input.name}. Give all sites one kind."
                + " If all are in Hounsfield units, pass a --window, such as 40,400."
                * are_volumes
            )
        if (dataset.input, dataset.shape) != (first.input, first.shape):
            raise InputError(
                f"{first.where} has inputs of shape {first.shape}, but {dataset.where} has "
                f"{dataset.shape}. Give all sites images, or the same features."
            )


def _narrow(whole: Federation, classes: Sequence[str] | None, client: str | None) -> Federation:
    """Keep one site of a federation, or number its classes as another list does."""
    where = whole.benchmark or "The federation"
    clients = only_site(whole.clients, client, where)
    wanted = whole.classes if classes is None else tuple(classes)
    if wanted == whole.classes and len(clients) == len(whole.clients):
        return whole

    def relabel(examples: Examples) -> Examples:
        if examples.targets is not None:
            targets = np.zeros((len(examples), len(wanted)), examples.targets.dtype)
            targets[:, index_labels(whole.classes, wanted, where)] = examples.targets
            return replace(examples, targets=targets)
        labels = [whole.classes[label] for label in examples.labels]
        return replace(examples, labels=index_labels(labels, wanted, where))

    clients = {name: Client(*map(relabel, c.splits().values())) for name, c in clients.items()}
    identity = fingerprint(clients, wanted, whole.spec, lambda *_: whole.fingerprint.encode())
    return replace(whole, clients=clients, classes=wanted, fingerprint=identity)
