"""How long work says where it stands: records of the `unskew` logger, which the command draws."""

import logging

log = logging.getLogger("unskew")


def advance(task: str, done: int, total: int, note: str = "") -> None:
    log.info("%s %d/%d %s", task, done, total, note, extra={"progress": (task, done, total, note)})
