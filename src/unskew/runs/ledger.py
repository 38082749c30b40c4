"""What a site has released under differential privacy, and what that has cost."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from unskew.errors import InputError
from unskew.progress import log
from unskew.runs.folder import safe_name
from unskew.runs.storage import damaged, read_json, read_tensors, write_json, write_tensors
from unskew.tensors import Tensors

FORMAT = 1


@dataclass(frozen=True)
class Ledger:
    folder: Path
    limit: float | None = None
    """A ceiling on epsilon that holds besides the one on record."""

    def read(self) -> dict[str, Any]:
        """Its `ceiling` on epsilon, if any, and by key the `studies` that have spent some."""
        path = self.folder / "ledger.json"
        if not path.exists():
            return {"format": FORMAT, "ceiling": None, "studies": {}}
        match found := read_json(path):
            case {"format": 1, "ceiling": None | int() | float(), "studies": dict()}:
                return dict(found)
        raise damaged(path, f"it is no ledger of format {FORMAT}")

    def spent(self, what: str = "epsilon") -> float:
        return math.fsum(study[what] for study in self.read()["studies"].values())

    def set_ceiling(self, epsilon: float) -> None:
        if not 0 <= epsilon < math.inf:
            raise InputError(f"--max-epsilon must be a number from 0 up, not {epsilon}.")
        with self._locked():
            if (before := self.read()["ceiling"]) not in (None, epsilon):
                log.info("The ceiling on epsilon changes from %g to %g.", before, epsilon)
            write_json(self.folder / "ledger.json", self.read() | {"ceiling": epsilon})

    def check(self, study: str, epsilon: float | None) -> None:
        found = self.read()
        ceiling = min(
            (each for each in (found["ceiling"], self.limit) if each is not None), default=None
        )
        if ceiling is None or study in found["studies"]:
            return
        if epsilon is None or self.spent() + epsilon > ceiling + 1e-9:
            asks = "has no --epsilon" if epsilon is None else f"asks for {epsilon:g}"
            raise InputError(
                f"This site has spent an epsilon of {self.spent():g} of its ceiling of "
                f"{ceiling:g}, and the study {asks}. The ledger is in {self.folder}."
            )

    def charge(self, study: str, epsilon: float, delta: float) -> None:
        with self._locked():
            self.check(study, epsilon)
            found, now = self.read(), datetime.now(UTC).isoformat(timespec="seconds")
            if study not in found["studies"]:
                found["studies"][study] = {"time": now, "epsilon": epsilon, "delta": delta}
                write_json(self.folder / "ledger.json", found)

    def _locked(self) -> FileLock:
        try:
            self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        except OSError as error:
            raise InputError(f"Cannot write in {self.folder}: {error.strerror}.") from None
        return FileLock(self.folder / ".lock")


@dataclass(frozen=True)
class Account:
    """One study of one set of data. Its first release pays for all of them."""

    ledger: Ledger
    study: str
    epsilon: float
    delta: float

    def once(self, name: str, asked: bytes, release: Callable[[], Tensors]) -> Tensors:
        """A second draw of the noise would spend the budget again, so the first is kept.

        `asked` is a hash of the request, which must then be the same too.
        """
        path = self.ledger.folder / self.study / f"{safe_name(name)}.safetensors"
        self.ledger.charge(self.study, self.epsilon, self.delta)
        with FileLock(self.ledger.folder / f".{self.study}.lock"):
            if not path.exists():
                write_tensors(path, release() | {"asked": torch.tensor([*asked]).byte()})
        found = read_tensors(path)
        if found.pop("asked").tolist() != [*asked]:
            raise InputError(
                f"This site has answered {name!r} of this study before, to another request. To "
                "spend the budget again, start a new run with another `seed`."
            )
        return found
