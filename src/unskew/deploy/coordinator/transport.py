"""Asking several sites at once, and going on without those that do not answer."""

import time
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from unskew.deploy.protocol.wire import Packet, ProtocolError, quoted

T = TypeVar("T")
Dialogue = Generator[Packet, Packet, T]
"""Yields packets for one site, is sent its answers, and raises ProtocolError at a bad one."""


class Transport(Protocol):
    """A way to the sites, by name."""

    def members(self) -> set[str]:
        """The sites whose keys are not revoked."""

    def online(self) -> set[str]: ...

    def send(self, site: str, content: bytes, seconds: float) -> str:
        """Returns a ticket. The message lapses after so many seconds."""

    def receive(self) -> dict[str, bytes | None]:
        """After a short wait, new answers by ticket. None says that a message was lost."""


@dataclass
class Responses(Generic[T]):
    answers: dict[str, T] = field(default_factory=dict)
    objections: dict[str, str] = field(default_factory=dict)
    """The sites that refused, or whose answer was rejected, and why."""
    absent: set[str] = field(default_factory=set)

    def excuses(self) -> list[str]:
        excuses = self.objections | dict.fromkeys(self.absent, "did not answer")
        return [f"Site {site!r} {excuse}." for site, excuse in sorted(excuses.items())]


def send_and_receive(
    transport: Transport,
    dialogues: Mapping[str, Dialogue[T]],
    needed: int,
    timeout: float,
    gone: frozenset[str] = frozenset(),
) -> Responses[T]:
    """Wait for every site until the timeout, or until `needed` answers are out of reach.

    Once enough have answered, sites that are `gone` and still offline are not waited for.
    """
    responses: Responses[T] = Responses()
    deadline = time.monotonic() + timeout
    asking = {site: next(dialogue) for site, dialogue in dialogues.items()}
    tickets: dict[str, str] = {}
    while (left := deadline - time.monotonic()) > 0:
        for site in asking.keys() - transport.members():
            responses.objections[site] = "was revoked"
            del asking[site]
        online = transport.online()
        enough = len(responses.answers) >= needed and asking.keys() <= gone - online
        if not asking or enough or len(responses.answers) + len(asking) < needed:
            break
        for site in sorted((asking.keys() & online) - set(tickets.values())):
            tickets[transport.send(site, asking[site].encode(), left)] = site
        for ticket, content in transport.receive().items():
            sender = tickets.pop(ticket, None)  # None for an answer to an earlier call
            if sender is None or sender not in asking or content is None:
                continue
            try:
                answer = Packet.decode(content)
                if answer.kind == "objection":
                    responses.objections[sender] = f"refused: {quoted(answer.body.get('reason'))}"
                    del asking[sender]
                elif answer.kind != asking[sender].kind:
                    raise ProtocolError("it answers another question")
                else:
                    asking[sender] = dialogues[sender].send(answer)
            except StopIteration as end:
                responses.answers[sender] = end.value
                del asking[sender]
            except ProtocolError as error:
                responses.objections[sender] = f"sent a reply that was rejected: {error}"
                del asking[sender]
    if len(responses.answers) + len(asking) >= needed:  # else they were not given their time
        responses.absent = set(asking)
    return responses
