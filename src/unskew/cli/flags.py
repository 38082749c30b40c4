"""Command-line flags, made from the definitions of the settings."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer

from unskew.config.layers import parse_assignments, validate
from unskew.config.settings import Settings
from unskew.errors import InputError

SourceArgument = Annotated[
    str,
    typer.Argument(
        help="A benchmark's name, a folder, or a manifest or table (CSV, xlsx, Parquet)."
    ),
]
RunArgument = Annotated[Path, typer.Argument(help="A run folder.")]
ConfigOption = Annotated[Path | None, typer.Option(metavar="FILE.toml", help="A file of settings.")]
TrackOption = Annotated[
    list[str] | None,
    typer.Option(metavar="tensorboard|mlflow|wandb", help="Also log the scores there."),
]
SpreadOption = Annotated[
    str | None, typer.Option(metavar="local:N|slurm:N", help="Do the work in N jobs.")
]

NAMING_FLAGS = ("column", "ignore_column", "class_map")
DATA_FLAGS = ("task", *NAMING_FLAGS, "window", "image_size", "data_dir", "skip_unreadable")
DEALING_FLAGS = ("deal", "label_skew", "quantity_skew", "corruptions")
TRAINING_FLAGS = (
    *("preset", "backbone", "freeze", "unfreeze", "lora", "weights"),
    *("rounds", "patience", "local_epochs", "local_steps", "batch_size", "lr"),
    *("clients_per_round", "evaluate_every", "metric", "sensitivity", "seed", "hold_out"),
    *(*DEALING_FLAGS, "augment", "transform"),
    *("epsilon", "delta", "secure_sum"),
    *("executor", "workers", "device", "show_images", *DATA_FLAGS),
)

_REPEATED = {
    "column": "ROLE=NAME",
    "ignore_column": "NAME",
    "class_map": "OLD=NEW",
    "sensitivity": "CLASS=SHARE",
    "hold_out": None,
}
_LISTED = {"window": "CENTRE,WIDTH", "corruptions": "A,B", "augment": "A,B"}

Command = Callable[..., None]


def with_settings(*names: str, assignments: bool = True) -> Callable[[Command], Command]:
    """Give a command a flag for each named setting, and `--set` for all the others.

    The command's `settings` parameter receives those that the user gave.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            flags = {name: arguments.pop(name) for name in names}
            settings = parse_assignments(arguments.pop("assignments", None) or [])
            settings |= {name: value for name, value in flags.items() if value not in (None, [])}
            if "local_epochs" in settings and "local_steps" in settings:
                raise InputError("Give --local-epochs or --local-steps, not both.")
            validate(Settings, settings)  # now, before the seconds that PyTorch takes to load
            command(**arguments, settings=settings)

        parameters = inspect.signature(command).parameters
        added = [_flag(name) for name in names] + [_ASSIGNMENTS] * assignments
        every = [p for name, p in parameters.items() if name != "settings"] + added
        wrapper.__signature__ = inspect.Signature(every)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in every}
        return wrapper

    return decorate


def _parameter(name: str, kind: Any, option: Any) -> inspect.Parameter:
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _flag(name: str) -> inspect.Parameter:
    field = Settings.model_fields[name]
    kind: Any = field.annotation
    metavar = None
    if get_origin(kind) is Union:  # a Literal or None
        kind = get_args(kind)[0]
    if get_origin(kind) is Literal:
        kind, metavar = str, "|".join(get_args(kind))
    elif name in _REPEATED:
        kind, metavar = list[str], _REPEATED[name]
    elif name in _LISTED:
        kind, metavar = str, _LISTED[name]
    usual = ",".join(field.default) if isinstance(field.default, tuple) else field.default
    default = "" if usual in (None, "") or kind is bool else f"  [default: {usual}]"
    return _parameter(
        name, kind, typer.Option(help=f"{field.description}{default}", metavar=metavar)
    )


_ASSIGNMENTS = _parameter(
    "assignments",
    list[str],
    typer.Option("--set", metavar="KEY=VALUE", help="Any setting, such as methods.dfl.blend=0."),
)
