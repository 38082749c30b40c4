"""From a folder to its report."""

import base64
import json
import re
import shutil
import tomllib
from xml.etree import ElementTree

import numpy as np
import pytest
from toy import QUICK, train
from typer.testing import CliRunner

import unskew
from unskew.cli import app
from unskew.reporting.blocks import Table
from unskew.reporting.formats import latex, markdown, render
from unskew.reporting.pages import read_page
from unskew.runs.config_file import checksum


def words_in(svg):
    return [text.strip() for text in ElementTree.fromstring(svg).itertext() if text.strip()]


def figures_in(html):
    found = re.findall(r'alt="([^"]*)"[^>]*base64,([^"]*)"', html)
    return {title: words_in(base64.b64decode(svg)) for title, svg in found}


@pytest.fixture
def copy(comparison, tmp_path):
    return shutil.copytree(comparison.path, tmp_path / "copy")


def rewrite_config(run, old, new):
    """As if the run had been made that way."""
    text = (run / "config.toml").read_text().replace(old, new)
    (run / "config.toml").write_text(text)
    manifest = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(manifest | {"config": checksum(tomllib.loads(text))}))


def score(folder, scores):
    """Make the comparison hold these runs: per method and seed, each site's accuracy."""
    listing = json.loads((folder / "comparison.json").read_text())
    listing["methods"] = dict.fromkeys(scores)
    templates, listing["runs"] = {run["method"]: run["run"] for run in listing["runs"]}, []
    for method, seeds in scores.items():
        for seed, accuracies in enumerate(seeds):
            run = shutil.copytree(folder / templates[method], folder / f"{method}{seed}")
            rewrite_config(run, "\nseed = 0", f"\nseed = {seed}")
            results = json.loads((run / "results.json").read_text())
            results["accuracy"]["own"] = np.mean(accuracies)
            for client, accuracy in zip(results["clients"].values(), accuracies, strict=True):
                client["accuracy"] = accuracy
            (run / "results.json").write_text(json.dumps(results))
            listing["runs"].append({"method": method, "run": run.name})
    (folder / "comparison.json").write_text(json.dumps(listing))
    return read_page(folder)


def test_a_comparison_writes_one_report_that_agrees_with_its_tables(comparison):
    assert list(comparison.path.rglob("report.html")) == [comparison.path / "report.html"]
    numbers = json.loads((comparison.path / "report.json").read_text())
    for row in comparison.rows:
        method = numbers["methods"][row["method"]]
        assert method["scores"]["own"]["mean"] == row["own"]
    sections = read_page(comparison.path)[1].sections
    assert list(sections) == ["Results", "Errors", "Data", "Training", "Features", "Convergence"]
    probes = sections["Features"][0].tables[0]
    assert [row[0] for row in probes.rows] == ["dfl invariant", "dfl specific", "local", "fedavg"]


def test_names_stay_text_in_the_page_and_its_figures(comparison, awkward_names):
    html = (comparison.path / "report.html").read_text()
    assert "<script" not in html
    assert "&lt;script&gt;alert(1)&lt;/script&gt;" in html
    figures = figures_in(html)
    shown = {"$x_1$", "_a|b"}
    assert shown < set(figures["What the sites hold: Sample images"])
    assert set(awkward_names) <= set(figures["The features in a plane: dfl specific, by site"])


def test_names_stay_text_in_markdown_and_latex():
    table = Table("50% off", ["site", "a_b"], [["<b>$x$|", "1 ± 2"], ["[1]\\input{x}", "~"]])
    assert markdown(table).splitlines()[2:] == [
        r"| site | a\_b |",
        "| :-- | --: |",
        r"| \<b\>\$x\$\| | 1 ± 2 |",
        r"| \[1\]\\input{x} | \~ |",
    ]
    lines = latex(table).splitlines()
    assert lines[2] == r"\caption{50\% off.}"
    assert lines[8:10] == [
        r"\textless{}b\textgreater{}\$x\$\textbar{} & 1 $\pm$ 2 \\",
        r"{[}1{]}\textbackslash{}input\{x\} & \textasciitilde{} \\",
    ]


def test_a_steady_lead_is_supported_and_each_clients_gain_is_paired(copy):
    alone = [[0.5, 0.5, 0.8], [0.6, 0.6, 0.9], [0.4, 0.4, 0.7]]
    dfl = [[0.7, 0.7, 0.7], [0.8, 0.83, 0.8], [0.6, 0.57, 0.6]]
    numbers, page = score(copy, {"local": alone, "dfl": dfl})
    assert page.headline == "dfl is best here, 10.0 points ahead of local"
    # The seeds alone would give 4.303 / sqrt(3) on either side. The few test examples add the rest.
    assert "support a lead: its 95% interval runs from +3.8 to +16.2" in page.answer[0]
    assert (
        "2 of 3 sites do better than by training alone; _a|b fares worst (-10.0)" in page.answer[1]
    )
    gains = [client["gain"]["mean"] for client in numbers["methods"]["dfl"]["clients"].values()]
    assert gains == pytest.approx([0.2, 0.2, -0.1])


@pytest.mark.parametrize(
    ("fedavg", "supported", "words"),
    [([0.9, 0.5, 0.7], False, "do not establish"), ([0.7, 0.7], None, "With 2 seeds that may be")],
)
def test_a_lead_that_may_be_luck_is_not_called_best(copy, fedavg, supported, words):
    scores = {"fedavg": [[each] * 3 for each in fedavg], "dfl": [[0.6] * 3] * len(fedavg)}
    numbers, page = score(copy, scores)
    assert page.headline == "fedavg leads, 10.0 points ahead of dfl"
    assert numbers["verdict"]["supported"] is supported
    assert words in page.answer[0]


def test_a_method_that_lacks_a_seed_is_marked_and_wins_nothing(copy):
    scores = {"local": [[0.5] * 3] * 3, "fedavg": [[0.6] * 3] * 3, "dfl": [[0.9] * 3] * 2}
    numbers, page = score(copy, scores)
    assert page.headline == "fedavg is best here, 10.0 points ahead of local"
    assert "dfl has 2 of 3 seeds (own, worst, shared). It is not ranked." in page.warnings
    methods, clients = (topic.tables[0] for topic in page.sections["Results"][:2])
    assert [row[:2] for row in methods.rows] == [
        ("fedavg", "60.0 ± 5.7"),
        ("local", "50.0 ± 5.7"),
        ("dfl", "90.0 ± 5.7*"),
    ]
    assert "2 of 3 seeds" in markdown(methods) and "2 of 3 seeds" in latex(methods)
    assert clients.columns[1:] == ["local", "fedavg", "dfl", "fedavg gain"]
    assert clients.rows[0][1:] == ("50.0", "60.0", "90.0*", "+10.0 ± 9.6, helps")
    assert numbers["methods"]["dfl"]["curves"]["validation"]["partial"]
    assert not numbers["methods"]["local"]["curves"]["validation"]["partial"]


def test_pooled_is_a_reference_and_does_not_compete(copy):
    rewrite_config(next(copy.glob("runs/fedavg/*")), 'method = "fedavg"', 'method = "pooled"')
    scores = {"local": [[0.5] * 3], "fedavg": [[0.9] * 3], "dfl": [[0.6] * 3]}
    assert score(copy, scores)[1].headline == "dfl leads, 10.0 points ahead of local"


def test_an_unfinished_comparison_shows_what_it_has(copy):
    (copy / "comparison.json").unlink()
    for name in ("results.json", "diagnostics.json"):
        next(copy.glob(f"runs/dfl/*/{name}")).unlink()
    numbers, page = read_page(copy)
    assert {numbers["verdict"]["best"], numbers["verdict"]["runner_up"]} == {"local", "fedavg"}
    assert page.answer[0] == "dfl has not finished: it has done 2 of 2 rounds."
    assert numbers["methods"]["dfl"]["curves"]["validation"]["round"] == [1, 2]


def test_a_coordinators_folder_needs_no_diagnostics_and_no_clients(tmp_path):
    run = train(tmp_path, method="fedavg")
    assert not (tmp_path / "report.html").exists()
    shutil.rmtree(tmp_path / "clients")
    report = unskew.report(tmp_path)
    assert report.numbers == json.loads((tmp_path / "report.json").read_text())
    sections = re.findall("<h2>(.*)</h2>", report.path.read_text())
    assert sections == ["Summary", "Test split", "Training"]
    curve = report.numbers["methods"]["fedavg"]["curves"]["validation"]
    assert curve["mean"] == [record["validation"] for record in run.history]
    traffic = [(record["bytes_up"] + record["bytes_down"]) / 1e6 for record in run.history]
    assert curve["megabytes"] == pytest.approx(np.cumsum(traffic))


def test_an_interrupted_run_renders_and_resuming_it_writes_the_report(tmp_path, monkeypatch):
    def interrupt(record):
        raise KeyboardInterrupt

    source = {"a": (np.eye(2, dtype=np.float32).repeat(20, 0), np.arange(2).repeat(20))}
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, source, rounds=4, diagnostics=True, callback=interrupt)
    assert read_page(tmp_path)[1].answer == ["dfl has not finished: it has done 2 of 4 rounds."]
    monkeypatch.setattr("unskew.reporting.output.render", lambda *_: {"svg": b""})
    unskew.resume(tmp_path, source)
    curves = json.loads((tmp_path / "report.json").read_text())["methods"]["dfl"]["convergence"]
    first, last = curves["gradient_norm"]["mean"]
    assert curves["running_mean"]["round"] == [1, 4]
    assert curves["running_mean"]["mean"] == pytest.approx([first, (first + last) / 2])


def test_many_clients_and_classes_stay_readable(tmp_path, no_automatic_report):
    rng = np.random.default_rng(0)
    source = {f"c{k}": (rng.random((90, 2), np.float32), np.arange(90) % 30) for k in range(30)}
    settings = QUICK | {"diagnostics": True, "rounds": 1, "width": 0.02}
    settings |= {"test_share": 0.4, "validation_share": 0.3}
    unskew.compare(source, out=tmp_path, methods=["local", "fedavg"], seeds=1, **settings)
    numbers, page = read_page(tmp_path)
    sample = numbers["methods"]["fedavg"]["sample"]
    assert (len(sample["clients"]), sample["classes"]) == (10, 20)
    topics = {topic.title: topic for topic in page.topics()}
    assert len(topics["Confusion"].tables[0].rows) == 20
    for title in ("Sites", "What the sites hold", "Confusion"):
        assert len(words_in(render(topics[title].figures[0], ["svg"])["svg"])) < 40


def test_the_command_exports_a_reproduction(copy):
    root = copy.parent
    series = {"dfl": {"x": [5, 10], "y": [91.0, 93.5]}}
    findings = {
        "tables": [
            {"title": "Scores", "columns": ["data", "dfl"], "rows": [["x", "9"]], "note": ""},
            {"title": "mean ± deviation", "columns": ["dfl"], "rows": [["9 ± 1.5"]], "note": ""},
        ],
        "sweeps": [{"title": "Sites", "x_label": "$n$", "y_label": "own", "series": series}],
        "comparisons": ["copy", "not begun", f"../{root.name}/copy"],
    }
    reproduction = {"format": 1, "title": "Table 1", "benchmarks": {"toy": findings}}
    (root / "reproduction.json").write_text(json.dumps(reproduction))
    (root / "paper").mkdir()
    (root / "paper" / "scores.tex").write_text("mine")
    with pytest.raises(unskew.InputError, match=r"scores\.tex already exists"):
        unskew.report(root, export=root / "paper")
    assert [path.read_text() for path in (root / "paper").iterdir()] == ["mine"]
    command = ["report", str(root), "--export", str(root / "paper"), "--overwrite"]
    result = CliRunner().invoke(app, command)
    assert result.stdout.startswith(f"Report: {root / 'report.html'}\n")
    html = (root / "report.html").read_text()
    assert "$n$" in figures_in(html)["Sweeps: Sites: own"]
    assert 'href="./copy/report.html"' in html
    assert list(json.loads((root / "report.json").read_text())["comparisons"]) == ["copy"]
    assert (root / "paper" / "sweeps-sites-own.png").read_bytes().startswith(b"\x89PNG")
    assert (root / "paper" / "sweeps-sites-own.pdf").read_bytes().startswith(b"%PDF")
    assert "| x | 9 |" in (root / "paper" / "scores.md").read_text()
    assert "| 9 (1.5) |" in (root / "paper" / "deviation-in-brackets.md").read_text()
    assert r"x & 9 \\" in (root / "paper" / "scores.tex").read_text()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("notes.txt", "", "holds no run"),
        ("comparison.json", "{", "damaged"),
        ("comparison.json", "{}", "damaged"),
        ("comparison.json", '{"runs": [{"method": "a", "run": "../b"}]}', "lies outside"),
        ("reproduction.json", '{"format": 99}', "Upgrade"),
    ],
)
def test_bad_folders_are_refused_in_words(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(unskew.InputError, match=message):
        unskew.report(tmp_path)
    assert not (tmp_path / "report.html").exists()
