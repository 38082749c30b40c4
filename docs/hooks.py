"""MkDocs hooks that make the home page from the README, and the reference from the code.

A line such as `<!-- settings: rounds lr -->` becomes those settings' table, and `<!-- api: train
-->` that name's documentation. `*` stands for all that no other line of the kind names, so nothing
new is left out. A name that the code no longer has stops the build.
"""

import inspect
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files
from pydantic import BaseModel
from typing_extensions import is_typeddict

import unskew
from unskew.config.settings import Settings
from unskew.methods import METHODS

README = Path(__file__).parents[1] / "README.md"
PUBLIC = {name: getattr(unskew, name) for name in unskew.__all__}
PUBLIC |= {f"deploy.{name}": getattr(unskew.deploy, name) for name in unskew.deploy.__all__}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    text = README.read_text("utf-8")
    text = re.sub(r"\[([^]]+)]\((?!docs/|https?:|#)[^)]+\)", r"\1", text)  # not part of the site
    files.append(File.generated(config, "index.md", content=text.replace("](docs/", "](")))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    markdown = _fill(markdown, "settings", Settings.model_fields, _settings_table)
    markdown = _fill(markdown, "options", METHODS, _options_tables)
    markdown = _fill(markdown, "api", PUBLIC, _public_entries)
    return markdown.replace("<!-- returned types -->", _returned_entries())


def _fill(text: str, kind: str, known: Iterable[str], write: Callable[[list[str]], str]) -> str:
    marker = re.compile(rf"^<!-- {kind}: (.*?) -->$", re.M | re.S)
    named = {name for names in marker.findall(text) for name in names.split()}
    if unknown := named - {*known, "*"}:
        raise PluginError(f"The code has no such {kind}: {', '.join(sorted(unknown))}.")
    rest = " ".join(name for name in known if name not in named)
    return marker.sub(lambda match: write(match[1].replace("*", rest).split()), text)


def _settings_table(names: list[str]) -> str:
    return _table("Setting", Settings, names)


def _options_tables(methods: list[str]) -> str:
    sharing = defaultdict(list)
    for method in methods:
        options = METHODS[method].Options
        if options.model_fields:
            sharing[_table("Option", options, options.model_fields)].append(f"`{method}`")
    return "\n\n".join(f"### {' and '.join(names)}\n\n{table}" for table, names in sharing.items())


def _table(heading: str, model: type[BaseModel], names: Iterable[str]) -> str:
    lines = [f"| {heading} | Default | Meaning |", "|---|---|---|"]
    for name in names:
        default = model.model_fields[name].get_default(call_default_factory=True)
        shown = "unset" if default in (None, (), {}) else f"`{json.dumps(default)}`"
        lines.append(f"| `{name}` | {shown} | {_meaning(model, name)} |")
    return "\n".join(lines)


def _meaning(model: type[BaseModel], name: str) -> str:
    """A field that only changes an inherited default keeps the inherited description."""
    fields = (getattr(base, "model_fields", {}).get(name) for base in model.__mro__)
    text: str = next((field.description for field in fields if field and field.description), "")
    if not text:
        raise PluginError(f"{model.__qualname__}.{name} has no description.")
    choices = list(_choices(model.model_fields[name].annotation))
    if not all(choice in text for choice in choices):
        text += f" Values: {', '.join(f'`{choice}`' for choice in choices)}."
    return text.replace("|", r"\|")


def _choices(annotation: Any) -> Iterator[str]:
    for argument in get_args(annotation):
        yield from [str(argument)] if get_origin(annotation) is Literal else _choices(argument)


def _public_entries(names: list[str]) -> str:
    return "\n".join(f"::: unskew.{name}" for name in names)


def _returned_entries() -> str:
    """What the public functions return, and the typed dictionaries within that."""
    found: list[type] = []

    def visit(annotation: Any, is_returned: bool) -> None:
        for argument in get_args(annotation):
            visit(argument, is_returned)
        is_ours = inspect.isclass(annotation) and annotation.__module__.startswith("unskew.")
        if is_ours and annotation not in found and (is_returned or is_typeddict(annotation)):
            found.append(annotation)
            for member in _member_types(annotation):
                visit(member, is_returned=False)

    for function in filter(inspect.isfunction, PUBLIC.values()):
        visit(get_type_hints(function).get("return"), is_returned=True)
    return "\n".join(_returned_entry(kind) for kind in found if kind not in PUBLIC.values())


def _member_types(kind: type) -> Iterator[Any]:
    yield from get_type_hints(kind).values()
    for name, member in inspect.getmembers(kind):
        getter = getattr(member, "fget", None) or getattr(member, "func", None)
        if getter and not name.startswith("_"):
            yield get_type_hints(getter).get("return")


def _returned_entry(kind: type) -> str:
    options = {"show_root_full_path": False}
    if is_typeddict(kind):
        shown = ["show_if_no_docstring", "show_signature_annotations", "inherited_members"]
        options |= dict.fromkeys(shown, True)
    return f"::: {kind.__module__}.{kind.__qualname__}\n    options: {json.dumps(options)}"
