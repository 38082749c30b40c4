"""The ways in which packets travel. A new one is a subclass of `Carrier` in `CARRIERS`."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import ClassVar

from unskew.deploy.coordinator.coordinator import Coordinator
from unskew.deploy.coordinator.transport import Transport
from unskew.deploy.files.coordinator_transport import CoordinatorTransport
from unskew.deploy.files.messages import Mailbox
from unskew.deploy.files.site_transport import SiteTransport
from unskew.deploy.site.site import Site
from unskew.deploy.study.address import LOOPBACK, Address
from unskew.deploy.study.folders import Deployment, Kit
from unskew.errors import InputError
from unskew.names import warn


@dataclass(frozen=True)
class Connection:
    """What a member has asked of its transport."""

    timeout: float = 0
    """Seconds to wait for the other side."""
    listen: str = LOOPBACK
    mailbox: Mailbox | None = None
    checks: Sequence[Callable[[], None]] = ()
    """Called while the coordinator waits. They may raise to end the wait."""


class Carrier:
    """It moves bytes and knows who sent them. It never looks at what the stages ask."""

    uses_files: ClassVar[bool] = False
    """Whether members take turns, and a command ends when it must wait for another's file."""

    def coordinate(
        self,
        coordinator: Coordinator,
        deployment: Deployment,
        connection: Connection,
        overwrite: bool,
    ) -> None:
        """Call `coordinator.run` with a way to open a `Transport` to the sites."""
        raise NotImplementedError

    def take_part(
        self, site: Site, kit: Kit, key: Path, connection: Connection, overwrite: bool
    ) -> None:
        """Give each request to `site.answer` and send back the result, until `site.closed`."""
        raise NotImplementedError

    def transport(
        self, deployment: Deployment, connection: Connection
    ) -> AbstractContextManager[Transport]:
        """The coordinator's way to the sites, which is all that a regression needs."""
        raise InputError("This transport carries no regression.")


class Flower(Carrier):
    def coordinate(
        self,
        coordinator: Coordinator,
        deployment: Deployment,
        connection: Connection,
        overwrite: bool,
    ) -> None:
        coordinator.run(partial(self.transport, deployment, connection), overwrite)

    def transport(
        self, deployment: Deployment, connection: Connection
    ) -> AbstractContextManager[Transport]:
        from unskew.deploy.flower.superlink import open_transport

        public = deployment.address
        address = Address.parse(connection.listen, public.port)
        if address.is_loopback and not public.is_loopback:
            warn(f"Sites will call {public}, but only loopback is open. Pass --listen 0.0.0.0.")
        return open_transport(deployment, [*deployment.sites], address, connection.checks)

    def take_part(
        self, site: Site, kit: Kit, key: Path, connection: Connection, overwrite: bool
    ) -> None:
        from unskew.deploy.flower.supernode import serve

        serve(kit, key.absolute(), site.answer, lambda: site.closed)


class Files(Carrier):
    uses_files = True

    def coordinate(
        self,
        coordinator: Coordinator,
        deployment: Deployment,
        connection: Connection,
        overwrite: bool,
    ) -> None:
        folder, quorum = coordinator.folder, replace(coordinator.quorum, timeout=math.inf)
        with self.transport(deployment, connection) as files:
            new_run = partial(files.new_run, folder.path)
            coordinator = replace(coordinator, quorum=quorum, new_run=new_run, sends_trunk=False)
            coordinator.run(lambda: nullcontext(files), overwrite)
            files.conclude(folder.read_manifest()["data"]["deployment"]["run"])

    @contextmanager
    def transport(
        self, deployment: Deployment, connection: Connection
    ) -> Iterator[CoordinatorTransport]:
        assert connection.mailbox
        with deployment.occupied():
            yield CoordinatorTransport(
                connection.mailbox, deployment.records, connection.timeout, connection.checks
            )

    def take_part(
        self, site: Site, kit: Kit, key: Path, connection: Connection, overwrite: bool
    ) -> None:
        assert connection.mailbox
        SiteTransport(site, connection.mailbox, kit.records, overwrite).take(connection.timeout)


CARRIERS: dict[str, Carrier] = {"flower": Flower(), "files": Files()}


def carrier_of(transport: str) -> Carrier:
    if transport not in CARRIERS:
        raise InputError(f"--transport is {' or '.join(CARRIERS)}, and not {transport!r}.")
    return CARRIERS[transport]
