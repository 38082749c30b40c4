"""A site's connection: a SuperNode that is started again whenever it loses the coordinator."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import httpx
from flwr.app import Message
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL, HEARTBEAT_PATIENCE, SubStatus
from flwr.proto.fleet_pb2 import ActivateNodeRequest, DeactivateNodeRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.inflatable.inflatable_utils import ObjectPullError, ObjectPushError
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

from unskew.deploy.flower.patches import quicken_retries
from unskew.deploy.flower.polling import Polling
from unskew.deploy.flower.runtime import PROBE, Server, flower_server, unwrap, wrap
from unskew.deploy.study.folders import Kit
from unskew.deploy.study.keys import read_site_key
from unskew.errors import InputError, UnskewError
from unskew.progress import log

POLL_SECONDS = 0.5
"""The longest wait between two looks for a task."""
RETRY_SECONDS = 2
LINGER_SECONDS = 30
REFUSAL_SECONDS = HEARTBEAT_PATIENCE * HEARTBEAT_DEFAULT_INTERVAL + 10
"""Flower refuses the key of a node that vanished until it has missed its heartbeats."""


def serve(kit: Kit, key: Path, answer: Callable[[bytes], bytes], done: Callable[[], bool]) -> None:
    arguments = [
        *("--superlink", kit.address, "--root-certificates", kit.authority),
        *("--auth-supernode-private-key", key, "--max-retries", 2),
    ]
    node_id, polling = None, Polling()
    quicken_retries()
    while not done():
        node_id = _wait_for_admission(kit, key, node_id)
        with flower_server("SuperNode", arguments, kit.runtime) as node:
            node.process.wait_for(node.address)
            log.info("Connected to %s.", kit.address)
            # The node has stopped, or lost the coordinator halfway through a message.
            with suppress(httpx.HTTPError, ObjectPullError, ObjectPushError, RuntimeError):
                while node.process.running and not done():
                    _answer_next(node, answer, polling)
                # The last answer may yet be lost, and asked for again. The node stops when the
                # coordinator does.
                deadline = time.monotonic() + LINGER_SECONDS
                while node.process.running and time.monotonic() < deadline:
                    _answer_next(node, answer, polling)


def _answer_next(node: Server, answer: Callable[[bytes], bytes], polling: Polling) -> None:
    if (token := node.take_task(TaskType.CLIENT_APP)) is None:
        polling.wait(POLL_SECONDS)
        return
    with node.working_on(token) as client:
        message, context, _, _ = pull_task_input(client)
        content = unwrap(message)
        reply = PROBE if content == PROBE else answer(content)
        push_message(client, Message(wrap(reply), reply_to=message), context)
        push_task_output(client, context, SubStatus.COMPLETED, "")
    polling.restart()


def _wait_for_admission(kit: Kit, key_file: Path, node_id: int | None) -> int:
    """Sign in and out again, to learn what a SuperNode would only write to its log.

    Takes and returns the site's number at the coordinator, once it is known.
    """
    key, address = read_site_key(key_file), kit.address
    signer = NodeAuthHttpInterceptor(key, key.public_key())
    request = ActivateNodeRequest(
        public_key=public_key_to_bytes(key.public_key()),
        heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL,
    )
    try:
        authority = kit.authority.read_bytes()
        fleet = FleetHttpClient.from_server_address(str(address), False, authority, [signer])
    except (OSError, ValueError) as error:
        raise InputError(f"{kit.authority} is missing or damaged: {error}") from None
    said, since = "", 0.0
    with fleet:
        while True:
            try:
                if node_id is not None:  # a node that lost its connection could not sign out
                    with suppress(httpx.HTTPStatusError):
                        fleet.DeactivateNode(DeactivateNodeRequest(node_id=node_id))
                node_id = fleet.ActivateNode(request).node_id
                fleet.DeactivateNode(DeactivateNodeRequest(node_id=node_id))
                return node_id
            except httpx.HTTPError as error:
                status = (
                    error.response.status_code if isinstance(error, httpx.HTTPStatusError) else 0
                )
                if "CERTIFICATE_VERIFY_FAILED" in str(error):
                    raise UnskewError(
                        f"The server at {address} is not the coordinator that made this kit: "
                        f"{error}. Ask for a new kit."
                    ) from None
            if status == httpx.codes.UNAUTHORIZED:
                raise UnskewError(
                    "The coordinator refused this site's signature. Set both machines' clocks: "
                    "they must agree within 5 seconds."
                )
            refused = status == httpx.codes.PRECONDITION_FAILED
            news = (
                f"The coordinator refuses this key. Trying for {REFUSAL_SECONDS} s more, in case "
                "it still counts an earlier start of this site as connected."
                if refused
                else f"Waiting for the coordinator at {address}."
            )
            if news != said:
                log.info("%s", news)
                said, since = news, time.monotonic()
            if refused and time.monotonic() - since > REFUSAL_SECONDS:
                raise UnskewError(
                    "The coordinator refused this key: it is unregistered, revoked or in use. "
                    "A site that was added later is admitted once the coordinator is restarted."
                )
            time.sleep(RETRY_SECONDS)
