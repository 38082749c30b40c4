"""Finds a benchmark's files in the user's data folder, or downloads and checks them."""

from dataclasses import dataclass
from pathlib import Path

from unskew.errors import InputError
from unskew.inputs.images.cache import cache_folder


@dataclass(frozen=True)
class PublicFile:
    folder: str
    url: str
    checksum: str | None
    saved_as: str = ""

    @property
    def name(self) -> str:
        return self.saved_as or self.url.rpartition("/")[2]

    def locate(self, data_dir: str | None, *alternatives: str) -> Path:
        """The user's copy, which may be repacked and so is not checked, or else a download."""
        folder = data_folder(data_dir) / self.folder
        for name in (self.name, *alternatives):
            if (folder / name).is_file():
                return folder / name
        return self._download(folder)

    def damaged(self, path: Path, reason: object) -> InputError:
        return InputError(f"{path} is damaged ({reason}). Replace it with {self.url}")

    def _download(self, folder: Path) -> Path:
        import pooch

        try:
            return Path(pooch.retrieve(self.url, self.checksum, self.name, folder))
        except (OSError, ValueError) as error:  # no connection, or the wrong checksum
            reason = "its checksum is wrong" if isinstance(error, ValueError) else "it failed"
            raise InputError(
                f"{self.name} is missing, and the download did not help: {reason}. Fetch "
                f"{self.url} and put it in {folder}, or give --data-dir a folder that holds "
                f"{self.folder}/{self.name}."
            ) from error


def data_folder(data_dir: str | None) -> Path:
    return Path(data_dir).expanduser() if data_dir else cache_folder() / "data"
