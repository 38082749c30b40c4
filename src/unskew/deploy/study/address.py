"""A host and a port. Both end up in certificates and in nginx's settings, so they are checked."""

import ipaddress
import re
import socket
from dataclasses import dataclass
from typing import Self

from unskew.errors import InputError

LOOPBACK = "127.0.0.1"
_ADDRESS = re.compile(
    r"(?:\[(?P<v6>[0-9A-Fa-f:.]+)\]|(?P<host>[A-Za-z0-9][A-Za-z0-9.-]{0,252}))"
    r"(?::(?P<port>[0-9]{1,5}))?"
)


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int = 9443) -> Self:
        if match := _ADDRESS.fullmatch(text):
            address = cls(match["v6"] or match["host"], int(match["port"] or default_port))
            if 0 < address.port < 65536 and (address.ip or match["host"]):
                return address
        raise InputError(f"{text!r} is not an address. Use HOST:PORT, as in fl.example.org:9443.")

    @classmethod
    def free(cls) -> Self:
        with socket.create_server((LOOPBACK, 0)) as server:
            return cls(LOOPBACK, server.getsockname()[1])

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    @property
    def is_loopback(self) -> bool:
        return self.ip.is_loopback if self.ip else self.host == "localhost"

    def accepts(self) -> bool:
        try:
            socket.create_connection((self.host, self.port), timeout=5).close()
        except OSError:
            return False
        return True

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
