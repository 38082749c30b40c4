"""For `assess`: masks have no closed form, so each split trains once together and once alone."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from unskew.data import Client, Federation
from unskew.engine.client.inputs import Hardware
from unskew.engine.client.masks import overlaps
from unskew.progress import log
from unskew.runs.folder import RunFolder
from unskew.runs.run_config import RunConfig
from unskew.runs.trained import StoredRun
from unskew.workflows.assess_splits import ALONE, JOINED, Predictions, split_anew
from unskew.workflows.choose_settings import choose_settings
from unskew.workflows.lifecycle import restore_initial_model, start_run
from unskew.workflows.train import simulate_run


def outline_splits(
    run_config: RunConfig, federation: Federation, as_read: Federation, splits: int
) -> dict[str, Predictions]:
    """`federation` holds the maps. Nothing is validated, so joining means the shared model."""
    found = {name: Predictions() for name in federation.clients}
    for done, shares in enumerate(split_anew(federation, run_config.settings, splits)):
        log.info("Training on split %d of %d, together and then alone", done + 1, splits)
        nothing = {name: each.train.take(slice(0)) for name, each in shares.items()}
        clients = {n: Client(each.train, nothing[n], nothing[n]) for n, each in shares.items()}
        for name, share in shares.items():
            found[name].truth.append(share.test.truth)
            found[name].groups.append(share.test_groups)
        for model, method in ((JOINED, "fedavg"), (ALONE, "local")):
            given = run_config.given | {"method": method, "diagnostics": False}
            chosen = choose_settings(given, as_read.spec, len(clients))
            with TemporaryDirectory() as place:
                run = _trained(chosen, replace(federation, clients=clients), as_read, Path(place))
                for name, share in shares.items():
                    hardware = Hardware.choose(chosen.settings.device)
                    network = run.network(name).to(hardware.device)
                    measured = overlaps(network, share.test, run.spec, run.classes, hardware)
                    found[name].outputs[model].append(measured.astype(np.float32))
    return found


def _trained(config: RunConfig, data: Federation, as_read: Federation, place: Path) -> StoredRun:
    with (folder := RunFolder(place / "run")).locked():
        start_run(folder, config, as_read.spec, data.classes, list(data.clients), {})
        simulate_run(folder, config.settings, restore_initial_model(folder, config), data, as_read)
    return StoredRun(folder.path, *config.own_code())
