"""The requests that a site can foresee. Answering them unasked saves a trip for each.

The coordinator finds an answer by its request's hash, so a wrong guess only costs that trip.
"""

from collections.abc import Callable

from unskew.deploy.coordinator.remote import work_packet
from unskew.deploy.protocol.invitation import hello, invitation, is_public
from unskew.deploy.protocol.packets import Close, Work
from unskew.deploy.protocol.wire import Packet
from unskew.deploy.site.site import Site
from unskew.engine.messages import PERSONALISE, Request
from unskew.methods.dfl_linear import is_closed_form
from unskew.randomness import generator
from unskew.tensors import Tensors, weights_in, weights_of

Ask = Callable[[Packet], Packet]


def answer_ahead(
    site: Site, run: str, sites: list[str], request: Packet | None, ask: Ask
) -> Packet | None:
    """Answer `request` and what must follow it. Returns the farewell, if the run is then over."""
    request = request or hello(run, site.terms)
    ask(request)
    schedule, settings = site.preview.schedule, site.run_config.settings
    if not is_closed_form(schedule.method):
        return None
    if request.kind == "hello" and not site.preview.agrees_on_scale:
        spec, classes = site.data.spec, site.classes or site.data.classes
        if spec.is_image and not is_public(settings):
            return None
        model = site.run_config.build(spec, len(classes), load_weights=True)
        trunk = None if model.trunk is None else weights_of(model.trunk)
        request = invitation(
            run, site.terms, spec, classes, sites, weights_of(model.network), trunk
        )
        ask(request)
    if request.kind == "join":
        step, initial = site.schema.schedule.opening[0], site.schema.initial
        message = step.send(step.method.start(initial), site.name, generator(0))
        ask(request := work_packet(run, Request(site.name, step.name, tensors=message)))
    if request.kind == "work" and Work.of(request.body).task == schedule.opening[-1].name:
        return _finish(site, run, weights_in(request.tensors), ask)
    return None


def _finish(site: Site, run: str, shared: Tensors, ask: Ask) -> Packet:
    """A closed form has one candidate, which is -1 if no site at all has validated."""
    personalise = Request(site.name, PERSONALISE, tensors=shared)
    validation = ask(work_packet(run, personalise)).body["values"].get("validation")
    for candidate in [0] if validation else [-1, 0]:
        ask(work_packet(run, personalise.final(0, candidate, shared)))
    choice = {"personal_rounds": 0, "candidate": 0}
    facts = {"selected_round": 0, "choice": choice, "steps": 0, "seconds": 0, "megabytes": 0}
    facts |= {"validation": validation and validation["metric"][0]}
    facts |= {"validation_loss": validation and validation["loss"][0]}
    return Packet("close", Close(run=run, history=[], facts=facts, choice=choice).model_dump())
