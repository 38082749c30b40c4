"""What one side remembers of its messages to and from one other member, in one run."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unskew.deploy.files.messages import Mailbox, Message
from unskew.deploy.protocol.packets import Terms
from unskew.deploy.protocol.wire import Packet, ProtocolError
from unskew.deploy.study.public_keys import PublicKeys
from unskew.runs.storage import damaged, write_bytes
from unskew.text import short_hash


def run_id(public_keys: PublicKeys, terms: Terms, number: int) -> str:
    """A site can name the first run under its terms before it has heard from the coordinator."""
    return short_hash([public_keys.study, terms.model_dump(exclude={"site"}), number])


def ticket_of(request: bytes) -> str:
    return hashlib.sha256(request).hexdigest()


@dataclass(frozen=True)
class Correspondence:
    """`folder` is named after the run. Each of its two files is replaced in one step."""

    folder: Path
    run: str
    peer: str

    def is_new(self, message: Message) -> bool:
        """False for the message that was read last. Raises for one before it."""
        last, serial = self.received(), message.envelope.serial
        if last and serial < last.body["serial"]:
            raise ProtocolError("it is a replay, since a later file has been read")
        return not last or serial > last.body["serial"]

    def receive(self, message: Message) -> None:
        body = message.content.body | {"serial": message.envelope.serial}
        write_bytes(
            self.folder / "received", Packet("letter", body, message.content.tensors).encode()
        )

    def received(self) -> Packet | None:
        return self._read("received")

    def written(self) -> Packet | None:
        return self._read("written")

    def write(self, body: dict[str, Any], tensors: Any) -> None:
        last = self.written()
        serial = last.body["serial"] + 1 if last else 0
        write_bytes(
            self.folder / "written", Packet("letter", body | {"serial": serial}, tensors).encode()
        )

    def post(self, mailbox: Mailbox) -> Path:
        """The last message that was written. It is posted again at each start, in case of loss."""
        last = self.written()
        assert last
        return mailbox.post(self.peer, self.run, last.body["serial"], last.encode())

    def _read(self, name: str) -> Packet | None:
        path = self.folder / name
        try:
            return Packet.decode(path.read_bytes()) if path.exists() else None
        except ProtocolError as error:
            raise damaged(path, error) from None
