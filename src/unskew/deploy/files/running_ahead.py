"""A site runs the stages of the closed form for itself, as far as they need no other site.

That saves a trip for each. The coordinator runs the same stages, and finds the answers by the hash
of their requests. So it asks again only if the sites turn out to differ, as in their classes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from unskew.deploy.coordinator.remote import work_packet
from unskew.deploy.protocol.invitation import hello, invitation, is_public
from unskew.deploy.protocol.packets import Answer, Close, Work
from unskew.deploy.protocol.wire import Packet
from unskew.deploy.site.site import Site
from unskew.engine.messages import PERSONALISE, Reply, Request
from unskew.engine.server import Server
from unskew.engine.stages import Stages
from unskew.engine.stages.stage import State
from unskew.methods.exchange import nothing
from unskew.runs.checkpoint import ServerState
from unskew.tensors import weights_in, weights_of

Ask = Callable[[Packet], Packet]


def answer_ahead(
    site: Site, run: str, sites: list[str], request: Packet | None, ask: Ask
) -> Packet | None:
    """Answer `request` and what must follow it. Returns the farewell, if the run is then over."""
    request = request or hello(run, site.terms, site.keys)
    ask(request)
    method = site.preview.stages.method
    if not method.final_head and method.unwrapped is method:
        return None
    if request.kind == "hello":
        if not (request := _own_invitation(site, run, sites)):
            return None
        ask(request)
    stages, server = site.schema.stages, Server([site.name], _Itself(site, run, ask), site.folder)
    if stages.rounds:
        _around_rounds(stages, server, request)
        return None
    state, rest = stages.start(), stages.order
    if request.kind == "work":
        if Work.of(request.body).task != (solving := stages.opening[-1]).name:
            return None
        # Its request holds the server's last state.
        state, rest = State(ServerState(0, request.tensors, {})), rest[rest.index(solving) + 1 :]
    for stage in rest:
        if stage.gathers:
            server.ask(stage.requests(state, server.clients))
            return None
        state = stage.run(server, state)
    facts = stages.outcome(server, state).facts
    close = Close(run=run, history=[], facts=facts, choice=facts["choice"])
    return Packet("close", close.model_dump())


def _around_rounds(stages: Stages, server: Server, request: Packet) -> None:
    """What a site measures as it joins, and the validation of the heads that it has just solved."""
    (site,) = server.clients
    if request.kind == "join":
        for stage in stages.opening:
            if stage is stages.opening[0] or stage.exchange.send is nothing:
                server.ask(stage.requests(stages.start(), [site]))
    elif request.kind == "work" and stages.closing:
        work, weights = Work.of(request.body), weights_in(request.tensors)
        if work.task == stages.closing[-1].name:
            server.ask([Request(site, PERSONALISE, work.round, work.version, tensors=weights)])


def _own_invitation(site: Site, run: str, sites: list[str]) -> Packet | None:
    """None if it takes the other sites' sums or keys, or weights that only the coordinator has."""
    spec, classes = site.data.spec, site.classes or site.data.classes
    if (
        site.preview.agrees_on_scale
        or site.masks
        or not (spec.input.is_features or is_public(site.run_config.settings))
    ):
        return None
    model = site.run_config.build(spec, len(classes), load_weights=True)
    trunk = None if model.trunk is None else weights_of(model.trunk)
    return invitation(run, site.terms, spec, classes, sites, weights_of(model.network), trunk)


@dataclass(frozen=True)
class _Itself:
    """An executor whose replies are just those that leave the site."""

    site: Site
    run: str
    ask: Ask

    def exchange(self, requests: Sequence[Request]) -> list[Reply]:
        (request,) = requests
        packet = self.ask(work_packet(self.run, request))
        answer = Answer.of(packet.body)
        return [
            Reply(
                request.client,
                answer.examples,
                answer.version,
                answer.values.given(),
                packet.tensors,
            )
        ]
