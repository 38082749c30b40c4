"""What a simulation stores for the report."""

import json
import math

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from safetensors.numpy import load_file
from torch import nn
from toy import FOR_VECTORS, assert_same, images, stored_weights, train, vectors

import unskew
from unskew.analysis.probes import effective_dimensions
from unskew.analysis.training_warnings import training_warnings
from unskew.config.data import DataSettings
from unskew.data import load_federation
from unskew.reporting.pages import read_page
from unskew.runs import migrate

pytestmark = pytest.mark.usefixtures("no_automatic_report")


def diagnose(out, source=None, **settings):
    run = train(out, source, **{"diagnostics": True, "rounds": 1} | settings)
    return run, json.loads((out / "diagnostics.json").read_text())


def with_dropout():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout())


@pytest.mark.parametrize(
    ("method", "executor", "backbone"),
    [("dfl-alternating", "clients", with_dropout), ("dfl", "stacked", "mlp")],
)
def test_diagnostics_never_change_the_weights(tmp_path, method, executor, backbone):
    settings = {"method": method, "rounds": 5, "executor": executor, "backbone": backbone}
    watched, _ = diagnose(tmp_path / "on", **settings)
    train(tmp_path / "off", **settings)
    assert_same(stored_weights(tmp_path / "on"), stored_weights(tmp_path / "off"))
    measured = watched.history[3]["convergence"]
    moments = ["separation_moment", "alignment_moment"] * (method != "dfl")
    assert set(measured) == {"gradient_norm", "drift", *moments}
    assert min(measured.values()) > 0
    assert not (tmp_path / "off" / "diagnostics.json").exists()


@pytest.mark.parametrize("method", FOR_VECTORS)
def test_every_method_is_measured_on_the_models_that_it_stored(tmp_path, method):
    run, stored = diagnose(tmp_path, method=method, width=0.1)
    for place, (name, client) in enumerate(
        load_federation(vectors(), DataSettings()).clients.items()
    ):
        logits = run.model(name)(torch.from_numpy(client.validation.inputs()))
        own = np.mean(logits.argmax(1).numpy() == client.validation.labels)
        assert stored["cross_accuracy"][place][place] == pytest.approx(own)
    two = method in ("dfl", "dfl-alternating", "dfl-paper", "fenda")
    learnt = [] if "linear" in method else ["features"]
    assert list(stored["branches"]) == (["invariant", "specific"] if two else learnt)
    assert ("pair" in stored) == two
    merges = method not in ("local", "fedproto") and "linear" not in method
    assert any("convergence" in record for record in run.history) == merges
    assert read_page(tmp_path)[0]["methods"][method]["cross_accuracy"] == stored["cross_accuracy"]


def test_one_extractor_cannot_tell_apart_clients_whose_data_is_alike(tmp_path):
    alike = {name: vectors((600,), seed=seed)["a"] for seed, name in enumerate("ab")}
    _, stored = diagnose(tmp_path / "alike", alike, method="local", width=0.1)
    assert stored["branches"]["features"]["probes"]["client"]["accuracy"] < 0.6
    _, stored = diagnose(tmp_path / "shifted", vectors((600, 600)), method="local", width=0.1)
    assert stored["branches"]["features"]["probes"]["client"]["accuracy"] > 0.75


def test_a_peers_extractor_is_swapped_in_under_the_clients_own_head(tmp_path):
    source = vectors((200, 200))
    settings = {"backbone": lambda: nn.Linear(6, 4), "rounds": 2, "method": "dfl-paper"}
    run, stored = diagnose(tmp_path, source, **settings)
    clients = load_federation(source, DataSettings()).clients
    accuracies = []
    for client, peer in ("ab", "ba"):
        model, held = run.model(client), clients[client].validation
        model.specific.extractor = run.model(peer).specific.extractor
        predicted = model(torch.from_numpy(held.inputs())).argmax(1).numpy()
        accuracies.append(np.mean(predicted == held.labels))
    assert stored["pair"]["swapped"] == pytest.approx(np.mean(accuracies))
    assert stored["pair"]["swapped"] != stored["pair"]["both"]


def test_a_users_examples_are_stored_only_when_asked_for(tmp_path):
    source = images(sizes=(90, 90), side=32)
    _, stored = diagnose(tmp_path, source, backbone="tiny", show_images=True)
    kept = load_file(tmp_path / "clients" / "b" / "examples.safetensors")
    originals = {x.tobytes(): y for x, y in zip(*source["b"], strict=True)}
    assert [originals[x.tobytes()] for x in kept["images"]] == kept["groups/label"][:8].tolist()
    assert {"heat/invariant", "heat/specific", "points/specific"} < set(kept)

    _, private = diagnose(tmp_path, source, backbone="tiny", overwrite=True)
    assert private == stored
    assert not list(tmp_path.rglob("examples.*"))
    topics = {topic.title: topic for topic in read_page(tmp_path)[1].topics()}
    assert "Where the evidence lies" not in topics
    assert "Sample images" not in [f.title for f in topics["What the sites hold"].figures]
    axes = Figure().subplots()
    topics["The features in a plane"].figures[0].draw(axes)
    assert [len(line.get_xdata()) for line in axes.lines] == [1, 1, 1]  # the classes' centres


def test_a_benchmark_shows_its_images_and_is_probed_for_its_attribute(tmp_path):
    small = {"clients": 2, "examples_per_client": 40, "test_per_client": 40, "image_size": 8}
    _, stored = diagnose(tmp_path, "demo", backbone="tiny", skew="background", **small)
    assert stored["branches"]["specific"]["probes"]["attribute"]["chance"] == 0.5
    assert len(list(tmp_path.rglob("examples.safetensors"))) == 2
    assert "background colour takes up" in read_page(tmp_path)[1].sections["Features"][0].text


def test_a_frozen_trunk_has_images_but_no_grad_cam(tmp_path):
    trunk = nn.Sequential(nn.AvgPool2d(8), nn.Flatten())
    _, stored = diagnose(
        tmp_path, images(), backbone=trunk, width=0.1, freeze=True, show_images=True
    )
    kept = load_file(tmp_path / "clients" / "a" / "examples.safetensors")
    assert kept["images"].shape[1:] == (32, 32, 3)
    assert not [name for name in kept if name.startswith("heat/")]
    assert list(stored["branches"]) == ["invariant", "specific"]


@pytest.mark.parametrize(
    "part",
    ["analysis.convergence.drift", "analysis.probes.probe", "analysis.diagnostics._describe"],
)
def test_a_failure_is_only_a_warning(tmp_path, monkeypatch, part):
    monkeypatch.setattr(f"unskew.{part}", lambda *_: 1 / 0)
    with pytest.warns(unskew.UnskewWarning, match="does not affect the training.*ZeroDivision"):
        run, _ = diagnose(tmp_path, width=0.1)
    assert run.results["rounds"] == 1
    assert read_page(tmp_path)[0]["verdict"]["best"] == "dfl"


def test_a_dead_extractor_is_called_collapsed(tmp_path):
    diagnose(tmp_path, method="fedavg", backbone=lambda: nn.Threshold(math.inf, 1))
    warning, *_ = read_page(tmp_path)[0]["warnings"]
    assert warning.startswith("The extractor has collapsed.")


@pytest.mark.parametrize(
    ("training", "validation", "expected"),
    [
        ([2, 1, 0.5], [2, 1, 1.6], None),
        ([2, 1, 0.5], [2, 1, 2.5], "Training is diverging or overfitting. The validation loss"),
        ([2, 1, 9], [None] * 3, "Training is diverging. The training loss ended at 9"),
    ],
)
def test_divergence_is_a_loss_that_ends_above_its_start(training, validation, expected):
    history = [
        {"losses": {"a/cross_entropy": loss, "a/alignment": -5}, "validation_loss": held_out}
        for loss, held_out in zip(training, validation, strict=True)
    ]
    found = training_warnings(history, {}, "cross_entropy")
    assert found["divergence"].startswith(expected) if expected else not found


def test_a_specific_branch_overfits_only_if_it_also_does_harm():
    def found(invariant, **sample):
        pair = {"both_on_training": 1.0, "both": 0.8, "invariant": invariant}
        stored = migrate.diagnostics({"sample": sample, "branches": {}, "pair": pair})
        return list(training_warnings([], stored, "cross_entropy"))

    assert found(0.85, split="validation") == ["overfitting"]
    assert found(0.75, split="validation") == []
    assert found(0.85) == []  # format 1 names no split, and measured on test data


def test_test_data_changes_nothing_that_is_diagnosed(tmp_path):
    def source(seed):
        parts = zip(("train", "validation", "test"), (1, 2, seed), strict=True)
        splits = {split: vectors(seed=seed) for split, seed in parts}
        return {name: {split: each[name] for split, each in splits.items()} for name in "ab"}

    first, second = (diagnose(tmp_path / str(s), source(s), width=0.1)[1] for s in (3, 4))
    assert first == second
    assert first["sample"]["examples"] == 120


def predicting(forward):
    """A method with a shared and a personal network, which predicts with `forward`."""

    class Both(nn.Module):
        def __init__(self, shared, personal):
            super().__init__()
            self.extractor, self.head = shared.extractor, shared.head
            self.personal = nn.Sequential(personal.extractor, nn.ReLU(), personal.head)

        def forward(self, x):
            return forward(self, x)

    class Mine(unskew.Method):
        def network(self):
            return Both(self.shared_network(), self.shared_network())

    return Mine


@pytest.mark.parametrize(
    ("forward", "extractor"),
    [
        (lambda m, x: m.personal(x), lambda m: m.personal[:2]),
        (lambda m, x: (m.head(m.extractor(x)), m.personal(x))[1], lambda m: m.personal[:2]),
        (lambda m, x: [m.head(m.extractor(v)) for v in (-x, x)][1], lambda m: m.extractor),
        (lambda m, x: m.head(m.extractor(x)) / 2, lambda m: m.extractor),
    ],
)
def test_the_features_that_a_network_predicts_from_are_probed(tmp_path, forward, extractor):
    run, stored = diagnose(tmp_path, vectors((200,)), method=predicting(forward), width=0.1)
    held = load_federation(vectors((200,)), DataSettings()).clients["a"].validation
    features = extractor(run.model("a"))(torch.from_numpy(held.inputs())).detach().double().numpy()
    expected = pytest.approx(effective_dimensions(features), rel=1e-4)
    assert stored["branches"]["features"]["dimensions"] == expected


def test_a_network_that_blends_predictions_is_told_why_it_is_not_probed(tmp_path):
    method = predicting(lambda m, x: m.head(m.extractor(x)) + m.head(m.extractor(-x)))
    _, stored = diagnose(tmp_path, images(), method=method, backbone="tiny", show_images=True)
    assert (stored["branches"], np.shape(stored["cross_accuracy"])) == ({}, (2, 2))
    page = read_page(tmp_path)[1]
    assert "Features" not in page.sections
    assert "no single set of features" in page.notes[0]
