"""Progress and warnings on stderr: live on a terminal, plain lines otherwise."""

import logging
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from unskew.errors import UnskewWarning
from unskew.progress import log
from unskew.text import printable

if TYPE_CHECKING:
    from rich.live import Live

SECONDS_BETWEEN_LINES = 5


class Interrupted(BaseException):
    """Ctrl-C or SIGTERM, with any advice on going on. Typer would silence a KeyboardInterrupt."""


class _Display(logging.Handler):
    def __init__(self, live: "Live") -> None:
        super().__init__()
        self.live = live
        self.began: dict[str, tuple[float, int]] = {}
        self.last_line = 0.0
        self.warned: set[str] = set()

    def say(self, text: str, style: str | None = None) -> None:
        self.live.console.print(printable(text), style=style, soft_wrap=True)

    def warn(self, message: Warning | str, *_: object) -> None:
        if str(message) not in self.warned:
            self.warned.add(str(message))
            self.say(f"Warning: {message}", "yellow")

    def emit(self, record: logging.LogRecord) -> None:
        if not hasattr(record, "progress"):
            self.say(record.getMessage())
            return
        task, done, total, note = record.progress
        now = time.monotonic()
        since, start = self.began.setdefault(task, (now, done))
        status = [f"{task} {done}/{total}"]
        if done >= total:
            del self.began[task]
        elif done > start:
            left = (now - since) / (done - start) * (total - done)
            status.append(f"{timedelta(seconds=round(left))} left")
        line = "  ".join([*status, note]).rstrip()
        if self.live.is_started:
            from rich.progress_bar import ProgressBar
            from rich.table import Table

            row = Table.grid(padding=(0, 2))
            row.add_row(ProgressBar(total, done, width=24), printable(line))
            self.live.update(row, refresh=True)
        elif done >= total or (done and now - self.last_line >= SECONDS_BETWEEN_LINES):
            self.last_line = now
            self.say(line)


@contextmanager
def showing_progress() -> Iterator[None]:
    from rich.console import Console
    from rich.live import Live

    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    # No refresh thread: one that held a lock while workers fork would hang them.
    live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
    display = _Display(live)
    log.addHandler(display)
    log.setLevel(logging.INFO)
    try:
        if console.is_terminal:
            live.start()
        with warnings.catch_warnings():
            warnings.simplefilter("always", UnskewWarning)
            warnings.showwarning = display.warn  # type: ignore[assignment]
            yield
    finally:
        live.stop()
        log.removeHandler(display)
