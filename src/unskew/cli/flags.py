"""The flags that commands share, and those that are made from the definitions of the settings."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer

from unskew.cli.help import DATA, EVERYDAY, MACHINE, MODEL, PRIVACY, RESEARCH, TRAINING
from unskew.config.layers import parse_assignments, validate
from unskew.config.settings import Settings
from unskew.errors import InputError

Command = Callable[..., None]


def option(metavar: str, help: str, heading: str = EVERYDAY, *names: str, **more: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel=heading, **more)


def switch(name: str, help: str, heading: str = EVERYDAY) -> Any:
    """A flag with no value and no --no- form."""
    return typer.Option(name, help=help, rich_help_panel=heading)


def site_option(help: str) -> Any:
    return option("NAME", help, EVERYDAY, "--site", "--client")


def names_in(listed: str | None) -> list[str] | None:
    return None if listed is None else [name.strip() for name in listed.split(",") if name.strip()]


Source = Annotated[
    str,
    typer.Argument(help="A folder, a table or manifest (CSV, xlsx, Parquet), or a benchmark."),
]
Run = Annotated[Path, typer.Argument(help="A run folder.")]
NewRun = Annotated[Path, option("DIR", "The run folder to make.")]
Overwrite = Annotated[bool, switch("--overwrite", "Replace a run that is already in --out.")]
Config = Annotated[Path | None, option("FILE.toml", "A file of settings, which flags override.")]
Json = Annotated[bool, switch("--json", "Print JSON, with every detail.")]
Track = Annotated[
    list[str] | None,
    option("TRACKER", "Also log the scores to tensorboard, mlflow or wandb.", RESEARCH),
]
Spread = Annotated[str | None, option("local:N|slurm:N", "Do the work in N jobs.", MACHINE)]
FAMILY = "linear|logistic|poisson|cox", "The kind of regression.  [default: from the outcome]"
MinCount = Annotated[
    int, option("N", "The fewest patients behind anything that leaves a site.", PRIVACY, min=1)
]
MIN_COUNT = 5
OwnMethod = Annotated[
    str | None, option("MODULE:NAME", "Your own method, if the run uses one.", MODEL)
]
OwnBackbone = Annotated[
    str | None, option("MODULE:NAME", "Your own backbone, if the run uses one.", MODEL)
]

_FLAGS_BY_HEADING = {
    EVERYDAY: ("preset", "task", "column", "metric", "sensitivity", "skip_unreadable"),
    DATA: (
        *("per", "dictionary", "ignore_column", "class_map", "subgroup", "times", "window"),
        "image_size",
    ),
    PRIVACY: ("epsilon", "delta", "trusted_sites", "secure_sum", "show_images"),
    MODEL: ("method", "backbone", "weights", "init", "freeze", "unfreeze", "lora"),
    TRAINING: (
        *("rounds", "patience", "lr", "batch_size", "local_epochs", "local_steps"),
        *("clients_per_round", "evaluate_every", "augment", "transform", "seed"),
    ),
    RESEARCH: ("hold_out", "deal", "label_skew", "quantity_skew", "corruptions", "data_dir"),
    MACHINE: ("device", "workers", "executor"),
}
_REPEATED = {
    "column": "ROLE=NAME",
    "ignore_column": "NAME",
    "class_map": "OLD=NEW",
    "sensitivity": "CLASS=SHARE",
    "hold_out": "SITE",
    "subgroup": "NAME[=CUT,CUT]",
}
_TEXTS = {"window": "CENTRE,WIDTH", "corruptions": "A,B", "augment": "A,B", "times": "A,B"}
_TEXTS |= {
    "dictionary": "FILE",
    "weights": "FILE",
    "init": "RUN",
    "data_dir": "DIR",
    "transform": "MODULE:NAME",
}
_NO_ONE_DEFAULT = {"method", "metric"}

NAMING_FLAGS = ("column", "ignore_column", "class_map")
READING_FLAGS = ("task", "per", "dictionary", *NAMING_FLAGS, "window", "image_size", "data_dir")
DEALING_FLAGS = ("deal", "label_skew", "quantity_skew", "corruptions")


def all_flags_but(*names: str) -> list[str]:
    return [name for flags in _FLAGS_BY_HEADING.values() for name in flags if name not in names]


def with_settings(
    *names: str, assignments: bool = True, defaults: bool = True
) -> Callable[[Command], Command]:
    """Give a command a flag for each named setting, and with `assignments`, `--set` for any.

    The command's `settings` parameter receives those that the user gave. Turn `defaults` off
    where they come from elsewhere than `Settings`, so that the help does not show them.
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

        every = [p for p in inspect.signature(command).parameters.values() if p.name != "settings"]
        every += [
            _flag(name, heading, defaults)
            for heading, flags in _FLAGS_BY_HEADING.items()
            for name in flags
            if name in names
        ]
        every += [_ASSIGNMENTS] * assignments
        wrapper.__signature__ = inspect.Signature(every)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in every}
        return wrapper

    return decorate


def _flag(name: str, heading: str, show_default: bool) -> inspect.Parameter:
    field = Settings.model_fields[name]
    kind: Any = field.annotation
    if get_origin(kind) in (Union, UnionType):  # with None
        kind = get_args(kind)[0]
    if name in _REPEATED:
        kind, metavar = list[str], _REPEATED[name]
    elif name in _TEXTS:
        kind, metavar = str, _TEXTS[name]
    elif get_origin(kind) is Literal:
        kind, metavar = str, "|".join(get_args(kind))
    else:
        metavar = {int: "N", float: "NUMBER"}.get(kind, "NAME")
    help = str(field.description) + " Repeat it for more." * (name in _REPEATED)
    usual = ",".join(field.default) if isinstance(field.default, tuple) else field.default
    if (
        show_default
        and usual not in (None, "")
        and kind is not bool
        and name not in _NO_ONE_DEFAULT
    ):
        help += f"  [default: {usual}]"
    return _parameter(name, kind, option(metavar, help, heading))


def _parameter(name: str, kind: Any, flag: Any) -> inspect.Parameter:
    annotation = Annotated[kind | None, flag]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


_ASSIGNMENTS = _parameter(
    "assignments",
    list[str],
    option(
        "KEY=VALUE", "Give a setting that has no flag, as in test_share=0.3.", EVERYDAY, "--set"
    ),
)
