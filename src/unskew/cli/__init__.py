"""The `unskew` command. Its modules import PyTorch only inside a command, so help is quick."""

import io
import os
import signal
import sys

import typer

from unskew.cli import comparison, deploy, regression, training, using
from unskew.cli.help import group
from unskew.cli.progress import Interrupted
from unskew.errors import InputError, UnskewError, explaining_failures
from unskew.text import printable

app = group(
    "Federated learning for sites whose data looks different.",
    {
        "From data to a model in use": {
            "inspect": training.inspect,
            "train": training.train,
            "predict": using.predict,
            "export": using.export,
            "deploy": deploy.app,
        },
        "Statistics for a paper": {"regress": regression.regress},
        "Working with runs": {
            "assess": training.assess,
            "evaluate": using.evaluate,
            "adapt": using.adapt,
            "forget": using.forget,
            "report": using.report,
            "resume": training.resume,
            "clear-cache": using.clear_cache,
        },
        "Research": {
            "compare": comparison.compare,
            "reproduce": comparison.reproduce,
            "table": comparison.table,
        },
    },
)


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
    except Interrupted as stop:
        sys.exit(printable(f"Interrupted. To go on, {str(stop) or 'repeat the command'}."))
