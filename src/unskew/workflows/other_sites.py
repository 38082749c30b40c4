"""The other sites' sums, for a site that joins a finished run.

They must not hold the site's own examples. Those would no longer be held out when it chooses and
calibrates its model, which would then be surer than it is right.
"""

from dataclasses import replace

import numpy as np

from unskew.data import Federation
from unskew.data.scaling import in_form
from unskew.data.splits import NUMBERED_ALIKE
from unskew.inputs import InputSpec
from unskew.names import key_of, warn
from unskew.runs.features_file import has_features, read_features
from unskew.runs.folder import RunFolder
from unskew.runs.run_config import InitialModel
from unskew.runs.storage import read_tensors
from unskew.runs.trained import StoredRun
from unskew.tensors import Tensors
from unskew.workflows import leaks
from unskew.workflows.disclosure import pooled_moments, simulated_floor

MOST_IN_SUMS = 0.05
"""Of a site's examples. So few cannot sway its choice."""


def server_state(origin: StoredRun) -> tuple[Tensors, Tensors]:
    """The shared weights, and any pooled sums."""
    folder = origin.folder
    has_pooled = origin.results.get("pooled")  # so that a lost file is noticed
    return read_tensors(folder.shared), read_tensors(folder.pooled) if has_pooled else {}


def state_without(
    site: Federation, origin: StoredRun, model: InitialModel
) -> tuple[Tensors, Tensors]:
    """Like `server_state`, for a federation of one site."""
    (client,), (shared, pooled) = site.clients, server_state(origin)
    is_at_hand = all(has_features(origin.folder.client(name)) for name in origin.clients)
    if is_at_hand and not origin.run_config.settings.epsilon:
        return shared, _exact_sums(site, origin, model, shared)
    if pooled and _is_in_sums(site, origin):
        warn(
            f"The sums of {origin.folder.path} already hold examples of {client}, which cannot be "
            "taken out, so its model does without them. With only new examples and a new --site, "
            f"it would have their help. {NUMBERED_ALIKE}"
        )
        return shared, {}
    return shared, pooled


def _exact_sums(
    site: Federation, origin: StoredRun, model: InitialModel, shared: Tensors
) -> Tensors:
    """Whoever has all the sites' private folders need not make do with the blurred ones."""
    (client,), ours = site.clients, leaks.Trained.by(site.clients)
    features, clients = model.method.task.input_shape[0], {}
    for name in origin.clients:
        other = read_features(origin.folder.client(name), features)
        is_ours = ours.includes(other.train)
        if is_ours.any() and key_of(name) != key_of(client):
            warn(
                f"{is_ours.sum()} examples of {name} are left out, because {client} has copies of "
                f"them or members of their groups. {NUMBERED_ALIKE}"
            )
        if not is_ours.all():
            clients[name] = replace(other, train=other.train.take(np.flatnonzero(~is_ours)))
    if not clients:
        return {}
    spec = InputSpec((features,), task=origin.spec.task)
    sites = in_form(Federation(clients, origin.classes, spec, ""), replace(origin.spec, beside=()))
    return pooled_moments(model, sites, simulated_floor(sites), shared)


def _is_in_sums(site: Federation, origin: StoredRun) -> bool:
    """A member that left no records is taken to bring the examples that it had."""
    ((client, data),), folder = site.clients.items(), origin.folder
    if origin.manifest["data"].get("adapted"):  # which adds nothing to the sums
        folder = RunFolder(folder.read_config()["init"])
    trained = leaks.trained_on(folder, site)
    unrecorded = (key_of(name) for name, keys in trained.keys.items() if not keys)
    return key_of(client) in unrecorded or trained.includes(data.train).mean() > MOST_IN_SUMS
