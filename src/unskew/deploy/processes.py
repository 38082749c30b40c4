"""Processes that cannot outlive this one."""

import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from unskew.deploy.study.address import Address
from unskew.errors import UnskewError

WATCHDOG = Path(__file__).with_name("watchdog.py")
STARTUP_SECONDS = 300


@dataclass(frozen=True)
class Process:
    name: str
    log: Path
    watchdog: subprocess.Popen[bytes]

    @property
    def running(self) -> bool:
        return self.watchdog.poll() is None

    def check(self) -> None:
        if not self.running:
            last = self.log.read_text(errors="replace").strip().splitlines()[-3:]
            raise UnskewError(f"{self.name} stopped. {self.log} ends: {' | '.join(last)}")

    def wait_for(self, address: Address) -> None:
        deadline = time.monotonic() + STARTUP_SECONDS
        while not address.accepts():
            self.check()
            if time.monotonic() > deadline:
                raise UnskewError(f"{self.name} did not start in time. See {self.log}.")
            time.sleep(0.2)


@contextmanager
def supervised(
    name: str, command: Sequence[object], log: Path, cwd: Path | None = None
) -> Iterator[Process]:
    with log.open("ab") as output:
        watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", WATCHDOG, *map(str, command)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=cwd,
            start_new_session=True,  # a signal to our whole group must not reach it
        )
    try:
        yield Process(name, log, watchdog)
    finally:
        watchdog.communicate()
