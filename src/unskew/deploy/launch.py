"""A coordinator or a site, put together with its connection and run to the end."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import platformdirs
import torch

from unskew.data import Source
from unskew.deploy.coordinator.coordinator import Coordinator
from unskew.deploy.coordinator.remote import Quorum
from unskew.deploy.files.messages import Mailbox
from unskew.deploy.site.audit import AuditLog
from unskew.deploy.site.consent import Consent
from unskew.deploy.site.history import History
from unskew.deploy.site.masks import Masks
from unskew.deploy.site.site import Site
from unskew.deploy.study.folders import Deployment, Kit
from unskew.deploy.study.keys import PrivateKey, read_site_key
from unskew.deploy.study.public_keys import COORDINATOR, PublicKeys
from unskew.deploy.study.settings import read_study
from unskew.deploy.transports import Carrier, Connection
from unskew.errors import UnskewError
from unskew.runs.folder import RunFolder, safe_name
from unskew.runs.ledger import Ledger
from unskew.runs.storage import private_folder
from unskew.workflows.run import Run
from unskew.workflows.train import leave_report


def run_coordinator(
    deployment: Deployment,
    out: Path,
    own: Mapping[str, Any],
    carrier: Carrier,
    connection: Connection,
    *,
    quorum: int | None = None,
    classes: Sequence[str] = (),
    overwrite: bool = False,
    trial: str | None = None,
) -> Run:
    """Over files, it raises `Awaiting` where it can go no further."""
    sites = list(deployment.sites)
    study = read_study(deployment.settings_of(trial), {**own, "device": "cpu"}, len(sites))
    torch.set_num_threads(study.settings.threads or 1)
    needed = Quorum(len(sites) if quorum is None else quorum, connection.timeout)
    keys = deployment.public_keys().fingerprint if study.settings.secure_sum else None
    coordinator = Coordinator(
        study, sites, RunFolder(out), needed, classes or deployment.classes, keys
    )
    carrier.coordinate(coordinator, deployment, connection, overwrite)
    if not trial:
        leave_report(out)
    return Run(out, *study.own_code())


def open_site(
    kit: Kit,
    source: Source,
    out: Path,
    consent: Consent,
    own: Mapping[str, Any],
    key: Path | None,
    ledger: Ledger,
    trial: str | None = None,
) -> Site:
    name, members, masks = kit.name, kit.members, None
    study = read_study(kit.settings_of(trial), own, len(members))
    torch.set_num_threads(study.settings.threads or 1)
    if study.settings.secure_sum:
        private, public_keys = _keys_of(kit, key)
        masks = Masks(name, private, public_keys, kit.masking_key, ledger.folder / "masks")
    history = History(private_folder(ledger.folder) / "history" / kit.study, members)
    audit = audit_log(kit, ledger)
    return Site(name, study, source, consent, out, audit, masks, ledger, kit.classes, history)


def run_site(
    site: Site, kit: Kit, key: Path, carrier: Carrier, connection: Connection, overwrite: bool
) -> Run:
    """Over files, it raises `Awaiting` where it can go no further."""
    read_site_key(key)
    with kit.occupied(), site.home.locked():
        if kit.keys.exists() and not overwrite:
            overwrite = site.has_lost_members(PublicKeys.read(kit.keys))
        site.claim_folder(overwrite, may_be_over=carrier.uses_files)
        carrier.take_part(site, kit, key, connection, overwrite)
    if not site.folder.finished:
        raise UnskewError(
            "The run ended while this site was away, so it has no model. To make one, use "
            "`unskew adapt` on a copy of the coordinator's run folder."
        )
    return Run(site.folder.path, *site.run_config.own_code())


def coordinator_mailbox(deployment: Deployment, folder: Path) -> Mailbox:
    public_keys = deployment.public_keys()
    return Mailbox(folder, COORDINATOR, read_site_key(deployment.signing_key), public_keys)


def site_mailbox(kit: Kit, key: Path | None, folder: Path, ledger: Ledger | None = None) -> Mailbox:
    return Mailbox(folder, kit.name, *_keys_of(kit, key), kept=audit_log(kit, ledger).kept)


def audit_log(kit: Kit, ledger: Ledger | None) -> AuditLog:
    return AuditLog(kit.audit_log, ledger.folder / "logs" / kit.study if ledger else None)


def _keys_of(kit: Kit, key: Path | None) -> tuple[PrivateKey, PublicKeys]:
    private, public_keys = read_site_key(key or kit.key), PublicKeys.read(kit.keys)
    public_keys.check_member(kit.name, private)
    return private, public_keys


def usual_ledger(site: str) -> Ledger:
    """Outside any kit and any cache, since it must outlast both."""
    return Ledger(platformdirs.user_data_path("unskew") / "ledgers" / safe_name(site))
