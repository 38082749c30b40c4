"""The coordinator's folder and the sites' kits. docs/deployment.md describes both."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

import tomli_w

from unskew.config.files import read_toml, suggest
from unskew.data.names import tidy
from unskew.deploy import keys
from unskew.deploy.address import Address
from unskew.errors import InputError
from unskew.runs.files import write_bytes, write_text
from unskew.runs.folder import folder_for
from unskew.runs.lock import locked

FORMAT = 1


class _Folder:
    INDEX: ClassVar[str]
    KIND: ClassVar[str]

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.settings = self.path / "settings.toml"
        self.authority = self.path / "ca.crt"
        self.run = self.path / "run"
        self.runtime = self.path / "runtime"
        """Logs and settings of the supervised processes, written anew at each start."""

    @property
    def address(self) -> Address:
        return Address.parse(self._read("address", str))

    @contextmanager
    def occupied(self) -> Iterator[None]:
        """Take the folder for this process, with an empty `runtime`."""
        with locked(self.path):
            shutil.rmtree(self.runtime, ignore_errors=True)
            self.runtime.mkdir(mode=0o700, exist_ok=True)
            yield

    def _read(self, key: str, kind: type) -> Any:
        index = self.path / self.INDEX
        if not index.is_file():
            raise InputError(
                f"{self.path} is not {self.KIND}: it has no {self.INDEX}. "
                "`unskew deploy init` makes one."
            )
        values = read_toml(index)
        if values.get("format") != FORMAT:
            raise InputError(
                f"{index} has format {values.get('format')}, and this version of unskew reads "
                f"format {FORMAT}. Upgrade unskew."
            )
        if not isinstance(values.get(key), kind):
            raise InputError(f"{index} is damaged: it lacks `{key}`. Restore it from a copy.")
        return values[key]

    def _write(self, address: Address, **values: Any) -> None:
        text = tomli_w.dumps({"format": FORMAT, "address": str(address), **values})
        write_text(self.path / self.INDEX, text)


class Kit(_Folder):
    INDEX, KIND = "site.toml", "a site's kit"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.key = self.path / "site.key"
        self.audit_log = self.path / "sent.jsonl"

    @property
    def name(self) -> str:
        return str(self._read("name", str))


class Deployment(_Folder):
    INDEX, KIND = "coordinator.toml", "a coordinator's folder"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.certificate = self.path / "server.crt"
        self.key = self.path / "server.key"

    @classmethod
    def create(cls, path: Path, address: Address, settings: str, sites: Sequence[str]) -> Self:
        self = cls(path)
        for index, name in enumerate(sites):
            _check_name(name, sites[:index])
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise InputError(f"{path} already exists. Choose a new or an empty folder.")
        write_text(self.settings, settings)
        keys.make_certificates(address, self.authority, self.certificate, self.key)
        self._write(address, sites={})
        for name in sites:
            self.add(name)
        return self

    @property
    def sites(self) -> dict[str, str]:
        """Each site's public key, in name order."""
        return dict(sorted(self._read("sites", dict).items()))

    def kit(self, name: str) -> Kit:
        return Kit(folder_for(name, self.path / "kits"))

    def add(self, name: str, public_key: Path | None = None) -> Kit:
        """With the site's own `public_key`, the kit holds no secret."""
        sites, kit = self.sites, self.kit(name)
        _check_name(name, list(sites))
        public = _read_public_key(public_key, sites) if public_key else None
        kit.key.unlink(missing_ok=True)  # left by a revoked site of this name
        for file in (self.settings, self.authority):
            write_bytes(kit.path / file.name, _read_bytes(file))
        kit._write(self.address, name=name)
        self._write(self.address, sites=sites | {name: public or keys.make_site_key(kit.key)})
        return kit

    def revoke(self, name: str) -> None:
        sites = self.sites
        if sites.pop(name, None) is None:
            raise InputError(f"{self.path} has no site {name!r}.{suggest(name, sites)}")
        self._write(self.address, sites=sites)


def _check_name(name: str, taken: Sequence[str]) -> None:
    if not name or name != tidy(name) or not name.isprintable():
        raise InputError(f"{name!r} cannot name a site. Use printable text without padding.")
    for other in taken:
        if other.casefold() == name.casefold():
            raise InputError(f"There is a site {other!r} already. Choose another name.")


def _read_public_key(path: Path, sites: dict[str, str]) -> str:
    text = _read_bytes(path).decode(errors="replace")
    public = keys.public_text(keys.parse_public_key(text, path))
    for name in (name for name in sites if sites[name] == public):
        raise InputError(f"{path} is the key of site {name!r}. Each site needs its own.")
    return public


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
