"""A whole deployment on this machine: real processes and keys, over loopback."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from unskew.config.layers import Values
from unskew.deploy.flower.proxy import find_nginx
from unskew.deploy.processes import Process, supervised
from unskew.deploy.protocol.reply_schema import ReplySchema
from unskew.deploy.site.consent import Consent
from unskew.deploy.study.address import LOOPBACK, Address
from unskew.deploy.study.folders import Deployment, Kit
from unskew.deploy.study.settings import draft
from unskew.deploy.transports import carrier_of
from unskew.errors import InputError
from unskew.runs.folder import RunFolder
from unskew.workflows.choose_settings import choose_settings
from unskew.workflows.preparation import joins_columns, load_data, prepare

REHEARSAL = "rehearsal"


@dataclass(frozen=True)
class Rehearsal:
    deployment: Deployment
    out: Path
    """The coordinator's run folder."""
    code: tuple[Any, Any]
    """The user's method and backbone, to open the run with."""
    own: Values
    """The user's code and this machine's settings, which no settings file carries."""
    sites: list[Process]

    def check(self) -> None:
        """Raise if a site has failed, since nobody would start it again."""
        for site in self.sites:
            if site.watchdog.poll():
                site.check()


@contextmanager
def rehearsing(
    source: str,
    out: Path,
    values: Mapping[str, Any],
    consent: Consent,
    overwrite: bool = False,
    transport: str = "flower",
) -> Iterator[Rehearsal]:
    """Make a deployment in `out`, and start a site for each of the source's sites.

    The sites give every consent that the method asks for, but for the two that have a flag.
    """
    settings, run_config, home = draft(values), choose_settings(values), RunFolder(out)
    earlier = Deployment(out / REHEARSAL)
    if transport == "flower":
        find_nginx()
    with ExitStack() as lock:
        lock.enter_context(home.locked())
        home.check_vacant(overwrite)
        if earlier.path.exists() and not earlier.settings.exists():
            raise InputError(f"{earlier.path} is not a rehearsal. Move it, or change --out.")
        joins = joins_columns(run_config.settings) and "statistics" in consent.names
        federation = load_data(source, run_config.settings, joins_columns=joins)
        prepared, spec, classes = (
            prepare(run_config, federation),
            federation.spec,
            federation.classes,
        )
        model = prepared.build(spec, len(classes))
        schema = ReplySchema.of(model, prepared.settings, spec, len(classes))
        others = tuple(sorted(set(schema.consents()) - {"extractor", "statistics"}))
        consent = replace(consent, others=others)
        for client in federation.clients.values():
            consent.check(schema, client.train, len(classes))
        folder = home.for_new_run()
        folder.clear()
        Deployment(folder.path / REHEARSAL).delete()
        names = list(federation.clients)
        address = Address.free() if transport == "flower" else Address(LOOPBACK, 9443)
        agreed = {"transport": transport, "classes": list(classes)}
        deployment = Deployment.create(folder.path / REHEARSAL, address, settings, names, agreed)
        if folder is home:
            lock.close()  # the coordinator takes it

        own = run_config.settings.model_dump(
            include={"method", "backbone", "device", "data_dir"}, exclude_none=True
        )
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in own.items()]
        flags += [f"--data={source}", f"--min-count={consent.min_count}"]
        flags += [f"--share={name}" for name in sorted(consent.names & set(schema.consents()))]
        flags += [f"--mailbox={deployment.mailbox}", "--wait"] * carrier_of(transport).uses_files
        with ExitStack() as stack:
            sites = [stack.enter_context(_site(deployment.kit(name), flags)) for name in names]
            yield Rehearsal(deployment, folder.path, run_config.own_code(), own, sites)
        if folder is not home:
            earlier.delete()
            home.take_over()


def _site(kit: Kit, flags: list[str]) -> AbstractContextManager[Process]:
    command = [sys.executable, "-P", "-m", "unskew", "deploy", "site", kit.path, *flags]
    command += ["--ledger", kit.path / "ledger", "--policy", os.devnull]
    return supervised(f"Site {kit.name!r}", command, kit.path / "log")
