import inspect
import json
import shutil
import warnings

import numpy as np
import pytest
import torch
import typer
from patients import table
from safetensors.torch import load_file
from using.sites import files_in, images, stdout, train, vectors, write_site

import unskew
from unskew import InputError
from unskew.cli import app
from unskew.errors import Diverged
from unskew.workflows.adaptation import ADJUSTABLE


def accuracy(run, data, client=None):
    return unskew.evaluate(run, data, client=client)["mean"]["accuracy"]


def own_weights(run, client="new"):
    return load_file(run.path / "clients" / client / "model.safetensors")


def test_unlabelled_data_changes_the_statistics_and_nothing_else(vector_run, tmp_path):
    x, _ = vectors(100, 3, offset=10)
    adapted = unskew.adapt(vector_run, x, client="new", out=tmp_path)
    shared, own = load_file(vector_run.path / "shared.safetensors"), own_weights(adapted)
    changed = {name for name in own if not own[name].equal(shared[name])}
    assert changed == {"extractor.0.running_mean", "extractor.0.running_var"}
    assert own["extractor.0.running_mean"] == pytest.approx(x.mean(0), rel=1e-4)
    assert adapted.results["accuracy"]["own"] is None

    later = vectors(200, 4, offset=10)
    assert accuracy(adapted, later) < 0.6
    assert accuracy(adapted, later, "new") > 0.7


@pytest.mark.parametrize("label", [0, 1])
def test_another_mix_of_classes_is_no_offset_in_vectors(vector_run, tmp_path, label):
    x, y = vectors(200, 3)
    np.savez(tmp_path / "site.npz", x=x[y == label])
    out = tmp_path / "new"
    text = stdout("adapt", vector_run.path, tmp_path / "site.npz", "--site", "new", "--out", out)
    assert "no clear offset on 100" in text
    assert list(unskew.predict(out, x, client="new")) == list(unskew.predict(vector_run, x))


def test_only_the_column_in_other_units_takes_the_sites_statistics(vector_run, tmp_path):
    x, y = vectors(400, 3)
    x, moved = x[y == 1], x[y == 1] * [1, 1, 1, 18] + [0, 0, 0, 90]
    adapted = unskew.adapt(vector_run, moved, client="new", out=tmp_path)
    ill = np.ones(200, int)
    assert accuracy(adapted, (moved, ill), "new") == pytest.approx(
        accuracy(vector_run, (x, ill)), abs=0.03
    )


def test_images_of_one_class_give_the_sites_look_and_keep_their_class(tmp_path):
    source = {name: images(120, seed) for seed, name in enumerate("ab")}
    run = train(source, tmp_path / "run", method="fedavg", backbone="small", image_size=16)
    x, y = images(200, 2)
    x = x // 4 + 150
    adapted = unskew.adapt(run, x[y == "benign"], client="new", out=tmp_path / "new")
    assert accuracy(run, (x, y)) < 0.7 and accuracy(adapted, (x, y), "new") > 0.85


def test_one_odd_image_does_not_move_a_sites_statistics(run, tmp_path):
    x = images(20, 2)[0] // 4 + 100
    answers = [
        unskew.adapt(run, given, client="new", out=tmp_path / name).predict_proba(x, "new")
        for name, given in {"clean": x, "odd": np.r_[x, np.full_like(x[:1], 255)]}.items()
    ]
    np.testing.assert_allclose(*answers, atol=1e-4)


def test_a_tables_rows_without_labels_are_refused(tmp_path):
    run = train(table(), tmp_path / "run", method="fedavg", width=0.1)
    with pytest.raises(InputError, match="a fact about the patients"):
        unskew.adapt(run, table().drop(columns="label"), client="new", out=tmp_path / "new")


def corners(count, seed, classes=4):
    y = np.arange(count) % classes
    return np.random.default_rng(seed).normal(4 * np.eye(4)[y]).astype(np.float32), y


@pytest.fixture(scope="module", params=["fedavg", "dfl"])
def corner_run(request, tmp_path_factory):
    sites, out = {"a": corners(200, 0), "b": corners(200, 1)}, tmp_path_factory.mktemp("corners")
    return train(sites, out, method=request.param, width=0.1, rounds=4)


def test_a_few_labels_do_not_make_a_model_forget_the_other_classes(corner_run, tmp_path):
    few = corners(30, 2, classes=3)
    adapted = unskew.adapt(corner_run, few, client="new", out=tmp_path / "new", rounds=10)
    x, y = corners(400, 3)
    assert adapted.results["steps"] == 100
    assert (adapted.predict(x, "new") == y)[y == 3].mean() > 0.8
    with pytest.raises(InputError, match="have one class"):
        unskew.adapt(corner_run, corners(30, 2, classes=1), client="new", out=tmp_path / "one")
    assert not (tmp_path / "one" / "results.json").exists()


def test_a_class_that_was_spared_does_not_take_the_sites_own(corner_run, tmp_path):
    (x, y), (later, truth) = corners(45, 2, classes=3), corners(600, 3, classes=3)
    order = [0, 1, 3, 2]
    adapted = unskew.adapt(corner_run, (x[:, order], y), client="new", out=tmp_path)
    assert accuracy(adapted, (later[:, order], truth), "new") > 0.85


def test_a_solved_model_still_finds_a_class_that_a_few_labels_lack(tmp_path):
    def faint(count, seed, classes=4):
        x, y = corners(count, seed, classes)
        return x - 2 * np.eye(4, dtype=np.float32)[y], y

    run = train({"a": faint(200, 0), "b": faint(200, 1)}, tmp_path / "run", preset="quick")
    with pytest.warns(unskew.UnskewWarning, match="None of these examples is of 3"):
        adapted = unskew.adapt(run, faint(60, 2, classes=3), client="new", out=tmp_path / "new")
    x, y = faint(2000, 3)
    right = adapted.predict(x, "new") == y
    assert right[y == 3].mean() > 0.6 and right[y < 3].mean() > 0.75
    assert adapted.predict_proba(x, "new")[y < 3, 3].mean() < 0.02


def test_one_row_of_another_class_does_not_vouch_for_the_shared_model(corner_run, tmp_path):
    x, y = corners(90, 2, classes=3)
    site = np.r_[x + np.float32([3.5, 0, 0, 0]), corners(4, 5)[0][3:]], np.r_[y, 3]
    assert unskew.adapt(corner_run, site, client="new", out=tmp_path).results["steps"] == 100


@pytest.mark.parametrize(("count", "classes"), [(4, 4), (20, 2), (60, 4)])
def test_a_site_like_the_others_keeps_the_shared_model(corner_run, tmp_path, count, classes):
    x, y = corners(count, 2, classes)
    np.savez(site := tmp_path / "site.npz", x=x, y=y)
    text = stdout("adapt", corner_run.path, site, "--site", "new", "--out", tmp_path / "new")
    later, adapted = corners(400, 3)[0], unskew.load(tmp_path / "new")
    assert "Kept the shared model" in text and adapted.results["steps"] == 0
    assert (adapted.predict(later, "new") == corner_run.predict(later)).all()


def test_a_site_where_the_shared_model_fails_trains(corner_run, tmp_path):
    (x, y), (later, truth) = corners(20, 2), corners(400, 3)
    order = [1, 0, 2, 3]
    adapted = unskew.adapt(corner_run, (x[:, order], y), client="new", out=tmp_path)
    later = later[:, order], truth
    assert accuracy(adapted, later) < 0.55 and accuracy(adapted, later, "new") > 0.85


def test_labels_that_the_run_has_learned_do_not_vouch_for_it(corner_run, tmp_path):
    x, y = corners(200, 0)
    for name, site in {"new": (x[:40], y[:40]), "a": corners(40, 2)}.items():
        adapted = unskew.adapt(corner_run, site, client=name, out=tmp_path / name)
        assert adapted.results["steps"] == 100


def test_an_offset_that_auroc_does_not_notice_is_trained_away(tmp_path):
    def site(count, seed, offset=0.0):
        rng = np.random.default_rng(seed)
        y = rng.integers(2, size=(count, 3))
        return rng.normal(3 * y + offset).astype(np.float32), y

    sites = {"a": site(300, 0), "b": site(300, 1)}
    run = train(sites, tmp_path / "run", method="fedavg", task="multi-label", rounds=8)
    for offset, steps in {0.0: 0, 2.5: 100}.items():
        adapted = unskew.adapt(run, site(60, 2, offset), client="new", out=tmp_path / str(steps))
        x, y = site(500, 3, offset)
        assert adapted.results["steps"] == steps and (adapted.predict(x, "new") == y).mean() > 0.85


def test_a_column_beyond_the_runs_reach_is_refused_but_one_slip_is_not(tmp_path):
    run, rows = train(table(), tmp_path / "run", preset="quick"), table(count=40, sites="a", seed=5)
    rows, new = rows.drop(columns="client"), {"client": "new", "out": tmp_path / "new"}
    older, slip = rows.assign(age=rows["age"] + 45), rows.copy()
    slip.loc[0, "age"] *= 12
    with pytest.raises(InputError, match="of the 40 values of age lie outside"):
        unskew.adapt(run, older, **new)
    assert unskew.adapt(run, older, column={"feature": "age"}, **new).clients == ("new",)
    assert unskew.adapt(run, slip, overwrite=True, **new).clients == ("new",)


def test_a_run_of_dp_sgd_is_refused_with_the_cause(tmp_path):
    sites = {"a": corners(400, 0), "b": corners(400, 1)}
    run = train(sites, tmp_path / "run", method="fedavg", epsilon=8, rounds=1)
    with pytest.raises(InputError, match="trained with DP-SGD"):
        unskew.adapt(run, corners(20, 2), client="new", out=tmp_path / "new")


def test_subfolders_that_are_no_classes_name_the_flag(run, tmp_path):
    site = write_site(tmp_path / "site", images(12, 5)[0], np.array(["monday", "tuesday"] * 6))
    with pytest.raises(InputError, match=r"class 'monday'.*pass --unlabelled"):
        unskew.adapt(run, site, client="new", out=tmp_path / "new")


def test_labels_can_be_set_aside(vector_run, tmp_path):
    x, y = vectors(20, 3)
    np.savez(tmp_path / "site.npz", x=x, y=y)
    for name, source in {"file": tmp_path / "site.npz", "pair": (x, y)}.items():
        new = unskew.adapt(vector_run, source, client="new", out=tmp_path / name, unlabelled=True)
        assert new.results["clients"]["new"]["unlabelled"] == 20


def test_few_labels_all_train_and_count_whatever_weight_the_federation_chose(vector_run, tmp_path):
    def reversed_site(count, seed):
        x, y = vectors(count, seed)
        return x, 1 - y

    origin = shutil.copytree(vector_run.path, tmp_path / "origin")
    choice = {"personal_rounds": 0, "candidate": 0}
    (origin / "results.json").write_text(json.dumps(vector_run.results | {"choice": choice}))
    before = files_in(origin)
    adapted = unskew.adapt(origin, reversed_site(20, 3), client="new", out=tmp_path / "new")

    assert files_in(origin) == before
    assert (adapted.path / "shared.safetensors").read_bytes() == before[
        origin / "shared.safetensors"
    ]
    assert [path.name for path in (adapted.path / "clients").iterdir()] == ["new"]
    scores = adapted.results["clients"]["new"]
    kept = [scores[key] for key in ("train", "validation", "test", "personal_rounds", "candidate")]
    assert kept == [20, 0, 0, 10, 0]
    assert own_weights(adapted)["specific.head.weight"].any()
    later = reversed_site(200, 4)
    assert accuracy(adapted, later) < 0.3
    assert accuracy(adapted, later, "new") > 0.7


def test_plentiful_labels_are_split_and_validation_chooses(vector_run, tmp_path):
    x, y = vectors(400, 3)
    np.savez(tmp_path / "site.npz", x=x, y=1 - y)
    out = tmp_path / "new"
    arguments = [vector_run.path, tmp_path / "site.npz", "--site", "new", "--out", out]
    text = stdout("adapt", *arguments, "--rounds", 3)
    results = unskew.load(out).results
    scores = results["clients"]["new"]
    assert scores["train"] + scores["validation"] + scores["test"] == 400
    assert results["validation"] > 0.7
    assert results["accuracy"]["own"] > 0.7 > 0.5 > results["accuracy"]["shared"]
    assert f"Scores in % on {scores['test']} test examples." in text


def test_adapt_tests_on_nothing_trained_on_and_stores_nothing_of_other_sites(tmp_path):
    old, own, fresh = images(10, 0), images(8, 1), images(6, 2)
    source = {"leeds": {"train": (old[0].astype(np.uint16) * 257, old[1])}}
    run = train(source, tmp_path / "run", backbone="tiny", image_size=16, rounds=1)
    site = {"train": own, "test": tuple(map(np.concatenate, zip(fresh, old, strict=True)))}
    with pytest.warns(unskew.UnskewWarning, match="leave out 10 of 16 test examples"):
        adapted = unskew.adapt(run, site, client="new", out=tmp_path / "new", rounds=1)
    assert adapted.results["clients"]["new"]["test"] == 6
    for path, content in files_in(adapted.path).items():
        assert b"leeds" not in bytes(path) + content

    with pytest.warns(unskew.UnskewWarning, match="leave out 18 of these 24"):
        scores = unskew.evaluate(adapted, {"old": old, "own": own, "fresh": fresh})["clients"]
    assert {n: s["trained_on"] for n, s in scores.items()} == {"old": 10, "own": 8, "fresh": 0}


def test_validation_keeps_the_shared_model_when_training_does_harm(vector_run, tmp_path):
    x, y = vectors(40, 3)
    site = {"train": (x, 1 - y), "val": vectors(40, 4), "test": vectors(6, 5)}
    adapted = unskew.adapt(vector_run, site, client="new", out=tmp_path, rounds=2, lr=0.3)
    scores = adapted.results["clients"]["new"]
    assert [scores[key] for key in ("validation", "test", "personal_rounds")] == [40, 6, 0]


@pytest.mark.parametrize("which", ["run", "frozen_run"])
def test_an_adapted_run_adapts_as_its_origin_does(request, which, tmp_path):
    run = request.getfixturevalue(which)
    site = write_site(tmp_path / "site", *images(12, 5))
    first = tmp_path / "first"
    text = stdout("adapt", run.path, site, "--site", "x", "--out", first, "--unlabelled")
    is_kept = list(unskew.predict(first, site, client="x")) == list(unskew.predict(first, site))
    assert "on 12 unlabelled examples" in text
    assert is_kept == ("Kept the shared model" in text) == (which == "frozen_run")

    quick = {"client": "new", "rounds": 1, "local_steps": 2}
    direct = own_weights(unskew.adapt(run, site, out=tmp_path / "direct", **quick))
    chained = own_weights(unskew.adapt(first, site, out=tmp_path / "chained", **quick))
    torch.testing.assert_close(chained, direct, rtol=0, atol=0)


@pytest.mark.parametrize("method", ["fedavg", "fedbn", "dfl-paper"])
def test_other_methods_adapt(method, tmp_path):
    run = train({"a": vectors(100, 0), "b": vectors(100, 1)}, tmp_path / "run", method=method)
    adapted = unskew.adapt(run, vectors(40, 2, 5), client="new", out=tmp_path / "new", rounds=2)
    assert accuracy(adapted, vectors(200, 3, 5), "new") > 0.75


def test_a_held_out_client_of_a_benchmark_joins(tmp_path):
    small = {"clients": 2, "examples_per_client": 40, "test_per_client": 20, "backbone": "tiny"}
    run = train("demo", tmp_path / "run", hold_out="client-1", rounds=1, **small)
    unseen = run.results["held_out"]["client-1"]
    with pytest.warns(unskew.UnskewWarning, match="leave out 40 of these 120"):
        again = unskew.evaluate(run, "demo")["clients"]["client-1"]
    assert again["confusion"] == unseen["confusion"]
    adapted = unskew.adapt(run, "demo", client="client-1", out=tmp_path / "new", rounds=1)
    assert [adapted.results["clients"]["client-1"][key] for key in ("train", "test")] == [40, 20]


def test_adapt_destroys_nothing_unasked(vector_run, tmp_path):
    x, _ = vectors(20, 0)
    for out in (vector_run.path, vector_run.path / "clients"):
        with pytest.raises(InputError, match="Choose another --out"):
            unskew.adapt(vector_run, x, client="new", out=out, overwrite=True)
    unskew.adapt(vector_run, x, client="old", out=tmp_path)
    with pytest.raises(InputError, match="--overwrite"):
        unskew.adapt(vector_run, x, client="new", out=tmp_path)
    with pytest.raises(InputError, match="only 3 examples"):
        unskew.adapt(vector_run, x[:3], client="new", out=tmp_path, overwrite=True)
    assert unskew.load(tmp_path).clients == ("old",)
    unskew.adapt(vector_run, x, client="new", out=tmp_path, overwrite=True)
    assert [path.name for path in (tmp_path / "clients").iterdir()] == ["new"]


def test_a_failed_adaptation_can_simply_be_repeated(vector_run, tmp_path):
    with pytest.raises(Diverged):
        unskew.adapt(vector_run, vectors(20, 0), client="new", out=tmp_path, lr=1e30)
    assert unskew.adapt(vector_run, vectors(20, 0), client="new", out=tmp_path, rounds=1).clients


def test_a_failed_adaptation_keeps_the_one_that_it_was_to_replace(vector_run, tmp_path):
    site, new = vectors(20, 0), {"client": "new", "out": tmp_path}
    unskew.adapt(vector_run, site, rounds=1, **new)
    before = files_in(tmp_path)
    with pytest.raises(Diverged):
        unskew.adapt(vector_run, site, lr=1e30, overwrite=True, **new)
    assert files_in(tmp_path) == before


def test_another_run_in_the_origins_place_does_not_vouch_for_an_adapted_one(tmp_path):
    first, other = vectors(60, 0), vectors(60, 1)
    train({"a": first}, tmp_path / "origin")
    adapted = unskew.adapt(tmp_path / "origin", vectors(20, 2), client="c", out=tmp_path / "new")

    def trained_on():
        with warnings.catch_warnings(action="ignore"):
            return unskew.evaluate(adapted, {"a": first})["clients"]["a"]["trained_on"]

    assert trained_on() > 40
    train({"b": other}, tmp_path / "origin", overwrite=True)
    assert trained_on() is None


def test_bad_requests_name_the_fix(vector_run, tmp_path):
    site, new = vectors(20, 0), {"client": "new", "out": tmp_path / "new"}
    with pytest.raises(InputError, match="no setting 'width'"):
        unskew.adapt(vector_run, site, width=2, **new)
    with pytest.raises(InputError, match="rounds = 0"):
        unskew.adapt(vector_run, site, rounds=0, **new)
    with pytest.raises(InputError, match="needs a name"):
        unskew.adapt(vector_run, site, client=" ", out=tmp_path / "new")
    alone = train({"a": vectors(40, 0)}, tmp_path / "alone", method="local", rounds=1)
    with pytest.raises(InputError, match="a shared model's BatchNorm statistics"):
        unskew.adapt(alone, site[0], **new)
    with pytest.raises(InputError, match="no shared weights"):
        unskew.adapt(alone, site, **new)


@pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")
def test_a_few_labels_and_the_pooled_sums_beat_those_labels_alone(tmp_path):
    def site(count, seed, offset):
        x, y = vectors(count, seed, offset)
        return np.hstack([x, np.random.default_rng(seed + 99).normal(size=(count, 60))]), y

    origin = train({"a": site(400, 0, 0), "b": site(400, 1, 1)}, tmp_path / "run", preset="quick")
    few, later = site(10, 2, 4), site(1000, 3, 4)
    adapted = unskew.adapt(origin, few, client="new", out=tmp_path / "new", diagnostics=True)
    alone = train({"new": few}, tmp_path / "alone", method="local-linear", test_share=0)
    assert accuracy(adapted, later, "new") > 0.8 > accuracy(alone, later, "new")
    assert accuracy(adapted, later) < 0.7
    assert adapted.results["steps"] == 0 and (adapted.path / "report.html").exists()
    with pytest.warns(unskew.UnskewWarning, match="rounds has no effect"):
        unskew.adapt(origin, few, client="new", out=tmp_path / "longer", rounds=50)

    (origin.path / "pooled.safetensors").unlink()
    with pytest.raises(InputError, match=r"pooled\.safetensors"):
        unskew.adapt(origin, few, client="new", out=tmp_path / "again")


def test_every_flag_has_a_python_twin():
    flags = {each.name for each in typer.main.get_command(app).commands["adapt"].params}
    assert flags - {"assignments"} <= {*inspect.signature(unskew.adapt).parameters, *ADJUSTABLE}
