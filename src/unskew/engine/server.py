"""What the stages have at the server: a way to the sites, and those who watch."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from unskew.engine.messages import Executor, Reply, Request
from unskew.methods.exchange import Update
from unskew.runs.checkpoint import Record, ServerState
from unskew.runs.folder import RunFolder
from unskew.tensors import size_in_bytes

Callback = Callable[[Record], None]


Watcher = Callable[[ServerState, Sequence[Update]], Record]
"""From the state before a round and that round's updates, more entries for its record."""


Report = Callable[[int, str | None, Mapping[str, Any]], None]
"""Takes a round, a site or None for the federation, and some of its scores."""


class Server:
    def __init__(
        self,
        clients: Iterable[str],
        executor: Executor,
        folder: RunFolder,
        callback: Callback | None = None,
        watcher: Watcher | None = None,
        report: Report = lambda *_: None,
    ) -> None:
        self.clients, self.executor, self.folder = sorted(clients), executor, folder
        self.callback, self.watcher, self.report = callback, watcher, report
        self._spent = {"steps": 0, "bytes_down": 0, "bytes_up": 0}
        self._since = time.monotonic()

    def ask(self, requests: Sequence[Request]) -> list[Reply]:
        """The replies, in name order."""
        replies = sorted(self.executor.exchange(requests), key=lambda reply: reply.client)
        self._spent["steps"] += sum(reply.values.get("steps", 0) for reply in replies)
        self._spent["bytes_down"] += sum(size_in_bytes(each.tensors) for each in requests)
        self._spent["bytes_up"] += sum(size_in_bytes(each.tensors) for each in replies)
        return replies

    def take_cost(self, counts_traffic: bool) -> Record:
        """What was spent since the last call."""
        spent, since = self._spent, self._since
        self._spent, self._since = dict.fromkeys(spent, 0), time.monotonic()
        traffic = {} if counts_traffic else {"bytes_down": 0, "bytes_up": 0}
        return {**spent, **traffic, "seconds": self._since - since}


def total_cost(records: Sequence[Record]) -> Record:
    return {
        "steps": sum(record["steps"] for record in records),
        "seconds": sum(record["seconds"] for record in records),
        "megabytes": sum(record["bytes_down"] + record["bytes_up"] for record in records) / 1e6,
    }
