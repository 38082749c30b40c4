"""A site's private state on disk, so that memory follows the sites in a round."""

from collections.abc import Collection
from pathlib import Path

from unskew.runs.storage import read_tensors, write_tensors
from unskew.tensors import Tensors

START = 0
"""The version of a site that has not trained. It has a file only in a run with `init`, or if an
opening exchange keeps something."""
CLOSED = -1
"""What closing exchanges add. It lies apart, so that a resumed run validates as it did before."""


class Snapshots:
    """Each state is filed under the round that made it. The server names the one to start from,
    so repeating a round, or losing its reply, does no harm.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read(self, version: int) -> Tensors:
        if version in (START, CLOSED) and not self._path(version).exists():
            return {}
        return read_tensors(self._path(version))

    def write(self, version: int, state: Tensors) -> None:
        write_tensors(self._path(version), state)

    def add(self, version: int, state: Tensors) -> None:
        self.write(version, self.read(version) | state)

    def keep_only(self, versions: Collection[int]) -> None:
        kept = {self._path(version) for version in (START, *versions)}
        for path in set(self.folder.glob("state-*.safetensors")) - kept:
            path.unlink()

    def _path(self, version: int) -> Path:
        return self.folder / f"state-{version}.safetensors"
