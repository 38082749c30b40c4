"""dfl-linear at real sites: one reply holds sums, and each site solves for its own model."""

from dataclasses import replace

import pytest
import torch
from deploy.consortium import OPEN, SETTINGS, Consortium, Killed, assert_equal, is_work, weights
from safetensors.torch import save_file
from toy import images, vectors

import unskew
from unskew.deploy.site.consent import Consent
from unskew.encoders.backbones import tiny

SHARING = replace(OPEN, others=("moments",))
MACHINE = {"executor": "clients", "threads": 1, "workers": 1, "device": "cpu"}


@pytest.fixture
def trunk(tmp_path):
    save_file(tiny((8, 8, 3), 1).state_dict(), file := tmp_path / "trunk.safetensors")
    return {"backbone": "tiny", "weights": str(file), "image_size": 8, "width": 1}


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "dfl-linear", "layers": [1]},
        {"method": "dfl-linear", "lora": 2},
        {"method": "dfl", "freeze": True},
        {"method": "fedavg", "unfreeze": 1},
    ],
    ids=str,
)
def test_weights_equal_the_simulators(tmp_path, trunk, settings):
    sites = Consortium(tmp_path / "real", images((60, 66)), SHARING, **settings, **trunk)
    sites.run()
    run = unskew.train(sites.data, out=tmp_path / "run", **SETTINGS | MACHINE | settings | trunk)
    assert_equal(sites.weights(), weights(run.path, [run.path]))


def test_a_site_must_consent_and_sends_tensors_once(tmp_path):
    with pytest.raises(unskew.InputError, match="--share moments"):
        Consortium(tmp_path / "refusing", preset="quick")
    sites = Consortium(tmp_path / "real", consent=SHARING, preset="quick")
    sites.run()
    (reply,) = [answer for site, answer in sites.answered if site == "a" and answer.tensors]
    assert all(name.startswith("moments/") for name in reply.tensors)
    with pytest.raises(unskew.InputError, match="deploy keys revoke"):
        unskew.forget(sites.out, client="a", out=tmp_path / "new")


def test_a_rare_class_is_in_no_sum_but_in_the_sites_own_model(tmp_path):
    data = vectors((90, 90))
    x, y = data["a"]
    x[:4], y[:4] = x[:4] + 20, 3
    sites = Consortium(tmp_path, data, Consent(others=("moments",)), preset="quick")
    sites.run(classes=list("0123"))
    sent = next(a.tensors for site, a in sites.answered if site == "a" and a.tensors)
    assert sent["moments/counts"][3] == 0 and not sent["moments/sums"][3].any()
    assert sent["moments/between"].max() < 400
    assert unskew.load(tmp_path / "a").model("a")(torch.tensor(x[:4])).argmax(1).tolist() == [3] * 4


def test_a_site_that_withholds_its_moments_makes_dfl_start_from_nothing(tmp_path, trunk):
    sites = Consortium(tmp_path / "real", images((60, 66)), method="dfl", freeze=True, **trunk)
    results = sites.run()
    assert not any(name.startswith("moments/") for name in sites.names_sent("a"))
    assert not sites.weights()["shared"]["solved_invariant.head.weight"].any()
    assert results["accuracy"]["own"] > 0.6


@pytest.mark.parametrize("task", ["moments", "solve"])
def test_a_coordinator_that_dies_resumes_to_the_same_weights(tmp_path, task):
    unbroken = Consortium(tmp_path / "unbroken", consent=SHARING, preset="quick")
    unbroken.run()
    sites = Consortium(tmp_path / "broken", consent=SHARING, preset="quick")

    def die(site, question, answer):
        if is_work(question, task):
            raise Killed
        return answer

    sites.meddle, calm = die, sites.meddle
    with pytest.raises(Killed):
        sites.run()
    sites.meddle = calm
    sites.run()
    assert_equal(sites.weights(), unbroken.weights())


def test_a_site_that_sends_nothing_can_adapt_from_the_coordinators_folder(tmp_path):
    data = vectors((300, 300, 300), features=40)
    x, y = data.pop("c")
    sites = Consortium(tmp_path / "real", data, SHARING, preset="quick")
    sites.run()
    adapted = unskew.adapt(sites.out, (x[:9], y[:9]), client="c", out=tmp_path / "c")
    assert unskew.evaluate(adapted, (x[9:], y[9:]), client="c")["mean"]["accuracy"] > 0.75
