"""The reference pages leave nothing out, and the manual's links lead somewhere."""

import re
import runpy

import pytest
from docs.pages import DOCS, PAGES

import unskew
from unskew.config.settings import Settings
from unskew.methods import METHODS


@pytest.fixture(scope="module")
def fill_in():
    pytest.importorskip("mkdocs")
    return runpy.run_path(str(DOCS / "hooks.py"))["on_page_markdown"]


def rows(text, first_heading):
    """Each row of the tables with that first heading, as a name and the next cell."""
    tables = re.findall(rf"^\| {first_heading} \|.*\n.*\n((?:\|.*\n?)+)", text, re.M)
    cells = [line.strip("| ").split(" | ") for line in "".join(tables).splitlines()]
    return [(row[0].split("`")[1], row[1]) for row in cells]


def test_every_setting_is_listed_once_with_its_default(fill_in):
    listed = rows(fill_in((DOCS / "settings.md").read_text("utf-8")), "Setting")
    assert sorted(name for name, _ in listed) == sorted(Settings.model_fields)
    assert {("rounds", "`30`"), ("freeze", "`false`"), ("lr", "unset")} <= set(listed)


def test_every_option_of_a_method_is_listed(fill_in):
    page = fill_in((DOCS / "settings.md").read_text("utf-8"))
    listed = {
        method: [name for name, _ in rows(section, "Option")]
        for section in page.split("\n### ")
        for method in re.findall(r"`(.+?)`", section.partition("\n")[0])
    }
    options = {name: list(method.Options.model_fields) for name, method in METHODS.items()}
    assert listed == {name: own for name, own in options.items() if own}


def test_every_public_name_and_returned_type_is_in_the_api_reference(fill_in):
    page = fill_in((DOCS / "api.md").read_text("utf-8"))
    public, _, returned = page.partition("## Returned types")
    expected = [*unskew.__all__, *(f"deploy.{name}" for name in unskew.deploy.__all__)]
    assert sorted(re.findall(r"^::: unskew\.(\S+)$", public, re.M)) == sorted(expected)
    types = set(re.findall(r"^::: .*\.(\w+)$", returned, re.M))
    assert {"Assessment", "SiteAssessment", "Results", "Figures", "ResultRow"} <= types


def test_a_name_that_the_code_lacks_stops_the_build(fill_in):
    with pytest.raises(Exception, match="no such settings: epochs"):
        fill_in("<!-- settings: rounds epochs -->")


def test_every_method_is_described():
    described = rows((DOCS / "methods.md").read_text("utf-8"), "Method")
    assert sorted(name for name, _ in described) == sorted(METHODS)


@pytest.mark.parametrize("page", [p for p in PAGES if p.name == "README.md"], ids=["top", "below"])
def test_a_readme_links_to_files_that_exist(page):
    """MkDocs checks the links between the manual's own pages."""
    for target in re.findall(r"]\((?!https?:)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target
