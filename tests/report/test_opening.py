"""What a run's report says first, and of each site."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from toy import vectors

import unskew
from unskew.cli.printing.runs import print_headline
from unskew.reporting.pages import read_page

pytestmark = pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")
STORED = Path(__file__).parents[1] / "stored/format-2"


def solve(out, source, **settings):
    settings = {"diagnostics": False, "device": "cpu", "workers": 1} | settings
    return read_page(unskew.train(source, out=out, **settings).path)


def noise(size=100):
    return np.random.default_rng(1).normal(size=(size, 6)).astype(np.float32), np.arange(size) % 3


def drawn(figure):
    axes = Figure().subplots()
    figure.draw(axes)
    return axes


def figure_of(page, topic, title):
    (found,) = (f for t in page.topics() if t.title == topic for f in t.figures if f.title == title)
    return found


def assert_nothing_is_empty(page):
    assert page.headline and page.answer
    assert all(page.sections.values())
    for table in (table for topic in page.topics() for table in topic.tables):
        assert table.rows and len(table.columns) > 1, table.title
    for figure in (figure for topic in page.topics() for figure in topic.figures):
        assert drawn(figure).has_data(), figure.title
    assert {card.anchor for card in page.cards} <= {None, *(t.anchor for t in page.topics())}


def test_it_opens_with_the_numbers_that_the_terminal_prints(tmp_path, capsys):
    numbers, page = solve(tmp_path, vectors((150, 90)), sensitivity={"1": 0.8})
    print_headline(tmp_path, unskew.load(tmp_path).results)
    printed = [line.split() for line in capsys.readouterr().out.splitlines()]
    scores, threshold = (topic.tables[0] for topic in page.sections["Summary"])
    for row in [*scores.rows, *(row[:4] for row in threshold.rows)]:
        assert " ".join(row).split() in printed
    _, _, mean, alone, *_ = scores.rows[-1]
    assert page.headline == f"The models average {mean}% balanced accuracy, against {alone}% alone"

    card = page.cards[0]
    assert scores.rows[0][2] == f"{card.score[:-1]} ({card.caption.split(', ')[1]})"
    facts = card.groups["Asked to find 80% of 1"]
    assert [fact.label for fact in facts] == ["Sensitivity", "Specificity", "Referred"]
    assert [f"{fact.value[:-1]} ({fact.detail})" for fact in facts] == list(threshold.rows[0][1:4])
    assert numbers["answers"]["a"]["examples"] == 150


def test_a_small_site_is_told_that_joining_helps(tmp_path):
    x, y = vectors((660,), features=60)["a"]
    _, page = solve(tmp_path, {"large": (x[:600], y[:600]), "small": (x[600:], y[600:])})
    assert page.answer[0] == "Joining is better than going alone at small."
    assert [card.verdict for card in page.cards] == ["No clear effect of joining", "Joining helps"]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ({"a": noise()}, "The model is no better than a constant answer"),
        (vectors((200,)) | {"b": noise()}, "but are no better than a constant answer at b"),
    ],
)
def test_a_useless_model_is_called_so_in_the_headline(tmp_path, source, words):
    _, page = solve(tmp_path, source)
    assert page.headline.endswith(words)
    assert page.cards[-1].verdict == "No better than a constant answer"


def test_a_class_keeps_its_colour_where_another_is_absent_and_roc_axes_are_whole(tmp_path):
    source = vectors((150, 150))
    source["b"] = tuple(each[source["b"][1] > 0] for each in source["b"])
    numbers, page = solve(tmp_path, source)
    colours = {}
    for site, classes in {"a": "012", "b": "12"}.items():
        axes = drawn(figure_of(page, site, "ROC curves"))
        assert axes.get_xlim() == axes.get_ylim() == (0, 1)
        legend, known = axes.get_legend(), numbers["answers"][site]["classes"]
        areas = [f" {name}: {known[name]['auroc']:.2f}" for name in classes]
        assert [text.get_text() for text in legend.get_texts()] == areas
        for name, line in zip(classes, legend.get_lines(), strict=True):
            assert colours.setdefault(name, line.get_color()) == line.get_color()
    assert len(set(colours.values())) == 3
    for fact in (fact for card in page.cards for facts in card.groups.values() for fact in facts):
        assert fact.colour == colours.get(fact.label)


def test_a_class_too_small_to_show_is_not_passed_over_in_silence(tmp_path):
    x, y = vectors((150,))["a"]
    y = np.where(np.arange(150) < 4, 3, y)
    numbers, page = solve(tmp_path / "plain", {"a": (x, y)})
    assert list(numbers["answers"]["a"]["classes"]) == ["0", "1", "2"]
    assert "may do worse" in page.cards[0].note
    assert page.sections["Summary"][0].tables[0].rows[0][-1].endswith("*")
    assert not re.search('true_positives|"of": [0-4],', json.dumps(numbers).replace("}", ","))
    _, page = solve(tmp_path / "asked", {"a": (x, y)}, sensitivity={"3": 0.9})
    assert "fewer than 5 scored examples of 3" in page.cards[0].note
    assert_nothing_is_empty(page)


@pytest.mark.parametrize(
    ("settings", "sections"),
    [
        ({}, ["Errors", "Data"]),
        ({"epsilon": 8}, ["Errors", "Data"]),
        ({"hold_out": "b"}, ["Data"]),
        ({"method": "fedavg", "rounds": 2, "width": 0.05}, None),
        ({"task": "regression"}, []),
        ({"task": "multi-label"}, []),
    ],
    ids=str,
)
def test_no_section_is_empty(tmp_path, no_automatic_report, settings, sections):
    targets = {"regression": lambda x: x[:, 0] + x[:, 1], "multi-label": lambda x: x[:, :3] > 1}
    source = vectors((120, 120))
    if target := targets.get(settings.get("task")):
        source = {name: (x, target(x)) for name, (x, _) in source.items()}
    _, page = solve(tmp_path, source, diagnostics=True, **settings)
    if sections is None:
        sections = ["Errors", "Data", "Training", "Features", "Convergence"]
    assert list(page.sections) == ["Summary", "Details", "Appraisal", "Test split", *sections]
    assert page.cards[0].groups
    assert_nothing_is_empty(page)


@pytest.mark.parametrize(
    ("run", "words"),
    [
        ("table", "The models average 78.9% balanced accuracy"),
        ("images-trained", "The models average 84.5% accuracy"),
        ("private-study/coordinator/run", "each site keeps its own scores"),
        ("private-study/coordinator/kits/leeds/run", "At leeds, the model reaches 77.7%"),
    ],
)
def test_a_stored_run_shows_what_it_has(run, words):
    numbers, page = read_page(STORED / run)
    assert words in page.headline
    assert all(site["constant"] for site in numbers["sites"].values() if site["score"])
    assert_nothing_is_empty(page)


def test_names_stay_text_in_the_cards(tmp_path, awkward_names, monkeypatch):
    monkeypatch.setattr("unskew.reporting.output.render", lambda *_: {"svg": b""})
    x, y = vectors((90,))["a"]
    solve(tmp_path, {"<b>a": (x, np.array(awkward_names)[y])}, sensitivity={awkward_names[1]: 0.5})
    html = unskew.report(tmp_path).path.read_text()
    assert "<script" not in html and "<b>a" not in html
    assert "Asked to find 50% of &lt;script&gt;" in html
    shutil.rmtree(tmp_path / "clients")
    assert "At &lt;b&gt;a, the model reaches" in unskew.report(tmp_path).path.read_text()
