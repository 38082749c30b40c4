"""What both sides need of Flower: its servers, their tasks, and bytes as a message's content."""

import secrets
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.proto.runtime_pb2 import AcquireTaskRequest, SendTaskHeartbeatRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient

from unskew.deploy.flower.login import SECRET_FILE
from unskew.deploy.processes import Process, supervised
from unskew.deploy.study.address import Address
from unskew.deploy.study.keys import write_secret

HEARTBEAT_SECONDS = 10
PROBE = b"probe"
"""A message that a site only echoes."""

# A SuperNode that has lost its connection returns, but a thread of its own would keep it alive.
_LAUNCH = """\
import os, traceback
from flwr.{0}.cli import flower_{0}
try:
    if "{0}" == "superlink":
        from unskew.deploy.flower.patches import require_login
        require_login()
    else:
        from unskew.deploy.flower.patches import quicken
        quicken()
    flower_{0}()
except Exception:
    traceback.print_exc()
finally:
    os._exit(1)
"""


@dataclass(frozen=True)
class Server:
    """A running SuperLink or SuperNode, with its API on loopback."""

    process: Process
    address: Address
    authority: bytes | None
    """None where the API has no TLS."""
    executor: RuntimeHttpClient
    secret: bytes

    def take_task(self, kind: TaskType) -> str | None:
        """The token of a waiting task."""
        return (
            self.executor.AcquireTask(AcquireTaskRequest(supported_task_types=[kind])).token or None
        )

    @contextmanager
    def working_on(self, token: str) -> Iterator[RuntimeHttpClient]:
        """A task's client. Flower fails a task whose heartbeat stops."""
        done = threading.Event()

        def beat() -> None:
            while not done.wait(HEARTBEAT_SECONDS):
                with suppress(httpx.HTTPError):
                    client.SendTaskHeartbeat(SendTaskHeartbeatRequest())

        with RuntimeHttpClient.from_server_address(
            str(self.address),
            not self.authority,
            self.authority,
            [RuntimeTokenHttpInterceptor(token)],
        ) as client:
            heart = threading.Thread(target=beat, daemon=True)
            heart.start()
            try:
                yield client
            finally:
                done.set()
                heart.join()


@contextmanager
def flower_server(
    program: str, arguments: Sequence[object], runtime: Path, authority: bytes | None = None
) -> Iterator[Server]:
    """`program` is SuperLink or SuperNode. A secret keeps other local users from its tasks."""
    address, secret, secret_file = Address.free(), secrets.token_bytes(), runtime / "executor.key"
    secret_file.unlink(missing_ok=True)
    write_secret(secret_file, secret)
    command = [
        *(
            "env",
            f"FLWR_HOME={runtime / 'flower-home'}",
            f"{SECRET_FILE}={secret_file}",
            sys.executable,
            "-P",
            "-c",
            _LAUNCH.format(program.lower()),
        ),
        *("--host", address.host, "--port", address.port, "--isolation", "process"),
        *("--superexec-auth-secret-file", secret_file, *arguments),
    ]
    signer = SuperExecAuthHttpInterceptor(
        master_secret=secret, protected_methods={"/flwr.proto.Runtime/AcquireTask"}
    )
    with (
        supervised(f"Flower's {program}", command, runtime / f"{program.lower()}.log") as process,
        RuntimeHttpClient.from_server_address(
            str(address), not authority, authority, [signer]
        ) as executor,
    ):
        yield Server(process, address, authority, executor, secret)


def wrap(content: bytes) -> RecordDict:
    """One array, since Flower transfers each separately, and cuts only arrays into pieces."""
    array = Array(dtype="uint8", shape=(len(content),), stype="bytes", data=content)
    return RecordDict({"packet": ArrayRecord({"packet": array})})


def unwrap(message: Message) -> bytes:
    """Empty for a message that is not ours."""
    record = message.content.array_records.get("packet")
    return bytes(record["packet"].data) if record and "packet" in record else b""
