"""How long work says where it stands: records of the `unskew` logger, which the command draws."""

import logging
import time

IMPORTED_AT = time.time()
"""A source file that is newer may differ from the code that was loaded from it."""
log = logging.getLogger("unskew")


def advance(task: str, done: int, total: int, note: str = "") -> None:
    log.info("%s %d/%d %s", task, done, total, note, extra={"progress": (task, done, total, note)})
