"""`assess`, and the same honesty in the intervals of `compare`."""

import json

import numpy as np
import pytest
from toy import QUICK, images, save_npz, vectors
from typer.testing import CliRunner

import unskew
from unskew.cli import app
from unskew.reporting.pages import read_page
from unskew.workflows.assess_splits import predict_splits
from unskew.workflows.choose_settings import choose_settings
from unskew.workflows.preparation import load_data, prepare

pytestmark = pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")


def alike():
    """Among 200 columns, the small site cannot find the three that matter."""
    return vectors((45, 600, 600), features=200)


def assess(tmp_path, data, **settings):
    return unskew.assess(data, out=tmp_path / "out", diagnostics=False, **settings).clients


def test_the_command_answers_for_each_site(tmp_path):
    data = vectors((30, 600, 600), features=150, seed=2)
    source, out = save_npz(tmp_path / "data", data), tmp_path / "out"
    result = CliRunner().invoke(app, ["assess", str(source), "--out", str(out)])
    assert result.exit_code == 0, result.output
    stored = json.loads((out / "assessment.json").read_text())
    assert (stored["metric"], stored["splits"]) == ("balanced-accuracy", 5)
    small, large = stored["clients"]["a"], stored["clients"]["b"]

    assert (small["verdict"], large["verdict"]) == ("helps", "unclear")
    assert small["gain"] == pytest.approx(small["joined"] - small["alone"])
    assert 0 < small["interval"][0] < small["gain"] < small["interval"][1]
    assert small["test_counts"] == [10, 10, 10] and large["test_counts"] == [200, 200, 200]
    assert large["value_to_others"] > small["value_to_others"]
    assert [point["examples"] for point in large["curve"]] == [48, 144, 480]
    assert large["curve"][0]["joined"] > large["curve"][0]["alone"] + 0.1
    assert large["curve"][-1]["alone"] == large["alone"]
    for text in (result.output, (out / "report.html").read_text()):
        assert "Joining helps a: it gains between" in text and "For b it is unclear" in text


def test_sites_with_nothing_in_common_are_not_told_that_it_helps(tmp_path):
    data = vectors((150, 150, 150))
    data = {name: (x, (y + turn) % 3) for turn, (name, (x, y)) in enumerate(data.items())}
    for site in assess(tmp_path, data).values():
        assert site["verdict"] == "unclear" and site["interval"][0] < 0 < site["interval"][1]
        assert site["as_stranger"] < 0.2 < 0.75 < site["joined"]


def test_a_class_of_two_examples_widens_the_interval(tmp_path):
    data = vectors((300, 300))
    x, y = data["b"]
    kept = (y < 2) | (np.arange(300) < 6)
    sites = assess(tmp_path, data | {"b": (x[kept], y[kept])})
    assert np.ptp(sites["a"]["interval"]) < 0.1 and np.ptp(sites["b"]["interval"]) > 0.35
    assert sites["b"]["test_counts"] == [100, 100, None]


def test_copies_stay_on_one_side_of_every_split(tmp_path):
    """The labels are random, so only a leak could predict them."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(60, 100)).astype(np.float32), np.arange(60) % 2
    sites = assess(tmp_path, {"a": (x.repeat(3, 0), y.repeat(3)), "b": (x, y)})
    assert max(site[kind] for site in sites.values() for kind in ("alone", "joined")) < 0.7


def test_five_splits_test_every_example_once_and_ten_twice():
    run_config = choose_settings({"preset": "quick", "class_weights": "balanced"})
    federation = load_data(vectors((31, 47)), run_config.settings)
    model = prepare(run_config, federation).build(federation.spec, len(federation.classes))
    for splits, times in [(5, 1), (10, 2)]:
        groups = np.concatenate(predict_splits(model, federation, splits)["b"].groups)
        assert np.unique(groups, return_counts=True)[1].tolist() == [times] * 47


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("metric", ["balanced-accuracy", "auroc"])
def test_a_tiny_site_is_unclear(tmp_path, size, metric):
    assessment = unskew.assess(vectors((size, 60)), out=tmp_path, metric=metric)
    assert assessment.clients["a"]["verdict"] == "unclear"
    assert (tmp_path / "report.html").exists()


@pytest.mark.parametrize(
    ("data", "settings", "complaint"),
    [
        (vectors((60,)), {}, "only the site a"),
        (vectors(), {"splits": 101}, "from 1 to 100"),
        (vectors(), {"method": "fedavg"}, "compare --vary-split"),
        (images(), {"backbone": "tiny", "freeze": False}, "compare --vary-split"),
        (vectors(), {"hold_out": "a"}, "takes no hold_out"),
        (vectors(), {"test_share": 0}, "needs test data"),
    ],
)
def test_refusals(tmp_path, data, settings, complaint):
    with pytest.raises(unskew.InputError, match=complaint):
        assess(tmp_path, data, **settings)


def test_it_does_not_overwrite_a_run(tmp_path):
    unskew.train(vectors(), out=tmp_path / "out", preset="quick", **QUICK)
    with pytest.raises(unskew.InputError, match="would overwrite"):
        assess(tmp_path, vectors())


def compare(tmp_path, data, **settings):
    methods = ["local-linear", "dfl-linear"]
    unskew.compare(data, out=tmp_path, methods=methods, preset="quick", **QUICK | settings)
    return read_page(tmp_path)[0]


def test_seeds_that_agree_do_not_make_a_comparison_certain(tmp_path):
    numbers = compare(tmp_path, alike(), seeds=3)
    small, large = (numbers["methods"]["dfl-linear"]["clients"][name]["gain"] for name in "ab")
    assert small["deviation"] == 0 and small["interval"] > 0.25 > 0.1 > large["interval"] > 0
    assert numbers["test_counts"]["a"] == [5, None, None]  # counts below 5 are hidden
    stored = json.loads((tmp_path / "comparison.json").read_text())
    assert stored["methods"]["dfl-linear"]["difference"]["interval"] > 0.08


def test_varying_the_split_tests_other_examples_and_narrows_the_interval(tmp_path):
    fixed = compare(tmp_path / "fixed", vectors((300, 300)), seeds=6)
    varied = compare(tmp_path / "varied", vectors((300, 300)), seeds=6, vary_split=True)
    splits = (tmp_path / "varied").glob("runs/*/*/clients/a/splits.csv")
    assert len({file.read_text() for file in splits}) == 6
    assert varied["methods"]["dfl-linear"]["scores"]["own"]["deviation"] > 0
    assert varied["verdict"]["lead"]["interval"] < fixed["verdict"]["lead"]["interval"]
