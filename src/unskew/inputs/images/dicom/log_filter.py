"""pydicom's warnings and log lines quote header values, so none of them may be shown."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pydicom.config import logger

_lock = threading.Lock()
_undo = ExitStack()
_readers = 0


@contextmanager
def silence() -> Iterator[None]:
    """Filters belong to the process, so the first thread in sets them and the last out resets."""
    global _readers
    with _lock:
        if not _readers:
            _undo.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", module=r"pydicom\b")
            _undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL + 1)
        _readers += 1
    try:
        yield
    finally:
        with _lock:
            _readers -= 1
            if not _readers:
                _undo.close()
