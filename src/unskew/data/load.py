"""From any source to a Federation."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from unskew.config.data import DataSettings
from unskew.data.benchmarks import BENCHMARKS, load_benchmark
from unskew.data.decoding import refuse_unreadable
from unskew.data.federation import Client, Examples, Federation, InputSpec
from unskew.data.fingerprint import fingerprint
from unskew.data.holding import Holding
from unskew.data.names import index_labels, order_classes, refuse_case_twins, tidy, unknown_client
from unskew.data.sources import Source, read_holdings
from unskew.data.splits import split_holdings
from unskew.errors import InputError, UnskewWarning

DEFAULT_SIZE = 32
_BENCHMARK_SETTINGS = ("clients", "skew", "skew_strength", "label_skew", "test_per_client")


def load_federation(
    source: Source,
    settings: DataSettings,
    *,
    default_size: int | None = None,
    interpolation: Literal["bilinear", "bicubic"] = "bilinear",
    classes: Sequence[str] | None = None,
    client: str | None = None,
    trains: bool = True,
) -> Federation:
    """Read, check and split a source.

    Images get the side `settings.image_size`, else `default_size`, else a benchmark's own or 32.
    `classes` fixes the class list. With `client`, only that client is loaded, and the source may
    be that client's data alone. Unless `trains` is false, each client needs training examples.

    >>> demo = load_federation("demo", DataSettings(clients=2))
    >>> [len(examples) for examples in demo.clients["client-0"].splits().values()]
    [255, 45, 500]
    """
    federation, holdings = survey(source, settings, default_size, interpolation, classes, client)
    for name, holding in holdings.items():
        if trains and not len(federation.clients[name].train):
            raise InputError(f"{holding.where} has no training examples. Put some in `train`.")
    return federation


def survey(
    source: Source,
    settings: DataSettings,
    default_size: int | None = None,
    interpolation: Literal["bilinear", "bicubic"] = "bilinear",
    classes: Sequence[str] | None = None,
    client: str | None = None,
) -> tuple[Federation, dict[str, Holding]]:
    """The federation and, for a user's own data, what was read on the way to it."""
    side = settings.image_size or default_size
    if isinstance(source, Federation):
        return _narrow(source, classes, client), {}
    if isinstance(source, str) and source in BENCHMARKS:
        return _narrow(load_benchmark(source, settings, side, interpolation), classes, client), {}
    _check_settings(settings)
    spec = InputSpec((side or DEFAULT_SIZE, side or DEFAULT_SIZE, 3), interpolation)
    holdings = read_holdings(source, spec, client and tidy(client), settings.skip_unreadable)
    if client is not None:
        holdings = {client: holdings[tidy(client)]}
    return _assemble(holdings, settings, spec, classes), holdings


def _assemble(
    holdings: Mapping[str, Holding],
    settings: DataSettings,
    spec: InputSpec,
    classes: Sequence[str] | None,
) -> Federation:
    """Check a user's own clients against each other, and split them."""
    _check_holdings(holdings, settings.skip_unreadable)
    spec = replace(spec, shape=next(iter(holdings.values())).inputs.shape[1:])
    if classes is None:
        classes = _find_classes(holdings)

    clients = {}
    for name, splits in split_holdings(holdings, settings).items():
        holding = holdings[name]
        parts = {}
        for split, rows in splits.items():
            entries = [holding.entries[row] for row in rows]
            labels = index_labels([entry.label for entry in entries], classes, holding.where)
            names = np.array([entry.name for entry in entries], object)
            parts[split] = Examples(holding.inputs, rows, labels, names)
        clients[name] = Client(**parts)

    def content(name: str, examples: Examples) -> bytes:
        return "".join(holdings[name].facts[row].digest for row in examples.rows).encode()

    skipped = tuple(
        entry.name
        for holding in holdings.values()
        for entry, fact in holding.described()
        if fact.problem
    )
    identity = fingerprint(clients, classes, spec, content)
    return Federation(clients, tuple(classes), spec, identity, skipped=skipped)


def _check_settings(settings: DataSettings) -> None:
    if settings.validation_share + settings.test_share >= 1:
        raise InputError("validation_share and test_share leave nothing to train on. Lower them.")
    if ignored := [key for key in _BENCHMARK_SETTINGS if getattr(settings, key) is not None]:
        message = f"Ignored, because they only shape built-in benchmarks: {', '.join(ignored)}."
        warnings.warn(message, UnskewWarning, stacklevel=2)


def _check_holdings(holdings: Mapping[str, Holding], skip_unreadable: bool) -> None:
    if not skip_unreadable:
        refuse_unreadable([fact for holding in holdings.values() for fact in holding.facts])
    first = next(iter(holdings.values()))
    for holding in holdings.values():
        if not holding.readable:
            raise InputError(f"{holding.where} has no readable examples. Add some, or remove it.")
        if holding.inputs.shape[1:] != first.inputs.shape[1:]:
            raise InputError(
                f"{first.where} has inputs of shape {first.inputs.shape[1:]}, but {holding.where} "
                f"has {holding.inputs.shape[1:]}. Give all clients images, or the same features."
            )
        deep = [row for row, fact in enumerate(holding.facts) if fact.mode.startswith("I")][:100]
        if deep and holding.inputs[deep].max() <= 16:
            message = (
                f"{holding.where}: the 16-bit images are nearly black at 8 bits, as 12-bit data "
                "would be. Scale their values up to the range 0 to 65535."
            )
            warnings.warn(message, UnskewWarning, stacklevel=2)


def _find_classes(holdings: Mapping[str, Holding]) -> tuple[str, ...]:
    places: dict[str, str] = {}
    for holding in holdings.values():
        for row in holding.readable:
            places.setdefault(holding.entries[row].label, holding.entries[row].name)
    refuse_case_twins(places, "classes")
    return order_classes(places)


def _narrow(whole: Federation, classes: Sequence[str] | None, client: str | None) -> Federation:
    """Keep one client of a federation, or number its classes as another list does."""
    where = whole.benchmark or "The federation"
    clients = dict(whole.clients)
    if client is not None:
        if client not in clients:
            raise unknown_client(client, clients, where)
        clients = {client: clients[client]}
    wanted = whole.classes if classes is None else tuple(classes)
    if wanted == whole.classes and len(clients) == len(whole.clients):
        return whole

    def relabel(examples: Examples) -> Examples:
        labels = [whole.classes[label] for label in examples.labels]
        return replace(examples, labels=index_labels(labels, wanted, where))

    clients = {name: Client(*map(relabel, c.splits().values())) for name, c in clients.items()}
    identity = fingerprint(clients, wanted, whole.spec, lambda *_: whole.fingerprint.encode())
    return replace(whole, clients=clients, classes=wanted, fingerprint=identity)
