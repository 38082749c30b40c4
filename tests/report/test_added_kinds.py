"""Reports, comparisons and model cards of a task and an input that are not built in."""

import numpy as np
import pytest
from torch import nn
from toy import QUICK, train, vectors

import unskew
from unskew.inputs import INPUTS, Input
from unskew.reporting.pages import read_page
from unskew.runs.trained import open_run
from unskew.serving.card import model_card
from unskew.tasks import TASKS, Task

pytestmark = pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")
SETTINGS = {"task": "median", "width": 0.05}


@pytest.fixture(autouse=True)
def added(monkeypatch):
    """They are forgotten after each test, and so are not among other tests' choices."""
    for registry in (TASKS, INPUTS):
        monkeypatch.setattr(registry, "_added", dict(registry))

    class Median(Task):
        name, loss_name = "median", "absolute_error"
        shown, choices, always_defined = ("near_share", "mae"), ("near-share",), "mae"

        def loss(self, outputs, truth, class_weights):
            return (outputs - truth).abs().mean()

        def score(self, metric, predicted, decided, truth):
            errors = np.abs(predicted - truth)
            return float(np.mean(errors if metric == "mae" else errors < 1))

    class Signals(Input):
        name, suffixes = "signals", (".signal",)

        def decode(self, path, spec):
            return np.loadtxt(path)

        def network(self, shape, width):
            return nn.Sequential(nn.Flatten(), nn.Linear(np.prod(shape), 4))


def values():
    return {name: (x, x[:, 0]) for name, (x, _) in vectors().items()}


def test_a_run_shows_the_tasks_own_metrics_in_their_units(tmp_path):
    scores = train(tmp_path, values(), method="fedavg", **SETTINGS).results["clients"]["a"]
    page = read_page(tmp_path)[1]
    (table,) = page.sections["Test split"][0].tables
    assert table.columns[2:4] == ["near share (%)", "mae"]
    assert table.rows[0][2:4] == (f"{100 * scores['near_share']:.1f}", f"{scores['mae']:.4g}")
    assert page.cards[0].groups["Mae"][0].value == f"{scores['mae']:.4g}"
    stored = open_run(tmp_path)
    card = model_card(stored, "a", stored.rule("a"), ["value"])
    assert f"| mae | {scores['mae']:.4g} |" in card and "accuracy" not in card


def test_a_reproduction_of_a_task_without_accuracy_shows_its_metric(tmp_path, monkeypatch):
    monkeypatch.setattr("unskew.reporting.output.render", lambda *_: {"svg": b""})
    (protocol := tmp_path / "mine.toml").write_text(
        'title = "Mine"\nbenchmarks.one = { source = "demo", curves = ["validation_loss"] }'
    )
    settings = QUICK | SETTINGS | {"methods": ["fedavg"], "seeds": 1}
    done = unskew.reproduce(protocol, out=tmp_path / "out", source=values(), **settings)
    (table,), (row,) = done.tables, done.comparisons["one"].rows
    assert table["title"].startswith("one: test near share in %")
    assert table["rows"] == [["fedavg", "-", f"{100 * row['own']:.2f}", "1"]]
    assert read_page(done.path)[0]["sweeps"][0]["y_label"] == "validation absolute-error"


def test_an_added_input_is_diagnosed_and_reported(tmp_path, no_automatic_report):
    for site, (x, y) in vectors().items():
        for row, (signal, label) in enumerate(zip(x, y, strict=True)):
            (folder := tmp_path / "data" / site / str(label)).mkdir(parents=True, exist_ok=True)
            np.savetxt(folder / f"{site}{row}.signal", signal.reshape(2, 3))
    train(tmp_path / "run", tmp_path / "data", method="fedavg", diagnostics=True, show_images=True)
    numbers, page = read_page(tmp_path / "run")
    assert numbers["backbone"] == "native"
    assert {"Data", "Features", "Convergence"} < set(page.sections)
