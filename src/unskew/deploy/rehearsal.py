"""A whole deployment on this machine: real processes and keys, over loopback."""

import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from unskew.config.files import Values
from unskew.deploy.address import LOOPBACK, Address
from unskew.deploy.consent import Consent
from unskew.deploy.folders import Deployment
from unskew.deploy.processes import Process, supervised
from unskew.deploy.proxy import find_nginx
from unskew.deploy.reply_schema import ReplySchema
from unskew.deploy.study import draft
from unskew.runs.folder import RunFolder
from unskew.runs.run_config import RunConfig
from unskew.workflows.preparation import load_data, prepare


@dataclass(frozen=True)
class Rehearsal:
    deployment: Deployment
    classes: tuple[str, ...]
    own: Values
    """The user's code and this machine's settings, which no settings file carries."""
    sites: list[Process]

    def check(self) -> None:
        """Raise if a site has failed, since nobody would start it again."""
        for site in self.sites:
            if site.keeper.poll():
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
    """Make a deployment in `out`, and start a site for each of the source's clients.

    The sites give every consent that the method asks for, but for the two that have a flag.
    """
    settings, run_config, folder = draft(values), RunConfig.from_values(values), RunFolder(out)
    if transport == "flower":
        find_nginx()
    with folder.locked():
        folder.check_vacant(overwrite)
        federation = load_data(source, run_config.settings)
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
            consent.check(schema, np.bincount(client.train.labels).tolist())
        folder.clear()
        shutil.rmtree(out / "rehearsal", ignore_errors=True)
        names = list(federation.clients)
        address = Address.free() if transport == "flower" else Address(LOOPBACK, 9443)
        agreed = {"transport": transport, "classes": list(classes)}
        deployment = Deployment.create(out / "rehearsal", address, settings, names, agreed)

    own = run_config.settings.model_dump(
        include={"method", "backbone", "device", "data_dir"}, exclude_none=True
    )
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in own.items()]
    flags += [f"--data={source}", f"--min-count={consent.min_count}"]
    flags += [f"--share={name}" for name in sorted(consent.names & set(schema.consents()))]
    flags += [f"--mailbox={deployment.mailbox}", "--wait"] * (transport == "files")
    with ExitStack() as stack:
        sites = []
        for name in names:
            kit = deployment.kit(name).path
            command = [sys.executable, "-P", "-m", "unskew", "deploy", "site", kit, *flags]
            command += ["--ledger", kit / "ledger", "--key", deployment.kit(name).key]
            sites.append(stack.enter_context(supervised(f"Site {name!r}", command, kit / "log")))
        yield Rehearsal(deployment, federation.classes, own, sites)
