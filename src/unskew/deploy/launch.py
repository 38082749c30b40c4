"""A coordinator or a site, put together with its connection and run to the end."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from unskew.data import Source
from unskew.deploy.address import LOOPBACK, Address
from unskew.deploy.consent import Consent
from unskew.deploy.coordinator import Coordinator
from unskew.deploy.flower.superlink import open_transport
from unskew.deploy.flower.supernode import serve
from unskew.deploy.folders import Deployment, Kit
from unskew.deploy.keys import read_site_key
from unskew.deploy.remote import Quorum
from unskew.deploy.site import Site
from unskew.deploy.study import read_study
from unskew.errors import UnskewError, UnskewWarning
from unskew.runs.folder import RunFolder
from unskew.runs.trained import Run
from unskew.workflows.training import leave_report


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
) -> Run:
    sites, public = list(deployment.sites), deployment.address
    address = Address.parse(listen, public.port)
    if address.is_loopback and not public.is_loopback:
        message = f"Sites will call {public}, but only loopback is open. Pass --listen 0.0.0.0."
        warnings.warn(message, UnskewWarning, stacklevel=1)
    study = read_study(deployment.settings, {**own, "device": "cpu"})
    torch.set_num_threads(study.settings.threads or 1)
    needed = Quorum(len(sites) if quorum is None else quorum, timeout)
    coordinator = Coordinator(study, sites, RunFolder(out), needed, classes)
    coordinator.run(partial(open_transport, deployment, sites, address, checks), overwrite)
    leave_report(out)
    return Run(out, *study.own_code())


def open_site(
    kit: Kit, source: Source, out: Path, consent: Consent, own: Mapping[str, Any]
) -> Site:
    name, study = kit.name, read_study(kit.settings, own)
    torch.set_num_threads(study.settings.threads or 1)
    return Site(name, study, source, consent, out, kit.audit_log)


def run_site(site: Site, kit: Kit, key: Path, overwrite: bool = False) -> Run:
    read_site_key(key)
    with kit.occupied(), site.folder.locked():
        site.claim_folder(overwrite)
        serve(kit, key.absolute(), site.answer, lambda: site.closed)
    if not site.folder.finished:
        raise UnskewError(
            "The run ended while this site was away, so it has no model. To make one, use "
            "`unskew adapt` on a copy of the coordinator's run folder."
        )
    return Run(site.folder.path, *site.run_config.own_code())
