import csv
import warnings

import pytest
from toy import QUICK, vectors

import unskew
from unskew.methods import BASELINES


def compare(out, table=None, **settings):
    settings = QUICK | {"methods": ["fedavg"], "seeds": 1, "rounds": 1} | settings
    return unskew.compare(vectors((120, 120)), out=out, config={"compare": table or {}}, **settings)


def tried(out):
    rows = csv.DictReader((out / "tuning.csv").read_text().splitlines())
    return {row["setting"]: row["chosen"] == "True" for row in rows}


def test_a_grid_goes_on_until_its_best_value_has_a_worse_one_on_each_side(tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*the end of its grid")
        done = compare(tmp_path, {"extend": 8}, grid={"lr": [0.0001, 0.001]})
    *_, best, beyond = tried(tmp_path).items()
    assert list(tried(tmp_path))[:4] == ["lr=0.0001", "lr=0.001", "lr=0.01", "lr=0.1"]
    assert (best[1], beyond[1]) == (True, False)
    assert done.planned == done.finished == len(tried(tmp_path))


def test_a_best_value_at_the_end_of_its_grid_is_a_warning(tmp_path):
    with pytest.warns(
        unskew.UnskewWarning, match=r"fedavg is best at lr=0.01, the end of its grid"
    ):
        compare(tmp_path, {"extend": 1}, grid={"lr": [0.0001, 0.001]})


def test_a_grid_ends_at_the_bound_of_its_setting(tmp_path):
    compare(tmp_path, {"extend": 3}, grid={"momentum": [0.3, 0.9]}, lr=0.001)
    assert tried(tmp_path) == {"momentum=0.3": False, "momentum=0.9": True}


def test_named_baselines_are_added_and_alone_measured_against(tmp_path):
    done = compare(tmp_path, methods=["fedavg", "local"], baselines=["dfl"])
    marks = {row["method"]: row["baseline"] for row in done.rows}
    assert marks == {"dfl": True, "fedavg": False, "local": False}
    assert done.summary["best_baseline"] == "dfl"


def test_all_baselines_are_those_that_suit_the_data(tmp_path):
    with pytest.warns(unskew.UnskewWarning, match="fedfa is left out. fedfa changes feature maps"):
        done = compare(tmp_path, methods=["dfl"], baselines="all", dry_run=True)
    assert done.planned == len(BASELINES - {"fedfa"}) + 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"baselines": ["dito"]}, "Did you mean 'ditto'"),
        ({"methods": ["fedavg", "fedfa"]}, "feature maps"),
        ({"baselines": "all", "grid": {"methods.fedprox.mu": [-1, 1]}}, "mu = -1"),
        ({"method_settings": {"dfl": {"specific_weights": [-1]}}}, "specific_weights"),
        ({"track": "tensorbord"}, "Did you mean 'tensorboard'"),
        (
            {"methods": ["fedavg", "ditto"], "grid": {"methods.ditto.weight": [1, -1]}},
            "weight = -1",
        ),
    ],
)
def test_a_bad_setting_is_refused_before_any_run_starts(tmp_path, settings, message):
    with pytest.raises(unskew.InputError, match=message):
        compare(tmp_path, **settings)
    assert not (tmp_path / "runs").exists()


def test_whole_numbers_keep_their_ratio(tmp_path):
    compare(tmp_path, {"extend": 1}, grid={"local_steps": [8, 32]}, lr=0.0001)
    assert list(tried(tmp_path))[-1] == "local_steps=128"
