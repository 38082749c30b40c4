"""The closed form around every method that trains on a pretrained backbone."""

import numpy as np
import pytest
import torch
from deploy.consortium import assert_equal
from deploy.post import Study
from safetensors.torch import load_file
from toy import assert_same, images, stored_weights, train, vectors

import unskew
from unskew.methods import METHODS

pytestmark = pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")

TRAINED = [name for name in METHODS if not name.endswith("linear") and name != "fedfa"]
STILL = {
    "lr": 1e-9,
    "rounds": 1,
    "methods": {m: {"server_lr": 1e-9} for m in ("fedadam", "fedyogi")},
}
RUINOUS = {"lr": 1.0, "optimizer": "adamw", "weight_decay": 0.9, "select": "last"}
X = torch.rand(20, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def solved(tmp_path_factory, trunk):
    """The closed form on the frozen backbone, with the sites together and alone."""
    root, data = tmp_path_factory.mktemp("solved"), images((150, 150))
    return {m: train(root / m, data, method=m, **trunk) for m in ("dfl-linear", "local-linear")}


def assert_alike(first, second, client):
    torch.testing.assert_close(
        first.model(client)(X), second.model(client)(X), rtol=0.02, atol=0.05
    )


@pytest.mark.parametrize("method", TRAINED)
def test_on_a_frozen_backbone_every_method_starts_from_it(tmp_path, trunk, solved, method):
    run = train(tmp_path, images((150, 150)), method=method, freeze=True, **STILL, **trunk)
    if method == "fedproto":  # whose distances add to the logits without any training
        assert run.results["accuracy"]["own"] >= solved["dfl-linear"].results["accuracy"]["own"]
    else:
        assert_alike(run, solved["local-linear" if method == "local" else "dfl-linear"], "a")


@pytest.mark.parametrize("method", [m for m in [*TRAINED, "dfl-linear"] if m != "fdse"])
def test_under_unfreeze_every_method_starts_and_ends_with_it(tmp_path, trunk, solved, method):
    run = train(tmp_path, images((150, 150)), method=method, unfreeze=2, **STILL, **trunk)
    untuned = solved["local-linear" if method == "local" else "dfl-linear"]
    assert run.results["accuracy"]["own"] >= untuned.results["accuracy"]["own"] - 0.02 > 0.8
    if method != "fedproto":
        assert run.history[0]["validation"] > 0.8
    if method not in ("local", "fedproto"):
        assert_alike(run, untuned, None)


@pytest.mark.parametrize("part", [{"freeze": True}, {"unfreeze": 1}], ids=str)
def test_it_can_be_turned_off_for_all_methods_or_for_one(tmp_path, trunk, part):
    for name, off in enumerate(
        [{"closed_form": False}, {"methods": {"dfl": {"closed_form": False}}}]
    ):
        run = train(tmp_path / str(name), images(), method="dfl", **part, **off, **trunk)
        assert not any("solved" in name for name in stored_weights(run.path))


@pytest.mark.parametrize("method", ["fedavg", "fedprox", "dfl", "scaffold", "dfl-linear"])
@pytest.mark.parametrize("part", [{"unfreeze": 1}, {"lora": 2}], ids=str)
def test_only_what_trains_is_sent_and_the_model_is_whole(tmp_path, trunk, method, part):
    data = images()
    run = train(tmp_path / "run", data, method=method, lr=0.001, **trunk, **part)
    shared = load_file(run.path / "shared.safetensors")
    changes = {name: v for name, v in shared.items() if name.startswith("extractor.")}
    assert all(".changes." in name for name in changes)
    assert any(value.any() for name, value in changes.items() if name.endswith(".up"))
    whole = sum(v.numel() for v in load_file(trunk["weights"]).values())
    assert 0 < sum(v.numel() for v in changes.values()) < whole
    assert not [name for name in shared if "specific" in name]
    x, _ = data["a"]
    predicted = run.model("a")(torch.tensor(x).movedim(-1, 1) / 255).argmax(1)
    assert not any(".changes." in name for name in run.model("a").state_dict())
    assert predicted.tolist() == run.predict(x, "a").tolist()


def test_the_stages_before_the_last_stay_as_they_were(tmp_path, trunk):
    run = train(tmp_path / "run", images(), method="fedavg", unfreeze=1, lr=0.001, **trunk)
    before, after = load_file(trunk["weights"]), run.model().extractor.state_dict()
    changed = {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert len(changed) == 1 and changed != {next(iter(after)).split(".")[0]}


@pytest.mark.parametrize("method", ["dfl-linear", "fedavg", "ditto", "fenda", "dfl"])
def test_a_ruinous_rate_costs_no_model_its_score(tmp_path, trunk, solved, method):
    data = images((150, 150))
    run = train(tmp_path / "run", data, method=method, unfreeze=3, **RUINOUS, **trunk)
    untuned = solved["dfl-linear"]
    assert run.history[-1]["validation"] < 0.7
    assert run.results["accuracy"]["own"] >= untuned.results["accuracy"]["own"] - 0.02
    assert run.results["accuracy"]["shared"] >= untuned.results["accuracy"]["shared"] - 0.05


class Wrecking(unskew.Method):
    """Its server silences every unit of the backbone."""

    def merge(self, server, updates, rng):
        return server | {name: 0 * w - 9 for name, w in server.items() if name.endswith(".up")}


def test_a_wrecked_backbone_is_in_no_model_nor_in_a_new_sites(tmp_path, trunk, solved):
    run = train(
        tmp_path / "run", images((150, 150)), method=Wrecking, unfreeze=3, rounds=1, **trunk
    )
    assert_alike(run, solved["dfl-linear"], "a")
    assert_alike(run, solved["dfl-linear"], None)
    x, y = images((10, 10, 60))["c"]
    joined = unskew.adapt(run, (x[:30], y[:30]), client="c", out=tmp_path / "c", rounds=1)
    assert (joined.predict(x[30:], "c") == y[30:]).mean() > 0.8


def test_dfl_answers_with_the_mean_of_the_tuned_branch_and_the_untouched_one(
    tmp_path, trunk, solved
):
    run = train(
        tmp_path, images((150, 150)), preset="tuned", unfreeze=2, validation_share=0.15, **trunk
    )
    model = run.model("a")
    invariant, specific = model.branches(X)
    assert_same([model(X)], [(invariant + specific) / 2], 1e-5)
    torch.testing.assert_close(specific, solved["dfl-linear"].model("a")(X), rtol=0.02, atol=0.05)
    assert_same([model.extractor(X)], [run.model().extractor(X)])
    assert not torch.allclose(model.extractor(X), model.specific.extractor(X), atol=1e-3)


def test_fedbn_keeps_the_batch_norms_of_a_tuned_backbone_at_their_site(tmp_path, trunk):
    run = train(tmp_path, images(), method="fedbn", unfreeze=2, lr=0.001, **trunk)
    first, second = (run.model(site).extractor for site in "ab")
    differing = {n for n, w in first.named_parameters() if not w.equal(second.get_parameter(n))}
    layers = {type(first.get_submodule(name.rpartition(".")[0])) for name in differing}
    assert layers == {torch.nn.BatchNorm2d}


@pytest.mark.parametrize("method", ["fedbn", "fedfa"])
def test_a_method_that_lora_does_not_suit_says_so(tmp_path, trunk, method):
    with pytest.raises(unskew.InputError, match="--lora"):
        train(tmp_path, images(), method=method, lora=2, **trunk)


@pytest.mark.parametrize(
    ("given", "steps"),
    [
        ({}, 28 + 36),
        ({"local_epochs": 2}, 6 + 36),
        ({"methods": {"dfl": {"local_epochs": 1}}}, 3 + 18),
        ({"local_steps": 3}, 3 + 3),
        ({"local_steps": 3, "methods": {"dfl": {"fewest_steps": 7}}}, 7 + 36),
    ],
)
def test_a_small_site_takes_enough_steps_unless_told_how_many(tmp_path, trunk, given, steps):
    shares = {"validation_share": 0, "test_share": 0, "batch_size": 8, "rounds": 1}
    run = train(tmp_path, images((24, 144)), preset="tuned", **shares, **given, **trunk)
    assert run.results["steps"] == steps


@pytest.mark.parametrize("part", [{"freeze": True}, {"lora": 2}], ids=str)
def test_what_trains_can_be_chosen_in_the_methods_table(tmp_path, trunk, part):
    settings = {"preset": "tuned", "local_steps": 2, **trunk}
    plain = train(tmp_path / "plain", images(), **part, **settings)
    table = train(tmp_path / "table", images(), methods={"dfl": part}, **settings)
    assert_same(stored_weights(plain.path), stored_weights(table.path))


def test_a_tuned_run_resumes_to_the_same_end(tmp_path, trunk):
    def stop(record):
        raise KeyboardInterrupt

    settings = {"preset": "tuned", **trunk}
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "stopped", images(), callback=stop, **settings)
    resumed = unskew.resume(tmp_path / "stopped", images())
    whole = train(tmp_path / "whole", images(), **settings)
    assert_same(stored_weights(resumed.path), stored_weights(whole.path))


def test_random_labels_score_chance_after_tuning(tmp_path, trunk):
    rng = np.random.default_rng(0)
    data = {name: (x, rng.integers(3, size=len(y))) for name, (x, y) in images([500] * 2).items()}
    scores = train(tmp_path, data, preset="tuned", **trunk).results["balanced_accuracy"]
    assert max(scores["own"], scores["shared"]) < 0.42


def test_labels_that_were_learned_by_heart_make_no_model_sure(tmp_path, trunk):
    rng = np.random.default_rng(0)
    x = rng.integers(256, size=(3, 30, 8, 8, 3), dtype=np.uint8)
    data = {name: (x[k], rng.permutation(30) % 3) for k, name in enumerate("ab")}
    by_heart = {"lr": 0.003, "rounds": 4, "augment": (), "methods": {"dfl": {"transfer": 0}}}
    run = train(
        tmp_path, data, preset="tuned", validation_share=0, test_share=0, **by_heart, **trunk
    )
    assert (run.predict(x[0], "a") == data["a"][1]).mean() > 0.6
    assert max(run.predict_proba(x[2], site).max(1).mean() for site in ("a", "b", None)) < 0.45


def test_one_odd_image_barely_moves_a_tuned_models_answers(tmp_path, trunk):
    data, odd = images((150, 150)), images((150, 150))
    odd["b"][0][::149] = 255
    runs = [train(tmp_path / str(k), d, preset="tuned", **trunk) for k, d in enumerate([data, odd])]
    first, second = (run.predict(data["a"][0], "a") for run in runs)
    assert (first == second).mean() > 0.97


@pytest.mark.parametrize("task", ["regression", "multi-label"])
def test_tuned_does_the_other_tasks(tmp_path, trunk, task):
    def truth(y):
        return 10.0 * y if task == "regression" else np.stack([y > 0, y > 1], 1).astype(int)

    data = {name: (x, truth(y)) for name, (x, y) in images((90, 90)).items()}
    results = train(tmp_path, data, preset="tuned", task=task, **trunk).results
    assert min(results[results["metric"]][kind] for kind in ("own", "shared")) > 0.7


def test_tuned_takes_ten_exchanges_by_files_as_simulated(tmp_path, trunk, monkeypatch):
    monkeypatch.setattr("unskew.reporting.output.render", lambda *_: {"svg": b""})
    study = Study(tmp_path, images((60, 66, 72)), preset="tuned", **trunk)
    assert any(study.trip() for _ in range(11))  # the last needs no answer
    assert_equal(study.weights(), study.simulated(secure_sum="auto"))


def test_tuned_is_refused_for_vectors_where_dfl_trains_its_own_network(tmp_path):
    with pytest.raises(unskew.InputError, match="for images, and these are vectors"):
        unskew.train(vectors(), out=tmp_path / "refused", preset="tuned")
    run = unskew.train(vectors(), out=tmp_path / "run", method="dfl", diagnostics=False)
    assert len(run.history) == 30


@pytest.mark.parametrize("settings", [{"method": "dfl-linear"}, {"preset": "tuned"}], ids=str)
def test_unlabelled_images_take_a_new_sites_offset_out(tmp_path, trunk, settings):
    run = train(tmp_path / "run", images((150, 150)), **settings, **trunk)
    x, y = images([300])["a"]
    x[:, 1] += 80  # this scanner lights the row that stands for the first class
    joined = unskew.adapt(run, x, client="c", out=tmp_path / "c")
    assert (run.predict(x) == y).mean() + 0.1 < (joined.predict(x, "c") == y).mean() > 0.9
    assert joined.results["clients"]["c"]["centred"]


@pytest.mark.parametrize("classes", [[0], [1, 2]])
def test_a_mix_of_classes_is_not_taken_for_an_offset(tmp_path, solved, classes):
    run, (x, y) = solved["dfl-linear"], images([300])["a"]
    joined = unskew.adapt(run, x[np.isin(y, classes)], client="c", out=tmp_path / "c")
    assert joined.predict(x, "c").tolist() == run.predict(x).tolist()
    with pytest.raises(unskew.InputError, match="Only 1 of these images differ"):
        unskew.adapt(run, x[[0] * 40], client="c", out=tmp_path / "copies")
    with pytest.raises(unskew.InputError, match="Give at least 30"):
        unskew.adapt(run, x[:29], client="c", out=tmp_path / "few")


def faint(count, seed, shares=None):
    """Three classes that a model tells apart about two times in three."""
    random = np.random.default_rng(seed)
    x, y = random.integers(120, size=(count, 8, 8, 3)), random.choice(3, count, p=shares)
    x[np.arange(count), :, :, y] += 18
    return x.astype(np.uint8), y


def test_neither_one_class_nor_one_odd_image_misleads_the_centring(tmp_path, trunk):
    run = train(
        tmp_path / "run", {"a": faint(300, 0), "b": faint(300, 1)}, method="dfl-linear", **trunk
    )

    def answers(given, asked):
        return unskew.adapt(run, given, client="c", out=tmp_path / "c", overwrite=True).predict(
            asked, "c"
        )

    x, y = faint(300, 2, [1, 0, 0])
    assert (answers(x[:90], x) == y).mean() > (run.predict(x) == y).mean() - 0.1
    x = faint(300, 3)[0]
    with_red = np.r_[x[:45], np.full_like(x[:1], [255, 0, 0])]
    assert (answers(with_red, x) == answers(x[:45], x)).mean() > 0.97


@pytest.mark.filterwarnings("error:Only one class")
@pytest.mark.parametrize("settings", [{"method": "dfl-linear"}, {"preset": "tuned"}], ids=str)
def test_sites_too_small_to_describe_their_classes_cannot_centre(tmp_path, trunk, settings):
    run = train(tmp_path / "run", images((30, 30)), **settings, **trunk)
    with pytest.raises(unskew.InputError, match="too few patients of each class"):
        unskew.adapt(run, images([60])["a"][0], client="c", out=tmp_path / "c")


def test_without_transfer_the_invariant_branch_is_fedavgs_own_model(tmp_path, trunk):
    settings = {"preset": "tuned", "methods": {"dfl": {"transfer": 0}}, **trunk}
    dfl = train(tmp_path / "dfl", images((90, 90)), **settings)
    fedavg = train(tmp_path / "fedavg", images((90, 90)), method="fedavg", **settings)
    assert_same([dfl.model("a").branches(X)[0]], [fedavg.model("a")(X)], 1e-4)
    assert_same([dfl.model()(X)], [fedavg.model()(X)], 1e-5)
    styled = train(tmp_path / "styled", images((90, 90)), preset="tuned", **trunk)
    assert not torch.allclose(styled.model()(X), fedavg.model()(X), atol=1e-2)


def test_a_method_that_alone_would_lack_the_start_is_refused(tmp_path, trunk):
    class Unnamed(unskew.Method):
        def network(self):
            head = torch.nn.Linear(self.task.features, self.task.classes)
            return torch.nn.Sequential(self.task.extractor(), head)

    given = {"method": Unnamed, "unfreeze": 1, **trunk}
    with pytest.raises(unskew.InputError, match="closed_form=false"):
        train(tmp_path / "refused", images(), **given)
    assert train(tmp_path / "plain", images(), closed_form=False, **given).results["steps"]
