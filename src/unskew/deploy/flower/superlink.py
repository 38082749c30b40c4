"""The coordinator's link to the sites: a SuperLink on loopback, behind nginx."""

import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

import httpx
from flwr.app import Message
from flwr.cli.build import build_fab_from_files
from flwr.common.serde import run_from_proto
from flwr.proto.control_pb2 import RegisterNodeRequest, StartRunRequest, UnregisterNodeRequest
from flwr.proto.fab_pb2 import Fab
from flwr.proto.runtime_pb2 import PullTaskInputRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.run import RunNotRunningException
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import HttpGrid

from unskew.deploy.flower.inbox import Inbox
from unskew.deploy.flower.login import SigningIn
from unskew.deploy.flower.patches import give_up_on_a_dead_link
from unskew.deploy.flower.polling import Polling
from unskew.deploy.flower.proxy import check_free, find_nginx, proxy
from unskew.deploy.flower.runtime import PROBE, Server, flower_server, wrap
from unskew.deploy.study.address import Address
from unskew.deploy.study.folders import Deployment
from unskew.deploy.study.keys import parse_public_key
from unskew.errors import InputError, UnskewError
from unskew.progress import log

POLL_SECONDS = 0.5
"""The longest wait between two looks for answers."""
PROBE_AFTER_SECONDS = 3
"""A probe costs as much as an exchange, so a quick answer is spared one."""
PROBE_LAPSES_SECONDS = 15

# Flower wants an app for every run. Nobody opens this one.
_APP = b"""\
[project]
name = "unskew"
version = "1.0.0"
[tool.flwr.app]
publisher = "unskew"
components = { serverapp = "unused:app", clientapp = "unused:app" }
"""


@dataclass(frozen=True)
class _Sent:
    site: str
    session: str | None
    time: float
    is_probe: bool


class FlowerTransport:
    """Sites are known by their keys, never by what they say.

    Flower tells nobody when a connection drops with a message on it. But a node answers in order,
    so a message that is slow to be answered is followed by a probe: if that comes back first, the
    message was lost.
    """

    def __init__(
        self,
        deployment: Deployment,
        sites: Sequence[str],
        control: ControlHttpClient,
        grid: HttpGrid,
        inbox: Inbox,
        checks: Sequence[Callable[[], None]],
    ) -> None:
        self.deployment, self.control, self.grid, self.checks = deployment, control, grid, checks
        self.inbox, self._polling = inbox, Polling()
        self._keys = {site: key for site, key in deployment.sites.items() if site in sites}
        self._nodes: dict[str, int] = {}
        for site, text in self._keys.items():
            key = public_key_to_bytes(parse_public_key(text, deployment.path / deployment.INDEX))
            self._nodes[site] = control.RegisterNode(RegisterNodeRequest(public_key=key)).node_id
        self._sessions: dict[str, str] = {}
        self._waiting: dict[str, _Sent] = {}
        """By ticket, the oldest first."""

    def members(self) -> set[str]:
        current = self.deployment.sites
        for site in [site for site in self._nodes if current.get(site) != self._keys[site]]:
            self.control.UnregisterNode(UnregisterNodeRequest(node_id=self._nodes.pop(site)))
            log.info("Site %r is revoked.", site)
        return set(self._nodes)

    def online(self) -> set[str]:
        for check in self.checks:
            check()
        since = {node.node_id: node.last_activated_at for node in self.grid.get_nodes()}
        self._sessions = {site: since[node] for site, node in self._nodes.items() if node in since}
        return set(self._sessions)

    def send(self, site: str, content: bytes, seconds: float) -> str:
        message = Message(wrap(content), self._nodes[site], "query", ttl=seconds)
        self.grid.push_messages([message])
        ticket = message.metadata.message_id
        session = self._sessions.get(site)
        self._waiting[ticket] = _Sent(site, session, time.monotonic(), content == PROBE)
        if content != PROBE:
            self._polling.restart()
        return ticket

    def receive(self) -> dict[str, bytes | None]:
        self._polling.wait(POLL_SECONDS)
        answers = self.inbox.collect(self._waiting)
        overtaken: set[str] = set()
        for ticket, sent in reversed(self._waiting.items()):
            # A node that has reconnected has forgotten its messages.
            has_reconnected = self._sessions.get(sent.site) != sent.session
            has_lapsed = sent.is_probe and time.monotonic() - sent.time > PROBE_LAPSES_SECONDS
            if sent.site in overtaken or has_reconnected or has_lapsed:
                answers.setdefault(ticket, None)
            if answers.get(ticket) is not None:
                overtaken.add(sent.site)
        settled = {ticket: self._waiting.pop(ticket) for ticket in answers}
        self._probe()
        return {ticket: answers[ticket] for ticket, sent in settled.items() if not sent.is_probe}

    def _probe(self) -> None:
        """One probe at a time, which lapses: else they would pile up behind a long round."""
        latest = {sent.site: sent for sent in self._waiting.values()}
        for site, sent in latest.items():
            is_slow = time.monotonic() - sent.time > PROBE_AFTER_SECONDS
            if is_slow and not sent.is_probe and site in self._nodes:
                self.send(site, PROBE, PROBE_LAPSES_SECONDS)


@contextmanager
def open_transport(
    deployment: Deployment,
    sites: Sequence[str],
    listen: Address,
    checks: Sequence[Callable[[], None]] = (),
) -> Iterator[FlowerTransport]:
    """`checks` are called while the link waits, and may raise to end the wait.

    The SuperLink keeps no database: keys come from the folder, and progress from the checkpoint.
    """
    find_nginx()
    for file in (deployment.authority, deployment.certificate, deployment.key):
        if not file.is_file():
            raise InputError(f"{file} is missing. Restore it, or make a new deployment and kits.")
    arguments = [
        *("--ssl-ca-certfile", deployment.authority, "--ssl-certfile", deployment.certificate),
        *("--ssl-keyfile", deployment.key, "--enable-supernode-auth"),
        "--disable-runtime-dependency-installation",
    ]
    authority = deployment.authority.read_bytes()
    with deployment.occupied():
        check_free(listen)
        with flower_server("SuperLink", arguments, deployment.runtime, authority) as server:
            server.process.wait_for(server.address)
            try:
                with _flower_run(server) as flower:
                    every_check = [server.process.check, *checks]
                    transport = FlowerTransport(deployment, sites, *flower, every_check)
                    # Only now, or a site that came early would find its key unknown.
                    with proxy(deployment, listen, server.address) as nginx:
                        every_check.append(nginx.check)
                        log.info("Listening on %s.", listen)
                        yield transport
            except (httpx.HTTPError, RunNotRunningException) as error:
                raise UnskewError(
                    f"Flower's SuperLink failed: {error!r}. See {server.process.log}, and repeat "
                    "this command to resume."
                ) from error


@contextmanager
def _flower_run(server: Server) -> Iterator[tuple[ControlHttpClient, HttpGrid, Inbox]]:
    """Start a run, and take the place of its ServerApp."""
    address, (app, _) = str(server.address), build_fab_from_files({"pyproject.toml": _APP})
    login = [SigningIn(server.secret)]
    with ControlHttpClient.from_server_address(address, False, server.authority, login) as control:
        fab = Fab(hash_str=hashlib.sha256(app).hexdigest(), content=app)
        control.StartRun(StartRunRequest(fab=fab))
        if (token := server.take_task(TaskType.SERVER_APP)) is None:
            raise UnskewError(f"Flower did not start a run. See {server.process.log}.")
        with (
            server.working_on(token) as client,
            closing(HttpGrid(address, False, server.authority, token=token)) as grid,
        ):
            task = client.PullTaskInput(PullTaskInputRequest())
            TaskIdentity.task_id, TaskIdentity.run_id = task.task_id, task.run.run_id
            TaskIdentity.node_id = task.context.node_id
            grid.set_run(run_from_proto(task.run))
            give_up_on_a_dead_link(grid)
            yield control, grid, Inbox(client, task.run.run_id)
