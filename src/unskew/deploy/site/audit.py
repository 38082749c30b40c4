"""A site's record of all that it has sent.

Each line holds the hash of all before it, and the ledger that of the whole log at each step. So an
edit shows, and so does a log that was cut short or written anew.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from unskew.deploy.protocol.wire import Packet
from unskew.errors import UnskewError
from unskew.runs.storage import private_folder, write_bytes


@dataclass(frozen=True)
class AuditLog:
    path: Path
    witness: Path | None = None
    """A file outside the kit."""

    def record(self, packet: Packet, encoded: bytes, **more: Any) -> None:
        """It is called before anything leaves, so that nothing is ever sent unrecorded."""
        entry = {
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            **more,
            "kind": packet.kind,
            "body": packet.body,
            "tensors": {name: list(value.shape) for name, value in packet.tensors.items()},
            "bytes": len(encoded),
            "sha256": _sha256(encoded),
            "before": self.seal,
        }
        _append(self.path, json.dumps(entry))
        if self.witness:
            private_folder(self.witness.parent)
            _append(self.witness, self.seal)

    def kept(self, letter: str, write: Callable[[], bytes]) -> bytes:
        """The file for a letter. It is written once, since each encryption gives other bytes."""
        for entry in reversed(self.files()):
            if entry["body"]["letter"] == letter and (content := self._copy(entry)):
                return content
        content = write()
        write_bytes(self._copy_of(_sha256(content)), content)
        self.record(Packet("file", {"letter": letter}), content)
        return content

    @property
    def seal(self) -> str:
        """The hash of the whole log."""
        return _sha256(_bytes(self.path))

    def files(self) -> list[dict[str, Any]]:
        return [entry for _, entry in self._entries() if entry.get("kind") == "file"]

    def faults(self) -> Iterator[str]:
        """Whatever shows that the log or a copy has been changed."""
        running, seals = hashlib.sha256(), set()
        for number, (line, entry) in enumerate(self._entries(), 1):
            if entry.get("before", running.hexdigest()) != running.hexdigest():
                yield f"{self.path} has been changed before its line {number}."
                return
            running.update(line)
            seals.add(running.hexdigest().encode())
        if self.witness and set(_bytes(self.witness).split()) - seals:
            yield (
                f"{self.path} has changed or lost lines, as {self.witness} shows. Once that is "
                "explained, as by a restored backup, delete the second file."
            )
        for entry in (entry for entry in self.files() if not self._copy(entry)):
            yield f"The copy {self._copy_of(entry['sha256'])} is missing or has been changed."

    def _entries(self) -> Iterator[tuple[bytes, dict[str, Any]]]:
        for line in _bytes(self.path).splitlines(keepends=True):
            entry = {}
            with suppress(ValueError, TypeError):  # the next line's hash covers a broken one too
                entry = dict(json.loads(line))
            yield line, entry

    def _copy_of(self, digest: str) -> Path:
        return self.path.with_suffix("") / f"{digest}.unskew"

    def _copy(self, entry: dict[str, Any]) -> bytes | None:
        content = _bytes(self._copy_of(entry["sha256"]))
        return content if _sha256(content) == entry["sha256"] else None


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _bytes(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def _append(path: Path, line: str) -> None:
    try:
        with path.open("a", newline="\n") as file:
            file.write(line + "\n")
    except OSError as error:
        raise UnskewError(f"Cannot write {path}: {error.strerror}.") from error
