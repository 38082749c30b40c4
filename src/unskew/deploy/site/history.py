"""Whose sums a site has sent in a study's runs, so that no two totals differ by just a few.

If the data or the members have changed, or a run is made again, the site moves some patients of
each class from training to validation. The difference of two totals then mixes every site's.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from unskew.data import Examples, concatenate, group_numbers
from unskew.data.cells import Mask
from unskew.data.floors import least_change
from unskew.data.identities import patients_in
from unskew.data.scaling import cells_in
from unskew.data.sheets.features import infos_of
from unskew.deploy.site.offer import Offer
from unskew.inputs.example import Indices, digest
from unskew.randomness import generator
from unskew.runs.storage import read_json, read_tensors, write_json, write_tensors
from unskew.text import short_hash

_ALL, _MOVED = "all", "moved"
Held = NDArray[np.int64]
"""A stratum's examples, as a row of their hashes and a row of their patients' numbers."""


@dataclass(frozen=True)
class History:
    folder: Path
    members: tuple[str, ...]

    def last_run(self) -> str | None:
        return next((entry["run"] for entry in reversed(self._entries())), None)

    def offer(self, whole: Offer, run: str | None, settings: str, is_sent: bool) -> Offer:
        """What may stand behind a run. The runs of one comparison get the same."""
        entries = self._entries()
        runs = [*dict.fromkeys(e["run"] for e in entries if e["settings"] == settings), run]
        name = short_hash([whole.data.fingerprint, self.members, whole.floor, runs.index(run)])
        names = [*dict.fromkeys(entry["name"] for entry in entries), name]
        earlier = names[: names.index(name)]
        if name in names[:-1]:
            moved = read_tensors(self._file(name))[_MOVED].numpy()
        else:
            choice = _Choice(whole, [self._read(each) for each in earlier])
            moved = choice.settle(generator(0, name))
            if is_sent:
                held = {key: choice.held(key) for key in choice.strata} | {_MOVED: moved}
                write_tensors(self._file(name), {k: torch.tensor(v) for k, v in held.items()})
        if is_sent and (entry := {"run": run, "settings": settings, "name": name}) not in entries:
            write_json(self.folder / "runs.json", [*entries, entry])
        return _moving(whole, moved) if earlier else whole

    def _entries(self) -> list[dict[str, Any]]:
        path = self.folder / "runs.json"
        return list(read_json(path)) if path.exists() else []

    def _file(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def _read(self, name: str) -> dict[str, Held]:
        return {key: value.numpy() for key, value in read_tensors(self._file(name)).items()}


class _Choice:
    def __init__(self, whole: Offer, earlier: list[dict[str, Held]]) -> None:
        train, task, classes = whole.train, whole.task, whole.data.classes
        self.earlier, self.floor = earlier, whole.floor.patients
        self.hashes, self.patients = (
            _hashes(train, task.texts(train.truth, classes)),
            group_numbers(train),
        )
        self.is_moved = np.zeros(len(train), bool)
        self.strata = {} if task.is_single_label else {_ALL: ~self.is_moved}
        if task.has_classes:
            marked = task.marked(train.truth, len(classes)).T
            self.strata |= {f"class {c!a}": rows for c, rows in zip(classes, marked, strict=True)}

    def settle(self, rng: np.random.Generator) -> Mask:
        """The rows to move. A class that must change and is too small falls below the floor."""
        ranks = rng.permutation(len(self.patients))
        while lacking := next(filter(lambda each: each[1], self._shortfalls()), None):
            held = np.unique(self.held(lacking[0])[1])
            chosen = held[ranks[held].argsort()[: lacking[1]]]
            self.is_moved = self.is_moved | np.isin(self.patients, chosen)
        return self.is_moved

    def held(self, stratum: str) -> Held:
        rows = self.strata[stratum] & ~self.is_moved
        rows &= patients_in(self.patients[rows]) >= self.floor
        return np.stack([self.hashes[rows], self.patients[rows]])

    def _shortfalls(self) -> Iterator[tuple[str, int]]:
        """An edited row looks like a new patient, so some always move, whatever seems to differ."""
        for stratum, rows in self.strata.items():
            size, now = patients_in(self.patients[rows]), self.held(stratum)
            needed, moved = least_change(size, self.floor), size - patients_in(now[1])
            for then in (each[stratum] for each in self.earlier if stratum in each and now.size):
                changed = max(_only_in(now, then), _only_in(then, now))
                if then.size and (changed or size >= 2 * self.floor):
                    yield stratum, max(needed - min(changed, moved), 0)


def _only_in(first: Held, second: Held) -> int:
    return patients_in(first[1, ~np.isin(first[0], second[0])])


def _contents(train: Examples) -> list[str]:
    if cells := cells_in(train):
        contents = [info.digest for info in infos_of(replace(cells, values=cells[train.rows]))]
    elif train.input.is_features or train.identities is None:
        contents = [digest(row.tobytes()) for row in replace(train, columns=None).inputs()]
    elif train.stacks is None:
        contents = [keys[0] for keys in train.identities]
    else:  # all of a group's pictures
        contents = [" ".join(sorted(keys)) for keys in train.identities]
    if train.masks is not None:
        contents = [each + mask.digest for each, mask in zip(contents, train.masks, strict=True)]
    if train.columns:
        contents = [*map(str.__add__, contents, _contents(train.tabular))]
    return contents


def _hashes(train: Examples, labels: list[Any]) -> Indices:
    """Of each example's content and label, whatever else the data holds."""
    seen: Counter[tuple[str, Any]] = Counter()
    hashes = []
    for row in zip(_contents(train), labels, strict=True):
        seen[row] += 1
        hashes.append(hashlib.sha256(ascii((row, seen[row])).encode()).digest()[:8])
    return np.frombuffer(b"".join(hashes), "<i8")


def _moving(whole: Offer, moved: Mask) -> Offer:
    ((name, client),) = whole.data.clients.items()
    kept, gone = (client.train.take(np.flatnonzero(rows)) for rows in (~moved, moved))
    client = replace(client, train=kept, validation=concatenate([client.validation, gone]))
    return Offer(replace(whole.data, clients={name: client}), replace(whole.floor, is_repeat=True))
