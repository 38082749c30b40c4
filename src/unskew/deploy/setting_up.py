"""Making a study, and changing who is in it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unskew.config.layers import Config, gather, read_toml, validate
from unskew.config.settings import Settings
from unskew.data.sources.raw import Naming
from unskew.deploy.study.address import Address
from unskew.deploy.study.folders import Deployment, Kit
from unskew.deploy.study.keys import make_site_key
from unskew.deploy.study.public_keys import PublicKeys
from unskew.deploy.study.settings import AUTO, draft
from unskew.deploy.study.trials import draft_trials
from unskew.deploy.transports import carrier_of
from unskew.errors import InputError
from unskew.names import order_classes, tidy
from unskew.progress import log
from unskew.tasks import TASKS
from unskew.workflows.preparation import FEWEST_IN_A_SUM

_OF_THE_LABEL = {"task", "column", "dictionary"}
Place = str | os.PathLike[str]


def init(
    folder: Place,
    *,
    sites: Sequence[str] = (),
    transport: str = "flower",
    address: str = "127.0.0.1:9443",
    classes: Sequence[str] = (),
    methods: Sequence[str] = (),
    seeds: int = 1,
    formula: str | None = None,
    family: str | None = None,
    certificate: Place | None = None,
    certificate_key: Place | None = None,
    authority: Place | None = None,
    config: Config = None,
    **settings: Any,
) -> dict[str, Path]:
    """Make the coordinator's folder, and in it a kit for each site.

    Args:
        folder: A new or empty folder.
        sites: The sites' names. `add` takes more, with keys that they made themselves.
        transport: `flower` or `files`.
        address: Where the sites reach the coordinator on Flower.
        classes: Every class of the study, if some site lacks one or the run is private.
        methods: Compare these methods, with a run for each of them and each of `seeds` seeds.
        seeds: The number of seeds of a comparison.
        formula: Make the study a regression, as for `regress`, and train no model.
        family: As for `regress`.
        certificate: A PEM file from your own authority, for the host in `address`.
        certificate_key: Its private key.
        authority: The certificate of that authority, which the sites will trust.
        config: A TOML file of settings, which `settings` override.
        **settings: As for `train`.

    Returns:
        The folder of each site's kit.
    """
    settings |= {"formula": formula, "family": family}
    values, names = gather(config, settings), order_classes(set(map(tidy, classes)))
    given = validate(Settings, {key: values[key] for key in values.keys() & _OF_THE_LABEL})
    label, task = Naming.of(given).label_entry, TASKS[given.task]
    if not names and label and label.is_closed and task.is_single_label:
        names = order_classes(label.levels)
    tls = [Path(file) for file in (certificate, certificate_key, authority) if file]
    if len(tls) not in (0, 3):
        raise InputError("Give --certificate, --certificate-key and --authority together.")
    if "" in names or (seeds != 1 and not methods):
        raise InputError("No --class may be empty, and --seeds goes with --methods.")
    if values.get("epsilon") and not names and task.has_classes:
        raise InputError("Under --epsilon no site tells its classes, so name each with --class.")
    if "formula" in values:
        from unskew.deploy.regression.terms import draft as draft_regression

        trials, text = {}, draft_regression(values | ({"methods": methods} if methods else {}))
    else:
        trials = draft_trials(values, methods, seeds) if methods else {}
        text = next(iter(trials.values())) if trials else draft(values)
    carrier_of(transport)
    agreed = {"transport": transport, "classes": list(names)}
    made = Deployment.create(Path(folder), Address.parse(address), text, sites, agreed, trials, tls)
    return {name: made.kit(name).path for name in made.sites}


def keygen(file: Place) -> Path:
    """At a site: write a private key, and return the path of its public half."""
    if (public := Path(f"{file}.pub")).exists():
        raise InputError(f"{public} already exists. Choose another name for the key.")
    public.write_text(make_site_key(Path(file)) + "\n")
    return public


def add(folder: Place, name: str, *, public_key: Place | None = None) -> Path:
    """Make a kit for one more site, and return its folder."""
    return Deployment(Path(folder)).add(name, Path(public_key) if public_key else None).path


def rotate(folder: Place, name: str, *, public_key: Place | None = None) -> Path:
    """Replace a site's key, and return the folder of its new kit. The old key is shut out."""
    return Deployment(Path(folder)).rotate(name, Path(public_key) if public_key else None).path


def revoke(folder: Place, name: str) -> None:
    """Shut a site out, also from a run in progress."""
    (deployment := Deployment(Path(folder))).revoke(name)
    is_automatic = read_toml(deployment.settings).get("secure_sum") == AUTO
    if is_automatic and len(deployment.sites) == FEWEST_IN_A_SUM - 1:
        log.warning(
            "Two sites are left, so sums cannot be masked. Tell both with the new keys.toml."
        )


def fingerprint(folder: Place) -> str:
    """The fingerprint of a member's keys.toml. The coordinator's file is first written anew."""
    kit = Kit(Path(folder))
    if (kit.path / kit.INDEX).exists():
        return PublicKeys.read(kit.keys).fingerprint
    return Deployment(kit.path).publish_keys().fingerprint
