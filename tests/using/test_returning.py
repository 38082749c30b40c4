"""A site adapts a run that has learned from its examples already."""

import shutil

import numpy as np
import pytest
from using.sites import train

import unskew

pytestmark = pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")


def noise(count, seed):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(count, 400)).astype(np.float32), rng.permutation(count) % 2


def sureness(run, site):
    return run.predict_proba(noise(500, 9)[0], site).max(1).mean()


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    sites = {name: noise(90, seed) for seed, name in enumerate("abc")}
    return train(sites, tmp_path_factory.mktemp("origin"), preset="quick")


@pytest.mark.parametrize("name", ["a", "A"])
def test_it_is_not_sure_of_random_labels(origin, tmp_path, name):
    assert sureness(unskew.adapt(origin, noise(90, 0), client=name, out=tmp_path), name) < 0.56


def test_under_another_name_its_examples_are_left_out_with_a_warning(origin, tmp_path):
    with pytest.warns(unskew.UnskewWarning, match="examples of a are left out, because new has"):
        adapted = unskew.adapt(origin, noise(90, 0), client="new", out=tmp_path)
    assert sureness(adapted, "new") < 0.56


def test_it_does_without_sums_from_which_it_cannot_be_taken_out(origin, tmp_path):
    copy = shutil.copytree(origin.path, tmp_path / "copy")
    shutil.rmtree(copy / "clients")
    with pytest.warns(unskew.UnskewWarning, match="already hold examples of a"):
        adapted = unskew.adapt(copy, noise(90, 0), client="a", out=tmp_path / "again")
    assert sureness(adapted, "a") < 0.56
