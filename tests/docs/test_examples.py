"""The commands, settings files and Python in the docs agree with the product."""

import json
import re
import shlex
import tomllib
from contextlib import suppress
from itertools import takewhile

import click
import pytest
import typer
from docs.pages import PAGES, blocks, code_in_sentences
from using.sites import train, vectors

import unskew
from unskew.cli import app
from unskew.cli.comparison import comparison_arguments
from unskew.config.layers import parse_assignments
from unskew.config.plugins import is_plugin
from unskew.config.settings import Settings
from unskew.deploy.site.policy import Policy
from unskew.research.options import read_options
from unskew.workflows.choose_settings import choose_settings

COMMAND = typer.main.get_command(app)
RUN_FROM_TOP_TO_BOTTOM = {"tutorial.md", "new-method.md"}
"""Each of these has a test_guide.py of its own."""


def on_every_page(find):
    found = [(page.name, example) for page in PAGES for example in find(page)]
    assert found
    return [pytest.param(example, id=f"{name}: {example[:50]!r}") for name, example in found]


def commands_in_blocks(page):
    lines = "".join(blocks(page, "sh", "console")).replace("\\\n", " ")
    return re.findall(r"^(?:\$ |\S*/)?(unskew .*)", lines, re.M)


def commands_in_sentences(page):
    spans = [span for span in code_in_sentences(page) if span.startswith("unskew ")]
    return sorted({re.sub(r"[][]| --help", "", span) for span in spans})


def check_settings(values):
    """The code of a user's own method or backbone is not at hand, and nor is an earlier run."""
    values = {key: value for key, value in values.items() if key != "init"}
    if "dictionary" in values:  # the reader's own file
        values = values | {"dictionary": {"fields": []}}
    choose_settings({k: v for k, v in values.items() if not (isinstance(v, str) and is_plugin(v))})


def check_command(line):
    words = shlex.split(line, comments=True)[1:]
    command, words = COMMAND, list(takewhile(lambda word: word not in {">", "|", "&"}, words))
    while isinstance(command, click.Group) and words:
        _, command, words = command.resolve_command(click.Context(command), words)
    if isinstance(command, click.Group):
        return
    given = command.make_context(command.name, words).params
    given = {name: value for name, value in given.items() if value not in (None, (), [])}
    names = given.pop("methods", "").split(",")
    flags = {name: value for name, value in given.items() if name in Settings.model_fields}
    flags |= {"task": "survival"} if command.name == "predict" and "times" in flags else {}
    check_settings(parse_assignments(given.get("assignments", [])) | flags)
    for name in filter(None, names) if command.name != "table" else ():
        check_settings({"method": name})
    check_grid(
        comparison_arguments(None, None, None, given.get("grid"), None, False, {})["grid"] or {}
    )


def check_grid(grid, prefix=""):
    for key, values in grid.items():
        for value in values:
            check_settings(parse_assignments([f"{prefix}{key}={json.dumps(value)}"]))


@pytest.mark.parametrize("line", on_every_page(commands_in_blocks))
def test_a_command_is_whole_and_valid(line):
    check_command(line)


@pytest.mark.parametrize("line", on_every_page(commands_in_sentences))
def test_a_command_in_a_sentence_is_valid_as_far_as_it_goes(line):
    with suppress(click.MissingParameter):
        check_command(line)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("unskew deploy start study", "No such command"),
        ("unskew train", "source"),
        ("unskew train sites --out run --epochs 3", "No such option"),
        ("unskew train sites --out run --metric recall", "metric"),
        ("unskew train sites --out run --set methods.fedprox.nu=1", "nu"),
        ("unskew compare sites --out run --methods fedavg,fedsgd", "fedsgd"),
        ("unskew compare sites --out run --grid rate=0.1,1", "rate"),
    ],
)
def test_a_wrong_command_would_be_noticed(line, complaint):
    with pytest.raises((click.UsageError, unskew.InputError), match=complaint):
        check_command(line)


@pytest.mark.parametrize("text", on_every_page(lambda page: blocks(page, "toml")))
def test_a_toml_block_holds_valid_settings(text):
    values = tomllib.loads(text)
    if text.startswith("# policy.toml"):
        assert Policy(**values).approved
        return
    options = read_options(values)
    values.pop("compare", None)
    for method in options.methods:
        check_settings(values | {"method": method})
    check_settings(values)
    check_grid(options.grid)
    for method, grid in options.grids.items():
        check_grid(grid, f"methods.{method}.")


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if p.name not in RUN_FROM_TOP_TO_BOTTOM and blocks(p, "python")],
    ids=lambda page: page.name,
)
def test_the_python_on_a_page_runs(page, tmp_path, monkeypatch):
    """A page may assume two sites' arrays, and a finished run in `results`."""
    monkeypatch.chdir(tmp_path)
    sites = {"leeds": vectors(40, 0), "porto": vectors(40, 1)}
    train(sites, "results", width=0.1, rounds=1)
    variables = {"unskew": unskew}
    for name, (x, y) in sites.items():
        variables |= {f"x_{name}": x, f"y_{name}": y}

    def briefly(source, train=unskew.train, **given):
        return train(source, **given | {"rounds": 1, "workers": 1, "diagnostics": False})

    monkeypatch.setitem(vars(unskew), "train", briefly)
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), variables)
