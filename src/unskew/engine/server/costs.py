"""What a run spends: optimiser steps, traffic and time."""

import time
from collections.abc import Sequence

from unskew.engine.messages import Reply, Request
from unskew.runs.checkpoint import Record
from unskew.tensors import size_in_bytes


class CostMeter:
    def __init__(self, counts_traffic: bool) -> None:
        self.counts_traffic = counts_traffic
        self._spent = {"steps": 0, "bytes_down": 0, "bytes_up": 0}
        self._since = time.monotonic()

    def add(self, requests: Sequence[Request], replies: Sequence[Reply]) -> None:
        self._spent["steps"] += sum(reply.values.get("steps", 0) for reply in replies)
        if self.counts_traffic:
            self._spent["bytes_down"] += sum(size_in_bytes(each.tensors) for each in requests)
            self._spent["bytes_up"] += sum(size_in_bytes(each.tensors) for each in replies)

    def take(self) -> Record:
        """What was spent since the last call."""
        spent, since = self._spent, self._since
        self._spent, self._since = dict.fromkeys(spent, 0), time.monotonic()
        return {**spent, "seconds": self._since - since}


def total_cost(records: Sequence[Record]) -> Record:
    return {
        "steps": sum(record["steps"] for record in records),
        "seconds": sum(record["seconds"] for record in records),
        "megabytes": sum(record["bytes_down"] + record["bytes_up"] for record in records) / 1e6,
    }
