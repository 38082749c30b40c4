"""The `unskew` command. Its modules import PyTorch only inside a command, so help is quick."""

import io
import os
import signal
import sys

import typer
import typer.core

from unskew.cli import (
    assess,
    cache,
    comparison,
    deploy,
    inspection,
    report,
    reproduction,
    train,
    using,
)
from unskew.errors import InputError, UnskewError, explaining_failures
from unskew.text import printable

typer.core.HAS_RICH = False  # else even plain help imports rich, and escapes its brackets

app = typer.Typer(
    help="Federated learning for sites whose data looks different.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (train, assess, comparison, reproduction, inspection, using, report, cache):
    app.add_typer(module.app)
app.add_typer(deploy.app, name="deploy")


class Interrupted(BaseException):
    """Ctrl-C or SIGTERM. Typer would turn KeyboardInterrupt into a silent exit."""


def _interrupt(*_: object) -> None:
    raise Interrupted


def _run() -> None:
    try:
        app(prog_name="unskew")
    finally:
        try:
            print(end="", flush=True)
        except OSError:
            # Else Python would try again as it exits, and print an error of its own.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise


def main() -> None:
    signal.signal(signal.SIGINT, _interrupt)
    signal.signal(signal.SIGTERM, _interrupt)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr has it
    try:
        with explaining_failures():
            _run()
    except BrokenPipeError:
        sys.exit(1)
    except UnskewError as error:
        typer.echo(f"Error: {printable(str(error))}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except Interrupted:
        sys.exit(
            "Interrupted. Go on with `unskew resume RUN` after `train`; else repeat the command."
        )
