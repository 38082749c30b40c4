"""What a run and the runs behind it trained on, so that none of it is scored as test or unseen.

`trained_on` reads that from a run folder, `Trained.includes` finds it among any examples, and
`record` writes it for a new folder. Validation counts as training, since it chose the model.
"""

import csv
import filecmp
import hashlib
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unskew.config.data import DataSettings
from unskew.config.layers import validate
from unskew.config.settings import Settings
from unskew.data import Client, Examples, Federation
from unskew.data.load import load_federation
from unskew.data.splits import NUMBERED_ALIKE
from unskew.errors import InputError, UnskewError, UnskewWarning
from unskew.inputs import InputSpec
from unskew.names import warn
from unskew.runs.folder import RunFolder, command_behind
from unskew.runs.storage import private_folder, read_json, write_json

RECORD = "trained.json"


@dataclass(frozen=True)
class Trained:
    keys: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """By site, a hash of each picture, vector and group that was trained on."""
    complete: bool = True
    """False where records are absent, as from a copy without `clients/`. Tell the user."""

    @classmethod
    def by(cls, clients: Mapping[str, Client]) -> "Trained":
        return cls(
            {
                name: frozenset(
                    chain.from_iterable(chain(_keys(client.train), _keys(client.validation)))
                )
                for name, client in clients.items()
            }
        )

    def __or__(self, other: "Trained") -> "Trained":
        shared = {
            name: self.keys[name] | other.keys[name] for name in self.keys & other.keys.keys()
        }
        return Trained({**self.keys, **other.keys, **shared}, self.complete and other.complete)

    def includes(self, examples: Examples) -> NDArray[np.bool_]:
        """For each example, whether it, a copy of it or a member of its group was trained on."""
        if not self._all:
            return np.zeros(len(examples), bool)
        return np.array([not self._all.isdisjoint(keys) for keys in _keys(examples)], bool)

    @cached_property
    def _all(self) -> frozenset[str]:
        return frozenset().union(*self.keys.values())


def trained_on(folder: RunFolder, at_hand: Federation | None = None) -> Trained:
    """What a finished run trained on, and every run that it started from.

    `at_hand` is the data to be checked. It helps with a run that has no records.
    """
    trained, visited = Trained(), set()
    while folder.started and folder.path.resolve() not in visited:
        visited.add(folder.path.resolve())
        manifest, config = folder.read_manifest(), folder.read_config()
        recorded = _read(folder, "own", "earlier")
        trained |= recorded or _reconstruct(folder, at_hand) | _left_of_records(folder)
        # Only `train` copies its ancestors' records. An adapted run holds no other site's.
        if "init" not in config or (recorded and not command_behind(manifest)):
            return trained
        earlier = RunFolder(config["init"])
        if manifest["data"].get("adapted") and not _has_shared_model_of(folder, earlier):
            break  # another run has taken its place
        folder = earlier
    return trained | Trained(complete=False)


def record(
    folder: RunFolder, clients: Mapping[str, Client], earlier: Trained | None = None
) -> None:
    """Write in each site's private folder what it trains on now, and what it did `earlier`."""
    own, earlier = Trained.by(clients), earlier or Trained()
    names = own.keys.keys() | earlier.keys.keys()
    private_folder(folder.clients)
    for name in names:
        private_folder(folder.client(name))
        content = {
            "client": name,
            "clients": len(names),
            "complete": earlier.complete,
            "own": sorted(own.keys.get(name, ())),
            "earlier": sorted(earlier.keys.get(name, ())),
        }
        write_json(folder.client(name) / RECORD, content)


def recorded_earlier(folder: RunFolder) -> Trained | None:
    """The `earlier` that `record` was given, which outlives the runs that it came from."""
    return _read(folder, "earlier")


def withhold(federation: Federation, hold_out: Collection[str], earlier: Trained) -> Federation:
    """Leave what was trained on `earlier` out of test, and all that is trained on out of unseen."""
    members = {name: c for name, c in federation.clients.items() if name not in hold_out}
    ever = earlier | Trained.by(members) if hold_out else earlier

    def without(examples: Examples, trained: Trained) -> Examples:
        return examples.take(np.flatnonzero(~trained.includes(examples)))

    clients = {
        name: Client(*(without(examples, ever) for examples in client.splits().values()))
        if name in hold_out
        else replace(client, test=without(client.test, earlier))
        for name, client in federation.clients.items()
    }
    return replace(federation, clients=clients)


def check(federation: Federation, settings: Settings) -> Trained:
    """Say what `withhold` will leave out, and return what `init` trained on."""
    earlier = trained_on(RunFolder(settings.init), federation) if settings.init else Trained()
    for name in sorted(set(settings.hold_out) & earlier.keys.keys()):
        raise InputError(f"{name!r} cannot count as unseen: {settings.init} was trained on it.")
    kept = withhold(federation, settings.hold_out, earlier).clients
    for name in settings.hold_out:
        total, left = _size(federation.clients[name]), _size(kept[name])
        if not left:
            raise InputError(
                f"{name!r} cannot count as unseen: all its examples, or copies of them or members "
                f"of their groups, are trained on. Hold out another site. {NUMBERED_ALIKE}"
            )
        if left < total:
            warn(
                f"The unseen score leaves out {total - left} of the {total} examples of {name}, "
                "because they, copies of them or members of their groups are trained on. "
                + NUMBERED_ALIKE
            )
    members = [name for name in kept if name not in settings.hold_out]
    total = sum(len(federation.clients[name].test) for name in members)
    if lost := total - sum(len(kept[name].test) for name in members):
        warn(
            f"The test scores leave out {lost} of {total} test examples, because {settings.init} "
            "was trained on them, on copies of them or on members of their groups."
        )
    if not earlier.complete:
        warn(
            f"It cannot be checked whether {settings.init} was trained on examples that are now "
            "test or unseen, since it or a run that it started from lacks its sites' records. "
            "If it was, the scores are too high."
        )
    return earlier


def _size(client: Client) -> int:
    return sum(map(len, client.splits().values()))


def _keys(examples: Examples) -> Iterator[list[str]]:
    """DomainNet has no identities, but there a file's name is one."""
    identities: Iterable[Any] = (
        zip(examples.names) if examples.identities is None else examples.identities
    )
    for keys in identities:
        yield [hashlib.sha256(ascii(str(key)).encode()).hexdigest()[:16] for key in keys]


def _has_shared_model_of(adapted: RunFolder, origin: RunFolder) -> bool:
    return origin.shared.exists() and filecmp.cmp(adapted.shared, origin.shared, shallow=False)


def _left_of_records(folder: RunFolder) -> Trained:
    """A site's copy of a run holds only its own."""
    return _read(folder, "own", "earlier", whole=False) or Trained()


def _read(folder: RunFolder, *parts: str, whole: bool = True) -> Trained | None:
    records = []
    for file in folder.clients.glob(f"*/{RECORD}"):
        with suppress(InputError):
            records.append(read_json(file))
    try:
        keys = {each["client"]: frozenset().union(*(each[p] for p in parts)) for each in records}
        complete = all(each["complete"] for each in records)
        is_whole = records and all(each["clients"] == len(records) for each in records)
    except (KeyError, TypeError):
        return None
    return Trained(keys, complete) if is_whole or not whole else None


def _reconstruct(folder: RunFolder, at_hand: Federation | None) -> Trained:
    """A run without records still names its examples in splits.csv. Find those in its data."""
    manifest = folder.read_manifest()
    if manifest["data"].get("adapted") and not manifest["data"].get("fingerprint"):
        return Trained()  # it was given no labels
    listed = {name: _listed(folder.client(name) / "splits.csv") for name in manifest["clients"]}
    data, is_its_own = _find_data(folder, at_hand) if any(listed.values()) else (None, False)
    known = {
        str(name).removeprefix("'"): keys
        for client in (data.clients.values() if data else ())
        for examples in client.splits().values()
        for name, keys in zip(examples.names, _keys(examples), strict=True)
    }
    return Trained(
        {
            client: frozenset().union(*(known.get(name, ()) for name in names))
            for client, names in listed.items()
        },
        is_its_own and all(names and names <= known.keys() for names in listed.values()),
    )


def _listed(splits: Path) -> set[str]:
    try:
        with splits.open(encoding="utf-8", newline="") as file:
            rows = csv.DictReader(file)
            return {row["path"].removeprefix("'") for row in rows if row["split"] != "test"}
    except (OSError, ValueError, KeyError, csv.Error):
        return set()


def _find_data(folder: RunFolder, at_hand: Federation | None) -> tuple[Federation | None, bool]:
    """Data whose examples have the names that the run gave them, and whether that is certain."""
    manifest, config = folder.read_manifest(), folder.read_config()
    source, fingerprint = manifest["data"].get("source"), manifest["data"].get("fingerprint")
    if at_hand and at_hand.fingerprint == fingerprint:
        return at_hand, True
    if source is None:
        return None, False  # a place in an array says nothing about another array
    settings = validate(
        DataSettings, {k: config[k] for k in config & DataSettings.model_fields.keys()}
    )
    try:
        with warnings.catch_warnings(action="ignore", category=UnskewWarning):
            data = load_federation(
                source,
                settings,
                interpolation=InputSpec.in_manifest(manifest).interpolation,
                classes=manifest["classes"] if command_behind(manifest) else None,
                client=manifest["clients"][0] if command_behind(manifest) else None,
                trains=False,
            )
    except UnskewError:
        return at_hand, False  # it may be the same files in another place
    return data, data.fingerprint == fingerprint
