"""The coordinator's side. Each start repeats its requests, and finds the answers by their hash."""

import json
import os
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from unskew.deploy.files import POLL_SECONDS, Awaiting
from unskew.deploy.files.correspondence import Correspondence, run_id, ticket_of
from unskew.deploy.files.messages import Mailbox, Message
from unskew.deploy.protocol.packets import Terms
from unskew.deploy.protocol.wire import Packet, ProtocolError, as_bytes, as_tensor
from unskew.errors import InputError
from unskew.progress import log
from unskew.runs.folder import safe_name
from unskew.runs.storage import read_json, write_bytes, write_json, write_text
from unskew.text import some

_CLOSED = Packet("close").encode()


class CoordinatorTransport:
    def __init__(
        self,
        mailbox: Mailbox,
        records: Path,
        wait: float,
        checks: Sequence[Callable[[], None]] = (),
    ) -> None:
        """It watches the mailbox for `wait` seconds each time, unless one of `checks` raises."""
        self.checks = checks
        self.mailbox, self.records, self.wait = mailbox, records, wait
        self._run, self._asked = "", dict[str, tuple[str, bytes, Packet]]()

    def new_run(self, out: Path, terms: Terms) -> str:
        """The first that has not begun, and that was not meant for another run folder."""
        number, place = 0, os.path.relpath(out.resolve(), self.records.resolve())
        while True:
            folder = self.records / run_id(self.mailbox.public_keys, terms, number)
            if not (claim := folder / "out.json").exists():
                write_json(claim, ascii(place))
            if read_json(claim) == ascii(place) and not (folder / "begun").exists():
                return folder.name
            number += 1

    def members(self) -> set[str]:
        return set(self.mailbox.public_keys.sites)

    online = members

    def send(self, site: str, content: bytes, seconds: float) -> str:
        packet = Packet.decode(content)
        self._run = packet.body["run"]
        if packet.kind == "join":
            write_text(self.records / self._run / "begun", "")
        ticket = json.dumps([site, ticket_of(content)])
        self._asked[ticket] = site, content, packet
        return ticket

    def receive(self) -> dict[str, bytes | None]:
        deadline, awaited = time.monotonic() + self.wait, None
        while True:
            self._read_mailbox()
            found = {
                t: answer for t, asked in self._asked.items() if (answer := self._find(*asked))
            }
            if found:
                self._asked = {t: asked for t, asked in self._asked.items() if t not in found}
                return dict(found)
            if awaited is None:
                awaited = self._ask()
                if self.wait:
                    log.info("%s", awaited)
            if time.monotonic() >= deadline:
                raise Awaiting(awaited)
            for check in self.checks:
                check()
            time.sleep(POLL_SECONDS)

    def conclude(self, run: str) -> None:
        """Post the farewells, and delete the sites' answers, which the run no longer needs."""
        self._run = run
        for site in sorted(self.members()):
            messages = self._with(site)
            if (last := messages.written()) and last.body["closes"]:
                log.info("Send %s to %s, which needs no answer.", messages.post(self.mailbox), site)
            shutil.rmtree(messages.folder / "answers", ignore_errors=True)

    def _with(self, site: str) -> Correspondence:
        return Correspondence(self.records / self._run / f"site-{safe_name(site)}", self._run, site)

    def _find(self, site: str, request: bytes, packet: Packet) -> bytes | None:
        messages = self._with(site)
        if packet.kind == "close":
            last = messages.received()
            if not (last and last.body.get("finished")):
                self._write(messages, request, closes=True)
            return _CLOSED
        path = messages.folder / "answers" / ticket_of(request)
        return path.read_bytes() if path.exists() else None

    def _ask(self) -> str:
        sites = []
        for site, request, packet in self._asked.values():
            self._write(messages := self._with(site), request, closes=False)
            messages.post(self.mailbox)
            self._prune(messages.folder, packet.body.get("round", 0))
            sites.append(site)
        return (
            f"Waiting for {some(sorted(sites), 20)}. Send each its to-NAME{self.mailbox.suffix} "
            f"from {self.mailbox.folder}, and put the files that come back there."
        )

    def _write(self, messages: Correspondence, request: bytes, closes: bool) -> None:
        last = messages.written()
        if not last or as_bytes(last.tensors["request"]) != request:
            messages.write({"closes": closes}, {"request": as_tensor(request)})
            self.mailbox.has_news = True

    def _prune(self, folder: Path, round: int) -> None:
        """A checkpoint has passed the earlier rounds. Round 0 is asked again at each start."""
        for path in folder.glob("answers/*.round"):
            if 0 < read_json(path) < round - 1:
                path.with_suffix("").unlink(missing_ok=True)
                path.unlink()

    def _read_mailbox(self) -> None:
        for message in self.mailbox.new_messages():
            try:
                if message.envelope.run != self._run:
                    raise ProtocolError(
                        "it belongs to another run, or to other settings or another version"
                    )
                if (messages := self._with(message.envelope.sender)).is_new(message):
                    self._file(messages.folder / "answers", message)
                    message.content.tensors.clear()
                    messages.receive(message)
                    log.info("Read %s.", message.path)
                    self.mailbox.has_news = True
            except ProtocolError as error:
                self.mailbox.refuse(message.path, error)

    def _file(self, folder: Path, message: Message) -> None:
        has_begun = (self.records / self._run / "begun").exists()
        for name, tensor in message.content.tensors.items():
            if len(name) != 64 or name.strip("0123456789abcdef"):
                raise ProtocolError("it answers no request")
            path, answer = folder / name, as_bytes(tensor)
            packet = Packet.decode(answer)
            if has_begun and path.exists() and path.read_bytes() != answer:
                raise InputError(
                    f"{message.path} changes an answer that this run has used. Remove the file, or "
                    "start a new run with another --out."
                )
            round = packet.body.get("round")
            write_json(path.with_suffix(".round"), round if isinstance(round, int) else 0)
            write_bytes(path, answer)
