"""A run of the closed form, made again as if one site had never joined."""

import os
from dataclasses import replace
from typing import Any

import numpy as np

from unskew.config.settings import Settings
from unskew.data import Client, Examples, Federation
from unskew.data.fingerprint import fingerprint
from unskew.data.scaling import in_form, scaled_anew
from unskew.errors import InputError, explaining_failures
from unskew.evaluation.estimate import CROSS_VALIDATION
from unskew.inputs import InputSpec
from unskew.methods import METHODS
from unskew.runs.answers_file import copy_familiarity
from unskew.runs.features_file import has_features, read_features
from unskew.runs.folder import RunFolder
from unskew.runs.trained import RunOrPath, StoredRun, open_run
from unskew.tasks import TASKS
from unskew.text import some, suggest
from unskew.workflows import leaks
from unskew.workflows.lifecycle import restore_initial_model, start_run
from unskew.workflows.run import Run
from unskew.workflows.train import leave_report, simulate_run


@explaining_failures()
def forget(
    run: RunOrPath,
    *,
    client: str,
    out: str | os.PathLike[str],
    overwrite: bool = False,
    backbone: Any = None,
) -> Run:
    """Make the run that `dfl-linear` would have given without `client`.

    The other sites' models and the shared one are solved again, from the features in their
    private folders. No data is read, so the site's may be gone already. The new folder holds
    nothing of that site, not even its name or a class that it alone had.

    Args:
        run: A finished run of `dfl-linear`, or its folder. It is not changed.
        client: The site to leave out.
        out: The run folder to make.
        overwrite: Replace a run that is already in `out`.
        backbone: Your own backbone, if the run used one.

    Returns:
        The new run.

    Raises:
        InputError: The run trained weights, which cannot forget, or it lacks the other sites'
            private folders.
    """
    origin, folder = open_run(run, backbone=backbone), RunFolder(out)
    if folder.path.resolve().is_relative_to(origin.folder.path.resolve()):
        raise InputError(f"Forgetting leaves {origin.folder.path} as it is. Choose another --out.")
    folder.check_vacant(overwrite)
    if origin.spec.beside:
        raise InputError(
            f"{origin.folder.path} has columns beside its inputs, whose scale rests on every site. "
            f"Train again without {client}."
        )
    federation = _without(origin, client)
    hold_out = tuple(name for name in origin.run_config.settings.hold_out if name != client)
    run_config = origin.run_config.with_settings(hold_out=hold_out, init=None, device="cpu")
    run_config = run_config.with_settings(**_for_classes(run_config.settings, federation.classes))
    members = {name: each for name, each in federation.clients.items() if name not in hold_out}
    spec = replace(origin.spec, scales=tuple(s for s in origin.spec.scales if s[0] != client))
    spec = replace(federation.spec if spec.table else spec, target=federation.spec.target)
    data = origin.manifest["data"] | {"fingerprint": federation.fingerprint, "skipped": 0}

    with folder.locked():
        folder.check_vacant(overwrite)
        with folder.replaced() as draft:
            classes, trunk = federation.classes, origin.folder.trunk
            start_run(draft, run_config, spec, classes, list(members), data, trunk)
            leaks.record(draft, members)
            initial_model = restore_initial_model(draft, run_config)
            simulate_run(draft, run_config.settings, initial_model, federation, federation)
            if initial_model.embedder is not None:  # it describes the images, which are not here
                for name in members:
                    copy_familiarity(origin.folder.client(name), draft.client(name))
        if run_config.settings.diagnostics:
            leave_report(folder.path)
    return Run(out, *run_config.own_code())


def _for_classes(settings: Settings, classes: tuple[str, ...]) -> dict[str, Any]:
    """The settings that name classes, less any class that is gone."""
    tables = {key: getattr(settings, key) for key in ("sensitivity", "class_weights")}
    return {
        key: {name: table[name] for name in table if name in classes}
        for key, table in tables.items()
        if isinstance(table, dict)
    }


def _without(origin: StoredRun, client: str) -> Federation:
    """The other sites' features, over the classes that they have."""
    names = sorted([*origin.clients, *origin.results["held_out"]])
    if client not in names:
        raise InputError(
            f"{origin.folder.path} has no site {client!r}.{suggest(client, names)} "
            f"It has {some(names)}."
        )
    features = _check_forgets(origin, client)
    folders = {name: origin.folder.client(name) for name in names if name != client}
    if lacking := [name for name, folder in folders.items() if not has_features(folder)]:
        raise InputError(
            f"The models must be solved again, but this copy of the run lacks the private folders "
            f"of {some(lacking)}. Use the whole folder, or train again without {client}."
        )
    clients = {name: read_features(folder, features) for name, folder in folders.items()}
    parts = [examples for each in clients.values() for examples in each.splits().values()]
    task, truth = origin.spec.task, np.concatenate([examples.truth for examples in parts])
    kept = np.flatnonzero(TASKS[task].marked(truth, len(origin.classes)).any(0))

    def renumbered(examples: Examples) -> Examples:
        if not TASKS[task].has_classes:
            return examples
        if examples.targets is not None:
            return replace(examples, targets=examples.truth[:, kept])
        return replace(examples, labels=kept.searchsorted(examples.labels))

    clients = {name: Client(*map(renumbered, c.splits().values())) for name, c in clients.items()}
    classes, spec = (
        tuple(origin.classes[label] for label in kept),
        InputSpec((features,), task=task, dictionary=origin.spec.dictionary),
    )
    identity = fingerprint(clients, classes, spec, lambda _, e: ascii(e.identities).encode())
    estimates = {name: s.get("estimate") or {} for name, s in origin.results["clients"].items()}
    ours = frozenset(name for name in estimates if estimates[name].get("by") == CROSS_VALIDATION)
    rest = Federation(clients, classes, spec, identity, split_at_random=ours)
    return in_form(rest, origin.spec) if origin.spec.is_declared else scaled_anew(rest)


def _check_forgets(origin: StoredRun, client: str) -> int:
    """Returns the number of features."""
    path, data, name = origin.folder.path, origin.manifest["data"], origin.results["method"]
    method = None
    if name in METHODS and METHODS[name].freezes:
        method = origin.run_config.build(origin.spec, len(origin.classes)).method
    if not (method and method.final_head):
        raise InputError(
            f"{path} was trained in rounds of {name}. Every round mixed the data of {client} into "
            f"the weights that the others went on from, so it cannot be taken out. Train again "
            f"without {client}. Only dfl-linear on a frozen backbone or on vectors can forget."
        )
    if "deployment" in data:
        raise InputError(
            f"{path} is a run at real sites, and each must solve for its model again. Remove "
            f"{client} with `unskew deploy keys revoke`, and start a new run."
        )
    if "unit" in data:
        raise InputError(f"{path} is private, and solving it again spends more. Train again.")
    if "adapted" in data:
        raise InputError(
            f"{path} holds only the sums of the run that it was adapted from. Forget a site "
            "there, and adapt again."
        )
    if origin.clients == (client,):
        raise InputError(f"{client} is the only site that {path} learned from. Delete the run.")
    return method.task.input_shape[0]
