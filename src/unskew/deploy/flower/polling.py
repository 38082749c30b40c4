"""How often to ask Flower for news, since it never pushes any."""

import time
from types import SimpleNamespace
from typing import cast

SHORTEST = 0.04
DELAY = 0.05
"""The share of a long wait by which the news at its end may come late."""
IDLE_SECONDS = 3


class Polling:
    """Asks often just after something has happened, and more rarely the longer nothing does."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._since = time.monotonic()

    def wait(self, longest: float) -> None:
        time.sleep(min(longest, max(SHORTEST, DELAY * (time.monotonic() - self._since))))


def quicken_retries() -> None:
    """Flower announces a message before its pieces are there, and then waits 1 s to ask again."""
    from flwr.supercore.inflatable import inflatable_utils as pieces

    for pull in (pieces.pull_objects, pieces.pull_and_inflate_object_from_tree):
        cast(dict[str, float], pull.__kwdefaults__)["initial_backoff"] = SHORTEST


def quicken() -> None:
    """Call this in a SuperNode's process, before it starts.

    Its loop sleeps 3 s whenever no message is there, and 0.5 s while a reply is being made. Flower
    has no setting for either.
    """
    from flwr.supernode import start_client_internal

    quicken_retries()
    polling = Polling()

    def sleep(seconds: float) -> None:
        if seconds < IDLE_SECONDS:
            polling.restart()
        polling.wait(seconds)

    vars(start_client_internal)["time"] = SimpleNamespace(**vars(time) | {"sleep": sleep})
