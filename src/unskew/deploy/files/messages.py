"""One file between a site and the coordinator, signed and encrypted.

unskew letter 1
the envelope, as one line of JSON
the sender's ECDSA signature of all the rest, as one line of hex
the content, sealed for the recipient by HPKE (RFC 9180)
"""

import hashlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import hashes, hpke
from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import Field, StrictInt, ValidationError

from unskew.deploy.protocol.wire import Packet, ProtocolError, Schema, quoted
from unskew.deploy.study.keys import PrivateKey
from unskew.deploy.study.public_keys import COORDINATOR, PublicKeys
from unskew.errors import InputError, UnskewWarning
from unskew.runs.folder import safe_name
from unskew.runs.storage import write_bytes

MAGIC = b"unskew letter 1\n"
MOST_BYTES = 1 << 30
LONGEST_LINE = 4096

_SUITE = hpke.Suite(hpke.KEM.P384, hpke.KDF.HKDF_SHA384, hpke.AEAD.AES_256_GCM)
_OVERHEAD = 97 + 16
"""HPKE's encapsulated key and its tag."""
_ECDSA = ec.ECDSA(hashes.SHA384())


class Envelope(Schema):
    """It can be read by anyone who carries the file."""

    study: str
    run: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    sender: str
    recipient: str
    serial: Annotated[StrictInt, Field(ge=0)]
    """It rises with each new message from this sender to this recipient in this run."""
    size: Annotated[StrictInt, Field(ge=0)]


@dataclass(frozen=True)
class Message:
    path: Path
    envelope: Envelope
    content: Packet


@dataclass
class Mailbox:
    """A folder of messages, as one member sees it. Nothing in it is ever deleted."""

    folder: Path
    member: str
    key: PrivateKey
    public_keys: PublicKeys
    suffix: str = ".unskew"
    kept: Callable[[str, Callable[[], bytes]], bytes] = lambda _, write: write()
    """From a letter's hash and a function that writes its file to that file. A site keeps it."""
    refusals: list[str] = field(default_factory=list)
    has_news: bool = False
    """Whether some message has been accepted or newly written."""
    _seen: set[tuple[Path, int, int]] = field(default_factory=set)

    def path_for(self, sender: str, recipient: str) -> Path:
        name = f"from-{safe_name(sender)}" if sender else f"to-{safe_name(recipient)}"
        return self.folder / f"{name}{self.suffix}"

    def post(self, recipient: str, run: str, serial: int, content: bytes) -> Path:
        if len(content) > MOST_BYTES - 3 * LONGEST_LINE:
            raise InputError("A file may hold 1 GiB. Use a smaller model, or --transport flower.")
        addressed = {"sender": self.member, "recipient": recipient, "run": run, "serial": serial}
        envelope = Envelope.of(addressed | {"study": self.public_keys.study, "size": len(content)})
        head = MAGIC + envelope.model_dump_json().encode() + b"\n"

        def write() -> bytes:
            sealed = _SUITE.encrypt(content, self.public_keys.key_of(recipient), head)
            return head + self.key.sign(head + sealed, _ECDSA).hex().encode() + b"\n" + sealed

        path = self.path_for(self.member, recipient)
        if path.exists() and not self._is_ours(path):
            raise InputError(
                f"{path} is in the way, and is no file of this study. Move it, or give each study "
                "its own --mailbox."
            )
        letter = hashlib.sha256(self.public_keys.fingerprint.encode() + head + content)
        write_bytes(path, self.kept(letter.hexdigest(), write))
        # If a damaged message lay there, that is now put right.
        self.refusals[:] = [each for each in self.refusals if not each.startswith(f"{path} ")]
        return path

    def new_messages(self) -> list[Message]:
        """Those for this member, whatever the files are called, with the latest first."""
        return sorted(self._messages(), key=lambda message: -message.envelope.serial)

    def refuse(self, path: Path, reason: object) -> None:
        self.refusals.append(f"{path} is refused: {reason}.")
        warnings.warn(self.refusals[-1], UnskewWarning, stacklevel=1)

    def _is_ours(self, path: Path) -> bool:
        """A damaged message counts, so that repeating a command writes it again."""
        with path.open("rb") as file:
            magic, line = (file.readline(LONGEST_LINE) for _ in range(2))
        try:
            return Envelope.model_validate_json(line).study == self.public_keys.study
        except ValidationError:
            return MAGIC.startswith(magic)

    def _messages(self) -> Iterator[Message]:
        for path in sorted(filter(Path.is_file, self.folder.glob(f"[!.]*{self.suffix}"))):
            try:
                state = path, path.stat().st_mtime_ns, path.stat().st_size
                if state not in self._seen:
                    self._seen.add(state)
                    yield from filter(None, [self._open(path, state[2])])
            except OSError as error:
                self.refuse(path, error.strerror)
            except ProtocolError as error:
                self.refuse(path, error)

    def _open(self, path: Path, size: int) -> Message | None:
        """None for a message between other members. Nothing is decrypted before it is verified."""
        if size > MOST_BYTES:
            raise ProtocolError("it is larger than 1 GiB")
        with path.open("rb") as file:
            magic, line, signature = (file.readline(LONGEST_LINE) for _ in range(3))
            envelope = self._envelope(magic, line)
            if envelope.recipient != self.member:
                if path == self.path_for(COORDINATOR, self.member):
                    raise ProtocolError("it is addressed to another site")
                return None
            if lacking := envelope.size + _OVERHEAD - (size - file.tell()):
                raise ProtocolError("it is cut short" if lacking > 0 else "it is too long")
            sealed = file.read(envelope.size + _OVERHEAD)
        senders = [COORDINATOR] if self.member else self.public_keys.sites
        if envelope.sender not in senders:
            raise ProtocolError(f"{quoted(envelope.sender)!r} is no member, or has been revoked")
        try:
            sender = self.public_keys.key_of(envelope.sender)
            sender.verify(bytes.fromhex(signature.decode()), magic + line + sealed, _ECDSA)
        except (InvalidSignature, ValueError):
            raise ProtocolError("it was altered, or is signed with another key") from None
        try:
            content = _SUITE.decrypt(sealed, self.key, magic + line)
        except (InvalidTag, ValueError):
            raise ProtocolError("it is encrypted for another key") from None
        return Message(path, envelope, Packet.decode(content))

    def _envelope(self, magic: bytes, line: bytes) -> Envelope:
        if magic != MAGIC:
            raise ProtocolError("it is no message of this version of unskew, or it was altered")
        try:
            envelope = Envelope.model_validate_json(line)
        except ValidationError:
            raise ProtocolError("it is cut short, or it was altered") from None
        if envelope.study != self.public_keys.study:
            raise ProtocolError("it belongs to another study")
        return envelope
