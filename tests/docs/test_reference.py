"""The reference pages leave nothing out, and give the defaults that the code has."""

import re

from docs.pages import DOCS

import unskew
from unskew.config.layers import parse_assignments
from unskew.config.settings import Settings
from unskew.inputs import InputSpec
from unskew.methods import METHODS
from unskew.workflows.choose_settings import choose_settings


def column(page, first_heading, number=1):
    """By each row's name, a column of the tables with that first heading. Words count as None."""
    text = (DOCS / page).read_text("utf-8")
    tables = re.findall(rf"^\| {first_heading} \|.*\n.*\n((?:\|.*\n)+)", text, re.M)
    rows = [line.strip("| ").split(" | ") for line in "".join(tables).splitlines()]
    return {row[0].split("`")[1]: value_in(row[number]) for row in rows}


def value_in(cell):
    return parse_assignments([f"v={cell.strip('`')}"])["v"] if cell.startswith("`") else None


def test_every_setting_is_listed_with_its_default():
    defaults = Settings().model_dump(mode="json", exclude={"methods"}) | {"hold_out": None}
    trained = choose_settings({"method": "dfl"})
    for_images = choose_settings(
        trained.given, InputSpec((32, 32, 3), kind="images"), clients=2
    ).settings
    defaults |= for_images.model_dump(include={"lr", "class_weights"})
    defaults["preset"] = choose_settings({}).settings.preset
    assert column("settings.md", "Setting") == defaults


def test_every_option_of_a_method_is_listed_with_its_default():
    options = {name: method.Options().model_dump(mode="json") for name, method in METHODS.items()}
    assert column("settings.md", "Option of `dfl`") == options.pop("dfl")
    assert column("settings.md", "Option", 1) == options.pop("dfl-alternating")
    assert column("settings.md", "Option", 2) == options.pop("dfl-paper")
    assert column("settings.md", "Method and option") == {
        f"{method}.{name}": value for method, own in options.items() for name, value in own.items()
    }


def test_every_method_is_described():
    assert column("method.md", "Method").keys() == METHODS.keys()


def test_every_public_name_is_in_the_api_reference():
    listed = re.findall(r"^::: unskew\.(\w+)$", (DOCS / "api.md").read_text("utf-8"), re.M)
    assert sorted(listed) == sorted(unskew.__all__)
