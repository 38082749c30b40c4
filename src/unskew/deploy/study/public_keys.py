"""The public keys of a study's members. A site trusts only the copy in its own kit."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import tomli_w

from unskew.config.layers import read_toml
from unskew.deploy.study.keys import PrivateKey, PublicKey, parse_public_key, public_text
from unskew.errors import InputError
from unskew.runs.storage import damaged, write_text
from unskew.text import short_hash

COORDINATOR = ""
"""Its name among the members, which no site can have."""


@dataclass(frozen=True)
class PublicKeys:
    path: Path
    coordinator: str
    sites: dict[str, str]

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.is_file():
            raise InputError(
                f"{path} is missing. The coordinator writes it with `unskew deploy keys "
                "fingerprint FOLDER`, and every kit needs a copy."
            )
        match read_toml(path):
            case {"coordinator": str(coordinator), "sites": dict(sites)}:
                return cls(path, coordinator, {name: str(sites[name]) for name in sorted(sites)})
        raise damaged(path, "it names no keys")

    def write(self, path: Path) -> None:
        write_text(path, tomli_w.dumps({"coordinator": self.coordinator, "sites": self.sites}))

    @property
    def study(self) -> str:
        """It outlasts any change of the sites."""
        return short_hash(self.coordinator)

    @property
    def fingerprint(self) -> str:
        return short_hash([self.coordinator, self.sites])

    def key_of(self, member: str) -> PublicKey:
        return parse_public_key(self.sites[member] if member else self.coordinator, self.path)

    def check_member(self, name: str, key: PrivateKey) -> None:
        if self.sites.get(name) != public_text(key.public_key()):
            raise InputError(
                f"{self.path} does not list this key for {name!r}. Pass the right --key, or ask "
                "the coordinator for the current file."
            )
