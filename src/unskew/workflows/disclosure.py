"""What would leave the sites of a simulation, if they were real."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from tempfile import TemporaryDirectory

from unskew.data import Federation
from unskew.data.floors import rare_classes, thinned
from unskew.engine.client.runtime import ClientRuntime
from unskew.engine.messages import Reply, Request
from unskew.engine.stages.exchange import ExchangeStage, updates_in
from unskew.errors import UnskewWarning
from unskew.methods.closed_form import gathers_moments
from unskew.methods.exchange import POOLED
from unskew.privacy.floor import FEWEST_PATIENTS, Floor
from unskew.randomness import generator
from unskew.runs.folder import RunFolder
from unskew.runs.run_config import InitialModel
from unskew.tasks import TASKS
from unskew.tensors import Tensors, prefixed, section

USUAL_FLOOR = Floor(FEWEST_PATIENTS)


def simulated_floor(federation: Federation) -> Floor:
    """Sites share all exactly, but for a class whose few patients the shared model would show."""
    trains, task = (c.train for c in federation.clients.values()), TASKS[federation.spec.task]
    return Floor(hidden=tuple(rare_classes(trains, task, len(federation.classes), FEWEST_PATIENTS)))


def sent_moments(
    model: InitialModel, federation: Federation, floor: Floor, shared: Tensors | None = None
) -> Iterator[tuple[ExchangeStage, list[Reply]]]:
    """Each stage that gathers moments, with the sites' replies at the `shared` weights."""
    settings = model.method.task.settings
    if model.method.final_head:  # which needs no GPU
        settings = settings.model_copy(update={"device": "cpu"})
    with TemporaryDirectory() as folder:
        runtime = ClientRuntime(model, federation, settings, RunFolder(folder), floor)
        weights = shared or runtime.stages.start().shared
        for stage in (*runtime.stages.opening, *runtime.stages.closing):
            if gathers_moments(stage.exchange):
                requests = [
                    Request(name, stage.name, tensors=weights) for name in federation.clients
                ]
                yield stage, stage.reply(runtime, requests)


def public_moments(model: InitialModel, federation: Federation, shared: Tensors) -> Tensors:
    """The run's scale and shared model are exact, so these must differ from them by many."""
    clients = {
        name: replace(client, train=thinned(client.train, FEWEST_PATIENTS))
        for name, client in federation.clients.items()
    }
    if not (clients := {name: each for name, each in clients.items() if len(each.train)}):
        return {}
    with warnings.catch_warnings(action="ignore", category=UnskewWarning):  # of no model's making
        return pooled_moments(model, replace(federation, clients=clients), USUAL_FLOOR, shared)


def pooled_moments(
    model: InitialModel, federation: Federation, floor: Floor, shared: Tensors
) -> Tensors:
    """What the server would keep for sites that join later."""
    state = shared
    for stage, replies in sent_moments(model, federation, floor, shared):
        state = stage.merge(state, updates_in(replies), generator(0))
    return prefixed(section(state, POOLED), POOLED)
