"""The closed form as a method of its own."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from toy import assert_same, images, stored_weights, train, vectors

import unskew
from unskew.encoders.backbones import tiny

pytestmark = pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")


def probabilities(run, client, x):
    with torch.no_grad():
        return run.model(client)(torch.tensor(x)).softmax(1).numpy()


@pytest.fixture
def trunk(tmp_path):
    save_file(tiny((8, 8, 3), 1).state_dict(), tmp_path / "trunk.safetensors")
    return {"backbone": "tiny", "weights": str(tmp_path / "trunk.safetensors"), "image_size": 8}


def test_it_takes_no_step_and_owes_nothing_to_the_seed_or_the_rate(tmp_path):
    first = train(tmp_path / "first", method="dfl-linear")
    train(tmp_path / "second", method="dfl-linear", seed=5, lr=9.0, rounds=50, workers=2)
    assert first.results["steps"] == first.results["rounds"] == 0
    assert_same(stored_weights(tmp_path / "first"), stored_weights(tmp_path / "second"))


def test_the_specific_part_follows_a_sites_shift_where_the_shared_model_cannot(tmp_path):
    data = vectors((300, 300))
    data["b"][0][:, 0] += 6
    scores = train(tmp_path, data, method="dfl-linear").results["accuracy"]
    assert scores["worst"] > 0.8 and scores["own"] > scores["shared"] + 0.03


def test_alone_sends_nothing_and_does_not_depend_on_the_others(tmp_path):
    data = vectors()
    both = train(tmp_path / "both", data, method="local-linear")
    single = train(tmp_path / "single", {"a": data["a"]}, method="local-linear")
    assert both.results["megabytes"] < 1e-4
    assert_same(both.model("a").state_dict(), single.model("a").state_dict())


def test_class_weights_decide_whether_a_sites_prevalence_counts(tmp_path):
    """The features are noise, so the prior is all that there is."""
    rng = np.random.default_rng(0)
    data = {s: (rng.normal(size=(500, 4)), np.arange(500) % 10 == 0) for s in "ab"}
    data = {name: (x.astype(np.float32), y.astype(int)) for name, (x, y) in data.items()}
    for weights, expected in [("none", 0.1), ("balanced", 0.5), ({"1": 3}, 0.25)]:
        run = train(tmp_path, data, method="dfl-linear", class_weights=weights, overwrite=True)
        assert probabilities(run, "a", data["a"][0])[:, 1].mean() == pytest.approx(
            expected, abs=0.06
        )


@pytest.mark.parametrize("method", ["dfl-linear", "local-linear"])
@pytest.mark.parametrize("odd", ["one class", "three examples", "one example", "one point"])
def test_an_odd_site_gets_a_usable_model_and_spoils_no_other(tmp_path, method, odd):
    data = vectors((300, 300, 30))
    x, y = data["c"]
    data["c"] = {
        "one class": (x[y == 0], y[y == 0]),
        "three examples": (x[:3], y[:3]),
        "one example": (x[:1], y[:1]),
        "one point": (np.ones_like(x), y),
    }[odd]
    run = train(tmp_path, data, method=method)
    assert np.isfinite(probabilities(run, "c", x)).all()
    assert min(run.results["clients"][name]["accuracy"] for name in "ab") > 0.78
    if odd != "one point":
        own_x, own_y = data["c"]
        assert (probabilities(run, "c", own_x).argmax(1) == own_y).mean() > 0.6


def test_identical_features_everywhere_give_the_prior(tmp_path):
    x, y = np.full((40, 5), 7, np.float32), np.arange(40) % 2
    run = train(tmp_path, {"a": (x, y), "b": (x, y)}, preset="quick")
    for client in ("a", None):
        np.testing.assert_allclose(probabilities(run, client, x), 0.5, atol=1e-6)


def test_too_many_features_are_refused(tmp_path):
    with pytest.raises(unskew.InputError, match="at most 8,192 features"):
        train(tmp_path, vectors((6, 6), features=8193), method="dfl-linear")


def test_a_preset_on_vectors_needs_no_backbone_and_yields_to_other_settings(tmp_path):
    run = train(tmp_path / "first", preset="accurate", metric="auroc")
    assert (run.results["method"], run.results["metric"]) == ("dfl-linear", "auroc")
    assert not (run.path / "trunk.safetensors").exists()
    unskew.train(vectors(), out=tmp_path / "again", config=run.path / "config.toml")
    assert_same(stored_weights(run.path), stored_weights(tmp_path / "again"))


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [({"lora": 4}, "needs a trained backbone"), ({"unfreeze": 1}, "needs a trained backbone")],
)
def test_part_of_an_untrained_backbone_is_refused(tmp_path, settings, complaint):
    with pytest.raises(unskew.InputError, match=complaint):
        train(tmp_path, images(), backbone="tiny", **settings)
