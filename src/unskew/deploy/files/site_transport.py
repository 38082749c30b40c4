"""A site's side: it reads the coordinator's latest message, and writes one of its own."""

import time
from dataclasses import dataclass
from pathlib import Path

from unskew.deploy.files import POLL_SECONDS, Awaiting
from unskew.deploy.files.correspondence import Correspondence, run_id, ticket_of
from unskew.deploy.files.messages import Mailbox, Message
from unskew.deploy.files.running_ahead import answer_ahead
from unskew.deploy.protocol.wire import Packet, ProtocolError, as_bytes, as_tensor
from unskew.deploy.site.preview import in_words
from unskew.deploy.site.site import Site
from unskew.deploy.study.public_keys import COORDINATOR
from unskew.errors import InputError
from unskew.progress import log
from unskew.runs.storage import read_json, write_json
from unskew.text import short_hash

MOST_RUNS = 1000


@dataclass(frozen=True)
class SiteTransport:
    site: Site
    mailbox: Mailbox
    records: Path
    overwrite: bool

    def take(self, wait: float) -> None:
        """Return once the site has its model. `wait` is in seconds, for each message."""
        deadline, posted = time.monotonic() + wait, None
        while True:
            messages = self._read_mailbox()
            basis = messages and self._basis(messages)
            is_stale = bool(messages and self._predates_upgrade(messages))
            if messages and basis != posted and not is_stale:
                self._answer(messages)
                deadline, posted = time.monotonic() + wait, basis
            if self.site.closed:
                return
            if time.monotonic() >= deadline:
                expected = self.mailbox.path_for(COORDINATOR, self.site.name)
                why = " It must upgrade too, and then repeat its command." * is_stale
                raise Awaiting(f"Waiting for the coordinator's next file, {expected}.{why}")
            time.sleep(POLL_SECONDS)

    def _with(self, run: str) -> Correspondence:
        return Correspondence(self.records / run, run, COORDINATOR)

    @property
    def _current(self) -> Path:
        """Names the run that this run folder was last used for, even before the site joined it.

        It lies in that folder, so that the folder and the kit can be moved.
        """
        return self.site.home.path / ".awaited-run.json"

    def _has_joined(self, run: str) -> bool:
        return (self.records / run / "joined").exists()

    def _read_mailbox(self) -> Correspondence | None:
        """None while the site knows of no run that it could answer for."""
        site, first = self.site, run_id(self.mailbox.public_keys, self.site.terms, 0)
        recorded = read_json(self._current) if self._current.exists() else None
        if recorded and not self._with(recorded).folder.exists():
            recorded = None  # it was another kit's
        run = recorded or site.run
        if run and self._has_joined(run) and not site.folder.started:
            run = None  # its state is gone
        # A site that joins late never sees the first run under its terms.
        ours = {
            run_id(self.mailbox.public_keys, site.terms, n)
            for n in range(MOST_RUNS * self.overwrite)
        }
        is_fresh = self.overwrite and not self._with(first).folder.exists() and run not in ours
        if is_fresh or not (run or self._has_joined(first)):
            run = first
        for message in self.mailbox.new_messages():
            try:
                run = self._accept(message, run, is_known=bool(recorded))
            except ProtocolError as error:
                self.mailbox.refuse(message.path, error)
        if run and run != recorded:
            write_json(self._current, run)
        return self._with(run) if run else None

    def _accept(self, message: Message, run: str | None, is_known: bool) -> str:
        """`is_known` says whether `run` is on record, and so later than all others seen here."""
        messages = self._with(message.envelope.run)
        if "request" not in message.content.tensors:
            raise ProtocolError("it holds no request")
        if messages.run != run and is_known and messages.folder.exists():
            raise ProtocolError("it is a replay from an earlier run")
        if messages.run != run and self._has_joined(messages.run):
            raise ProtocolError(
                "this site joined its run in another folder; if that was moved, pass it as --out"
            )
        if messages.run != run and self.site.run and not self.overwrite:
            raise ProtocolError(
                "it belongs to another run; for that, pass --overwrite or a new --out"
            )
        if messages.is_new(message):
            messages.receive(message)
            self.mailbox.has_news = True
        return messages.run

    def _predates_upgrade(self, messages: Correspondence) -> bool:
        """An upgraded coordinator may ask otherwise, and a site that has finished cannot answer."""
        asked = messages.received()
        if not (asked and self.site.run == messages.run and self.site.joined_before_upgrade):
            return False
        return _request_in(asked).kind == "work"

    def _basis(self, messages: Correspondence) -> str:
        """All that a message follows from. While that stays the same, the message is reused."""
        site, asked = self.site, messages.received()
        known = messages.run, asked and asked.body["serial"], self.mailbox.public_keys.fingerprint
        return short_hash([*known, site.data.fingerprint, site.consent, site.classes])

    def _answer(self, messages: Correspondence) -> None:
        last = messages.written()
        if not last or last.body["basis"] != self._basis(messages):
            self._write(messages)
            self.mailbox.has_news = True
            last = messages.written()
            assert last
        if self.site.run == messages.run:
            (messages.folder / "joined").touch()
        if farewell := last.body["farewell"]:
            self._ask(Packet("close", farewell).encode())
        if last.tensors:
            log.info("Send %s to the coordinator.", messages.post(self.mailbox))

    def _write(self, messages: Correspondence) -> None:
        answers: dict[str, bytes] = {}

        def ask(request: Packet) -> Packet:
            content = request.encode()
            answers[ticket_of(content)] = answer = self._ask(content)
            return Packet.decode(answer)

        asked, sites = messages.received(), list(self.mailbox.public_keys.sites)
        request, last = asked and _request_in(asked), messages.written()
        if request and request.kind == "close":
            farewell: Packet | None = request
        elif request and request.kind == "join" and last and last.body["finished"]:
            # An upgraded coordinator invites again, and may not have read the last answers yet.
            answers |= {ticket: as_bytes(answer) for ticket, answer in last.tensors.items()}
            ask(request)
            farewell = Packet("close", last.body["farewell"])
        else:
            farewell = answer_ahead(self.site, messages.run, sites, request, ask)
        if answers:
            sent = map(Packet.decode, answers.values())
            for line in ["This site's file holds:", *in_words(self.site, sent)]:
                log.info("%s", line)
        body = {"basis": self._basis(messages), "farewell": farewell and farewell.body}
        messages.write(
            body | {"finished": bool(farewell)}, {t: as_tensor(a) for t, a in answers.items()}
        )

    def _ask(self, request: bytes) -> bytes:
        """An objection stays here, where it can be put right."""
        answer = self.site.answer(request)
        if (packet := Packet.decode(answer)).kind == "objection":
            raise self.site.refusal or InputError(
                f"This site wrote no file: {packet.body['reason']}."
            )
        return answer


def _request_in(message: Packet) -> Packet:
    try:
        return Packet.decode(as_bytes(message.tensors["request"]))
    except ProtocolError as error:
        raise InputError(f"The coordinator's file is refused: {error}.") from None
