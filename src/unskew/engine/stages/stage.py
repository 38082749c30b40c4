"""What a stage is: requests from the server, a reply at each site, and the state that follows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from unskew.engine.messages import Reply, Request
from unskew.engine.server import Server
from unskew.engine.stages.selection import Choice, choose
from unskew.methods.contract import Method
from unskew.runs.checkpoint import Record, ServerState
from unskew.runs.snapshots import START
from unskew.tensors import Tensors, weights_in

if TYPE_CHECKING:
    from unskew.engine.stages.exchange import ExchangeStage


@dataclass(frozen=True)
class State:
    """All that the server knows between two stages."""

    now: ServerState
    best: ServerState | None = None
    history: tuple[Record, ...] = ()
    styles: tuple[Tensors, ...] = ()
    final: Tensors = field(default_factory=dict)
    """What replaces the server's tensors in the shared model, and for sites that join later."""
    choice: Choice = field(default_factory=lambda: choose({}))
    scores: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By site, what validation chose for it, and after the test its scores too."""

    @property
    def shared(self) -> Tensors:
        return weights_in(self.now.server | self.final)


class ClientHalf(Protocol):
    """What a site can be asked to do."""

    def exchange(self, stage: "ExchangeStage", request: Request) -> Reply: ...
    def train(self, stage: "ExchangeStage", requests: Sequence[Request]) -> list[Reply]: ...
    def validate(self, request: Request) -> Reply: ...
    def personalise(self, requests: Sequence[Request]) -> list[Reply]: ...
    def test(self, request: Request) -> Reply: ...


class Stage:
    """The server and each site make the stages for themselves, so a request only names one."""

    name: str
    values: ClassVar[frozenset[str]] = frozenset()
    """What a reply always holds besides its tensors."""
    follows_rounds = False
    """Whether a site sees what the closing exchanges have added to its state."""
    trains = False
    gathers = False
    """Whether replies hold tensors, so that later requests depend on every site."""

    def __init__(self, method: Method, round: int) -> None:
        """`round` is the number of rounds that come before it."""
        self.method, self.settings, self.round = method, method.task.settings, round

    def run(self, server: Server, state: State) -> State:
        return self.update(state, server.ask(self.requests(state, server.clients)))

    def requests(self, state: State, clients: Sequence[str]) -> list[Request]:
        raise NotImplementedError

    def reply(self, client: ClientHalf, requests: Sequence[Request]) -> list[Reply]:
        raise NotImplementedError

    def update(self, state: State, replies: Sequence[Reply]) -> State:
        raise NotImplementedError

    def allows(self, request: Request) -> bool:
        """Whether it can make this request.

        Snapshots after the last round hold whole personal models, so only the test, which sends no
        tensor, may name them.
        """
        return request.version <= request.round == self.round

    def request(self, now: ServerState, client: str, tensors: Tensors) -> Request:
        return Request(
            client, self.name, self.round, now.versions.get(client, START), tensors=tensors
        )
