"""A coordinator or a site, put together with its connection and run to the end."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import platformdirs
import torch

from unskew.data import Source
from unskew.deploy.coordinator.coordinator import Coordinator
from unskew.deploy.coordinator.remote import Quorum
from unskew.deploy.files.coordinator_transport import CoordinatorTransport
from unskew.deploy.files.messages import Mailbox
from unskew.deploy.files.site_transport import SiteTransport
from unskew.deploy.site.consent import Consent
from unskew.deploy.site.masks import Masks
from unskew.deploy.site.site import Site
from unskew.deploy.study.address import LOOPBACK, Address
from unskew.deploy.study.folders import Deployment, Kit
from unskew.deploy.study.keys import read_site_key
from unskew.deploy.study.public_keys import COORDINATOR, PublicKeys
from unskew.deploy.study.settings import read_study
from unskew.errors import UnskewError, UnskewWarning
from unskew.runs.folder import RunFolder, safe_name
from unskew.runs.ledger import Ledger
from unskew.workflows.run import Run
from unskew.workflows.train import leave_report


def run_coordinator(
    deployment: Deployment,
    out: Path,
    own: Mapping[str, Any],
    *,
    timeout: float,
    quorum: int | None = None,
    listen: str = LOOPBACK,
    classes: Sequence[str] = (),
    overwrite: bool = False,
    checks: Sequence[Callable[[], None]] = (),
    trial: str | None = None,
    mailbox: Mailbox | None = None,
) -> Run:
    """With a `mailbox`, it exchanges files, and raises `Awaiting` after `timeout` without any."""
    sites, public = list(deployment.sites), deployment.address
    study = read_study(deployment.settings_of(trial), {**own, "device": "cpu"})
    torch.set_num_threads(study.settings.threads or 1)
    needed = Quorum(len(sites) if quorum is None else quorum, math.inf if mailbox else timeout)
    keys = deployment.public_keys().fingerprint if study.settings.secure_sum else None
    folder = RunFolder(out)
    coordinator = Coordinator(study, sites, folder, needed, classes or deployment.classes, keys)
    if mailbox:
        files = CoordinatorTransport(mailbox, deployment.records, timeout, checks)
        coordinator = replace(coordinator, new_run=partial(files.new_run, out), sends_trunk=False)
        with deployment.occupied():
            coordinator.run(lambda: nullcontext(files), overwrite)
            files.conclude(folder.read_manifest()["data"]["deployment"]["run"])
    else:
        from unskew.deploy.flower.superlink import open_transport

        address = Address.parse(listen, public.port)
        if address.is_loopback and not public.is_loopback:
            message = f"Sites will call {public}, but only loopback is open. Pass --listen 0.0.0.0."
            warnings.warn(message, UnskewWarning, stacklevel=1)
        coordinator.run(partial(open_transport, deployment, sites, address, checks), overwrite)
    if not trial:
        leave_report(out)
    return Run(out, *study.own_code())


def open_site(
    kit: Kit,
    source: Source,
    out: Path,
    consent: Consent,
    own: Mapping[str, Any],
    key: Path | None = None,
    ledger: Ledger | None = None,
    trial: str | None = None,
) -> Site:
    name, study, masks = kit.name, read_study(kit.settings_of(trial), own), None
    torch.set_num_threads(study.settings.threads or 1)
    ledger = ledger or usual_ledger(name)
    if study.settings.secure_sum:
        mailbox = site_mailbox(kit, key, kit.mailbox)
        masks = Masks(name, mailbox.key, mailbox.public_keys, ledger.folder / "masks")
        if key is None:
            message = (
                "The coordinator made this site's key, and can remove the masks if it kept a copy. "
                "To rule that out, make your own with `unskew deploy keygen`."
            )
            warnings.warn(message, UnskewWarning, stacklevel=1)
    return Site(name, study, source, consent, out, kit.audit_log, masks, ledger, kit.classes)


def run_site(
    site: Site,
    kit: Kit,
    key: Path,
    overwrite: bool = False,
    mailbox: Mailbox | None = None,
    wait: float = 0,
) -> Run:
    """With a `mailbox`, it exchanges files, and raises `Awaiting` after `wait` without one."""
    read_site_key(key)
    with kit.occupied(), site.home.locked():
        site.claim_folder(overwrite, may_be_over=bool(mailbox))
        if mailbox:
            SiteTransport(site, mailbox, kit.records, overwrite).take(wait)
        else:
            from unskew.deploy.flower.supernode import serve

            serve(kit, key.absolute(), site.answer, lambda: site.closed)
    if not site.folder.finished:
        raise UnskewError(
            "The run ended while this site was away, so it has no model. To make one, use "
            "`unskew adapt` on a copy of the coordinator's run folder."
        )
    return Run(site.folder.path, *site.run_config.own_code())


def coordinator_mailbox(deployment: Deployment, folder: Path) -> Mailbox:
    public_keys = deployment.public_keys()
    return Mailbox(folder, COORDINATOR, read_site_key(deployment.signing_key), public_keys)


def site_mailbox(kit: Kit, key: Path | None, folder: Path) -> Mailbox:
    private, public_keys = read_site_key(key or kit.key), PublicKeys.read(kit.keys)
    public_keys.check_member(kit.name, private)
    return Mailbox(folder, kit.name, private, public_keys)


def usual_ledger(site: str) -> Ledger:
    """Outside any kit and any cache, since it must outlast both."""
    return Ledger(platformdirs.user_data_path("unskew") / "ledgers" / safe_name(site))
