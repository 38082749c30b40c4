"""The coordinator's folder and the sites' kits. docs/files.md describes both."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

import tomli_w

from unskew.config.layers import read_toml
from unskew.deploy.study import keys
from unskew.deploy.study.address import Address
from unskew.deploy.study.public_keys import PublicKeys
from unskew.errors import InputError
from unskew.names import tidy
from unskew.runs.folder import RunFolder, folder_for
from unskew.runs.lock import locked
from unskew.runs.storage import PARTIAL, delete, private_folder, write_bytes, write_text
from unskew.text import short_hash, suggest

FORMAT = 1

_RUNTIME = (
    *("runtime/nginx.conf", "runtime/nginx.log", "runtime/nginx.pid", "runtime/executor.key"),
    *("runtime/superlink.log", "runtime/supernode.log", "runtime/temp", "runtime/flower-home/**/*"),
)
_FILES = (
    *("coordinator.toml", "site.toml", "keys.toml", "ca.crt", "server.crt", "server.key"),
    *("coordinator.key", "site.key", "sent.jsonl", "log", ".lock", PARTIAL, *_RUNTIME, "runtime"),
    *(
        "masking.key",
        "sent/*.unskew",
        "records/**/*",
        "ledger/**/*",
        "mailbox/*.unskew",
        "mailbox",
        "settings.toml",
    ),
)
"""What a rehearsal makes in the coordinator's folder and in a kit, apart from its runs."""


class _Folder:
    INDEX: ClassVar[str]
    KIND: ClassVar[str]

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.settings = self.path / "settings.toml"
        self.authority = self.path / "ca.crt"
        self.keys = self.path / "keys.toml"
        self.run = self.path / "run"
        self.mailbox = self.path / "mailbox"
        self.records = self.path / "records"
        """What has been read and written over files."""
        self.runtime = self.path / "runtime"
        """Logs and settings of the supervised processes, written anew at each start."""

    @property
    def address(self) -> Address:
        return Address.parse(self._read("address", str))

    @property
    def transport(self) -> str:
        return str(self._read("transport", str, "flower"))

    @property
    def classes(self) -> list[str]:
        return list(self._read("classes", list, []))

    @property
    def trials(self) -> list[str]:
        """The runs of a comparison, each of which has its settings in `trials/`."""
        names = [str(name) for name in self._read("trials", list, [])]
        if not all(re.fullmatch(r"[\w+-]+/seed\d+", name) for name in names):
            raise InputError(f"{self.path / self.INDEX} is damaged. Restore it from a copy.")
        return names

    @property
    def is_regression(self) -> bool:
        return self.settings.is_file() and "formula" in read_toml(self.settings)

    def settings_of(self, trial: str | None) -> Path:
        return self.path / "trials" / f"{trial}.toml" if trial else self.settings

    @contextmanager
    def occupied(self) -> Iterator[None]:
        """Take the folder for this process, and clear `runtime` of the last one."""
        with locked(self.path):
            private_folder(self.path)
            delete(self.path, _RUNTIME)
            self.runtime.mkdir(mode=0o700, exist_ok=True)
            yield

    def _read(self, key: str, kind: type, default: Any = None) -> Any:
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
        if not isinstance(values.get(key, default), kind):
            raise InputError(f"{index} is damaged: it lacks `{key}`. Restore it from a copy.")
        return values.get(key, default)

    def _write(self, address: Address, **values: Any) -> None:
        text = tomli_w.dumps({"format": FORMAT, "address": str(address), **values})
        write_text(self.path / self.INDEX, text)


class Kit(_Folder):
    INDEX, KIND = "site.toml", "a site's kit"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.key = self.path / "site.key"
        self.masking_key = self.path / "masking.key"
        self.audit_log = self.path / "sent.jsonl"
        self.review = self.path / "review.html"

    @property
    def name(self) -> str:
        return str(self._read("name", str))

    @property
    def members(self) -> tuple[str, ...]:
        """The sites that it knows of. On Flower, a kit can do without keys.toml."""
        return tuple(PublicKeys.read(self.keys).sites) if self.keys.exists() else ()

    @property
    def study(self) -> str:
        """A name for the study, which outlasts any change of its settings and members."""
        if self.keys.exists():
            return PublicKeys.read(self.keys).study
        return short_hash(_read_bytes(self.authority))

    @property
    def hash(self) -> str:
        """Of all that a steward approves: the settings, the classes, and who takes part."""
        settings = [read_toml(self.settings_of(trial)) for trial in (None, *self.trials)]
        members = PublicKeys.read(self.keys).fingerprint if self.keys.exists() else self.study
        about = [self.classes, self.transport, str(self.address), members]
        return short_hash(json.dumps([about, settings], sort_keys=True))


class Deployment(_Folder):
    INDEX, KIND = "coordinator.toml", "a coordinator's folder"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.certificate = self.path / "server.crt"
        self.key = self.path / "server.key"
        self.signing_key = self.path / "coordinator.key"
        self.public_certificate = self.path / "public.crt"
        """From the user's own authority. Sites see it in place of `certificate`."""

    @classmethod
    def create(
        cls,
        path: Path,
        address: Address,
        settings: str,
        sites: Sequence[str],
        agreed: Mapping[str, Any] | None = None,
        trials: Mapping[str, str] | None = None,
        own_tls: Sequence[Path] = (),
    ) -> Self:
        """`agreed` goes into every index. `own_tls` is a certificate, its key and its authority."""
        self, tls = cls(path), [_read_bytes(file) for file in own_tls]
        for index, name in enumerate(sites):
            _check_name(name, sites[:index])
        if tls:
            keys.check_certificate(tls[0], tls[1], tls[2], address)
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise InputError(f"{path} already exists. Choose a new or an empty folder.")
        private_folder(self.path)
        write_text(self.settings, settings)
        for trial, text in (trials or {}).items():
            write_text(self.settings_of(trial), text)
        keys.make_certificates(address, self.authority, self.certificate, self.key)
        if tls:
            write_bytes(self.public_certificate, tls[0])
            keys.write_secret(self.path / "public.key", tls[1])
            write_bytes(self.path / "public-ca.crt", tls[2])
        if (agreed or {}).get("transport") == "files":
            self.mailbox.mkdir()
        listed = {"trials": list(trials)} if trials else {}
        self._write(address, **(agreed or {}), **listed, sites={})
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
        _check_name(name, list(self.sites))
        return self._issue(name, public_key)

    def rotate(self, name: str, public_key: Path | None = None) -> Kit:
        self._check_known(name)
        return self._issue(name, public_key)

    def revoke(self, name: str) -> None:
        self._check_known(name)
        self._list({other: key for other, key in self.sites.items() if other != name})

    def delete(self) -> None:
        """Remove a rehearsal, and leave any files that the user put in it."""
        for path in self.path.glob("kits/*/run"):
            RunFolder(path).clear()
            RunFolder(path).drop_checkpoints()
        at_sites = [
            f"kits/*/{name}" for name in ("run/.lock", "run/.awaited-run.json", "run", *_FILES)
        ]
        delete(self.path.parent, [f"{self.path.name}/{name}" for name in (*at_sites, *_FILES)])

    def public_keys(self) -> PublicKeys:
        """The coordinator gets its key at the first call."""
        sites = self.sites
        if not self.signing_key.exists():
            keys.make_site_key(self.signing_key)
        own = keys.public_text(keys.read_site_key(self.signing_key).public_key())
        return PublicKeys(self.keys, own, sites)

    def publish_keys(self) -> PublicKeys:
        """Also into the kits that still lie in this folder."""
        public_keys = self.public_keys()
        kits = [kit for kit in map(self.kit, public_keys.sites) if kit.path.is_dir()]
        for folder in (self, *kits):
            public_keys.write(folder.keys)
        return public_keys

    def _issue(self, name: str, public_key: Path | None) -> Kit:
        sites, kit = self.sites, self.kit(name)
        public = _read_public_key(public_key, sites) if public_key else None
        private_folder(kit.path)
        kit.key.unlink(missing_ok=True)
        for trial in (None, *self.trials):
            write_bytes(kit.settings_of(trial), _read_bytes(self.settings_of(trial)))
        authority = (
            self.path / "public-ca.crt" if self.public_certificate.exists() else self.authority
        )
        write_bytes(kit.authority, _read_bytes(authority))
        kit._write(self.address, **self._agreed(), name=name)
        if self.transport == "files":
            kit.mailbox.mkdir(exist_ok=True)
        self._list(sites | {name: public or keys.make_site_key(kit.key)})
        return kit

    def _list(self, sites: dict[str, str]) -> None:
        self._write(self.address, **self._agreed(), sites=sites)
        self.publish_keys()

    def _agreed(self) -> dict[str, Any]:
        values = read_toml(self.path / self.INDEX)
        return {key: values[key] for key in ("transport", "classes", "trials") if key in values}

    def _check_known(self, name: str) -> None:
        if name not in self.sites:
            raise InputError(f"{self.path} has no site {name!r}.{suggest(name, self.sites)}")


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
