"""The stages' executor for real sites."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from unskew.deploy.coordinator.reply_checks import checked_reply
from unskew.deploy.coordinator.transport import Dialogue, Responses, Transport, send_and_receive
from unskew.deploy.protocol.packets import Joined, Work
from unskew.deploy.protocol.reply_schema import ReplySchema
from unskew.deploy.protocol.wire import Packet, ProtocolError
from unskew.engine.messages import FINISH, Reply, Request
from unskew.errors import UnskewError
from unskew.progress import log
from unskew.text import some


@dataclass(frozen=True)
class Quorum:
    sites: int
    """The fewest sites that a round goes on with."""
    timeout: float
    """Seconds to wait for the others."""


class RemoteSites:
    """A site joins when it is first asked for work, so a run need not wait for an absent one."""

    def __init__(
        self,
        transport: Transport,
        run: str,
        invitations: Mapping[str, Packet],
        schema: ReplySchema,
        quorum: Quorum,
        incidents: Path,
        gone: frozenset[str],
        keys: str | None = None,
    ) -> None:
        self.transport, self.run, self.invitations = transport, run, invitations
        self.schema, self.quorum, self.incidents = schema, quorum, incidents
        self._gone, self.keys = gone, keys
        self._examples: dict[str, int] = {}

    def exchange(self, requests: Sequence[Request]) -> list[Reply]:
        spare = len(self.invitations) - self.quorum.sites
        # Only the sites that personalised are asked to finish, so some may be missing already.
        needed = self.quorum.sites if requests[0].stage == FINISH else len(requests) - spare
        dialogues = {request.client: self._dialogue(request) for request in requests}
        responses = send_and_receive(
            self.transport, dialogues, needed, self.quorum.timeout, self._gone
        )
        self._gone = self._gone - dialogues.keys() | responses.absent
        self._note(responses, requests[0].round)
        if revoked := sorted(self.invitations.keys() - self.transport.members()):
            raise UnskewError(
                f"{some(revoked)} was revoked, and its part cannot be taken out of this run. "
                "Repeat this command to start again, and the sites theirs with the new keys.toml."
            )
        if len(responses.answers) < needed:
            raise UnskewError(
                f"Fewer than {needed} sites can go on. {' '.join(responses.excuses())} "
                "The checkpoint is kept: repeat this command to resume, if need be with a lower "
                "--quorum."
            )
        return list(responses.answers.values())

    def _dialogue(self, request: Request) -> Dialogue[Reply]:
        site = request.client
        if site not in self._examples:
            self._examples[site] = Joined.of((yield self.invitations[site]).body).examples
            if self.quorum.timeout < math.inf:  # over files, each start repeats this
                log.info("Site %r joined with %d training examples.", site, self._examples[site])
        packet = yield work_packet(self.run, request)
        if packet.body.get("keys", self.keys) != self.keys:
            raise ProtocolError("its keys.toml is not the coordinator's, so no mask would cancel")
        return checked_reply(packet, request, self.run, self._examples[site], self.schema)

    def _note(self, responses: Responses[Reply], round: int) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        for excuse in responses.excuses():
            log.warning("%s", excuse)
            with self.incidents.open("a") as file:
                file.write(json.dumps({"time": now, "round": round, "event": excuse}) + "\n")


def work_packet(run: str, request: Request) -> Packet:
    work = Work(
        run=run,
        task=request.stage,
        round=request.round,
        version=request.version,
        keep=request.keep,
        validates=request.validate,
        candidate=request.candidate,
    )
    return Packet("work", work.model_dump(), request.tensors)
