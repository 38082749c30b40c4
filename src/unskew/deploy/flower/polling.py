"""How often to ask Flower for news, since it never pushes any."""

import time

SHORTEST = 0.04
DELAY = 0.05
"""The share of a long wait by which the news at its end may come late."""


class Polling:
    """Asks often just after something has happened, and more rarely the longer nothing does."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._since = time.monotonic()

    def wait(self, longest: float) -> None:
        time.sleep(min(longest, max(SHORTEST, DELAY * (time.monotonic() - self._since))))
