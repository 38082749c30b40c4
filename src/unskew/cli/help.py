"""Help under headings. Typer shows its panels only with rich, which is slow to import.

Later versions of Typer have a Click of their own, so none of Click's classes may be named.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import typer
import typer.core

typer.core.HAS_RICH = False  # else even plain help imports rich, and escapes its brackets

EVERYDAY, DATA, PRIVACY, MODEL, TRAINING, RESEARCH, CONNECTION, MACHINE = _FLAG_HEADINGS = (
    *("Options", "Data", "Privacy", "Method and backbone", "Training in rounds"),
    *("Research and simulation", "Connection", "Machine"),
)
Member = Callable[..., None] | typer.Typer
_FEW_FLAGS = 12
"""So few are read more easily as one list."""


class _Command(typer.core.TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows = [(p, row) for p in self.get_params(ctx) if (row := p.get_help_record(ctx))]
        flags = [(p, row) for p, row in rows if p.param_type_name == "option"]
        if len(flags) <= _FEW_FLAGS:
            super().format_options(ctx, formatter)
            return
        headed = [(getattr(p, "rich_help_panel", None) or EVERYDAY, row) for p, row in flags]
        _write(formatter, [("Arguments", row) for p, row in rows if (p, row) not in flags])
        _write(formatter, sorted(headed, key=lambda each: _FLAG_HEADINGS.index(each[0])))


class _Group(typer.core.TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        rows = [
            (getattr(command, "rich_help_panel", ""), (name, command.get_short_help_str(200)))
            for name, command in self.commands.items()
            if not command.hidden
        ]
        _write(formatter, rows)


def _write(formatter: Any, rows: Iterable[tuple[str, tuple[str, str]]]) -> None:
    sections = defaultdict(list)
    for heading, row in rows:
        sections[heading].append(row)
    for heading, section in sections.items():
        with formatter.section(heading):
            formatter.write_dl(section)


def group(help: str, sections: Mapping[str | None, Mapping[str, Member]]) -> typer.Typer:
    """The commands and groups by heading, in order. Those under None work, but are not listed."""
    app = typer.Typer(
        cls=_Group,
        help=help,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for heading, members in sections.items():
        for name, member in members.items():
            listing: dict[str, Any] = {"rich_help_panel": heading, "hidden": heading is None}
            if isinstance(member, typer.Typer):
                app.add_typer(member, name=name, **listing)
            else:
                app.command(name, cls=_Command, **listing)(member)
    return app
