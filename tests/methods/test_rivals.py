import json

import numpy as np
import pytest
import torch
from by_hand import make_runtime, play_round
from torch import nn
from toy import assert_same, changed, images, stored_weights, train, vectors

import unskew
from unskew.methods import METHODS
from unskew.methods.fdse import consensus
from unskew.runs.snapshots import Snapshots
from unskew.runs.storage import read_tensors

pytestmark = pytest.mark.filterwarnings("ignore:No site has validation")


def shared_after(out, method, source=None, options=None, **settings):
    train(out, source, method=method, methods={method: options or {}}, select="last", **settings)
    return read_tensors(out / "shared.safetensors")


def test_ditto_is_fedavg_beside_a_local_model_that_a_weight_pulls_toward_it(tmp_path):
    def distance(weight):
        out = tmp_path / str(weight)
        shared = shared_after(out, "ditto", options={"weight": weight})
        assert_same(shared, shared_after(out / "plain", "fedavg"), 1e-5)
        own = read_tensors(out / "clients/a/model.safetensors")
        return torch.dist(own["personal.head.weight"], shared["head.weight"])

    assert distance(10) < 0.7 * distance(0)


def test_fedrod_keeps_the_class_shares_in_its_private_head(tmp_path):
    rng = np.random.default_rng(0)
    blank = {
        n: (rng.normal(size=(200, 2)).astype("f"), (np.arange(200) % 5 == 0) * 1) for n in "ab"
    }
    settings = {"backbone": nn.Identity(), "metric": "accuracy", "rounds": 15, "lr": 0.1}
    run = train(tmp_path, blank, method="fedrod", **settings)
    x = torch.zeros(1, 2)
    assert run.model()(x).softmax(1)[0, 1].item() == pytest.approx(0.5, abs=0.07)
    own = read_tensors(tmp_path / "clients/a/model.safetensors")
    share = (own["head.bias"] + own["personal.bias"]).softmax(0)[1]
    assert share.item() == pytest.approx(0.2, abs=0.07)


def test_fenda_sends_one_extractor_and_has_no_shared_model(tmp_path):
    shared = shared_after(tmp_path, "fenda")
    assert {name.split(".")[0] for name in shared} == {"extractor"}
    assert unskew.load(tmp_path).results["accuracy"]["shared"] is None


@pytest.mark.parametrize(
    ("method", "second"), [("fedadam", 0.75 * 9 + 0.25 * 4), ("fedyogi", 9 - 0.25 * 4)]
)
def test_the_servers_step_by_hand(tmp_path, method, second):
    options = {"server_lr": 0.1, "beta1": 0.5, "beta2": 0.75, "tau": 3.0}
    runtime = make_runtime(tmp_path, method=method, methods={method: options})
    server = runtime.method.start(runtime.initial)
    mean = {name: value + 2 for name, value in server.items()}
    after = runtime.method.exchanges().round.update(server, mean, [], None)
    step = (after["head.bias"] - server["head.bias"]).tolist()
    assert step == pytest.approx([0.1 * 1 / (second**0.5 + 3)] * 3, rel=1e-4)
    assert torch.equal(after["extractor.0.running_mean"], mean["extractor.0.running_mean"])


def test_fedfa_is_fedavg_until_it_draws(tmp_path):
    plain = shared_after(tmp_path / "plain", "fedavg", images(), backbone="tiny")
    never, always = (
        shared_after(tmp_path / str(p), "fedfa", images(), {"probability": p}, backbone="tiny")
        for p in (0, 1)
    )
    assert_same({name: never[name] for name in plain}, plain, 1e-4)
    assert torch.dist(always["head.weight"], plain["head.weight"]) > 1e-3


def test_fedfa_shakes_the_channels_in_which_clients_differ(tmp_path):
    runtime = make_runtime(tmp_path, images(), method="fedfa", backbone="tiny")
    means = torch.tensor([[0.0, 0.0, 5.0], [2.0, 4.0, 5.0]])[:, None].expand(2, 2, 3)
    total = {
        "maps/clients": torch.tensor(2),
        "maps/sum/s": means.sum(0),
        "maps/squares/s": means.square().sum(0),
    }
    gamma = runtime.method.exchanges().round.update({}, total, [], None)["gamma/s"]
    # The variances 1, 4 and 0 give 1/2, 4/5 and 0, which are scaled to a mean of 1.
    assert gamma[0].tolist() == pytest.approx([1.5 / 1.3, 2.4 / 1.3, 0], abs=1e-4)


def test_fdse_moves_along_the_shortest_mix_of_the_clients_directions():
    assert consensus(torch.tensor([[2.0, 0], [0, 4]])).tolist() == pytest.approx([1.5, 1.5])
    assert consensus(torch.tensor([[2.0, 0], [-4, 0]])).tolist() == pytest.approx([0, 0], abs=1e-6)
    between = torch.tensor([[1.0, 0], [0, 1], [0.6, 0.8]])
    assert consensus(between).tolist() == pytest.approx([0.5, 0.5])


def test_fdse_gives_each_client_its_own_erasers(tmp_path):
    runtime = make_runtime(tmp_path, images(), method="fdse", backbone="tiny")
    _, _, server = play_round(runtime, runtime.method.start(runtime.initial), 1)
    a, b = (runtime.method.send(server, name, None) for name in "ab")
    assert changed(a, b)
    assert all(".eraser." in name for name in changed(a, b))


@pytest.mark.parametrize(
    ("method", "source", "backbone", "reason"),
    [("fedfa", vectors(), "mlp", "feature maps"), ("fdse", images(side=16), "cnn", "BatchNorm")],
)
def test_a_network_that_a_rival_cannot_use_is_refused(tmp_path, method, source, backbone, reason):
    with pytest.raises(unskew.InputError, match=reason):
        train(tmp_path, source, method=method, backbone=backbone)


def test_fedgen_leaves_batchnorm_statistics_with_each_client(tmp_path):
    runtime = make_runtime(tmp_path, method="fedgen")
    _, (a, _), server = play_round(runtime, runtime.method.start(runtime.initial), 1)
    start = runtime.method.assemble(Snapshots(runtime.folder.client("a")).read(1), server)
    name = "extractor.0.running_mean"
    assert torch.equal(start[name], a.tensors[name])
    assert not torch.equal(start[name], server[name])
    assert torch.equal(start["head.weight"], server["head.weight"])


@pytest.mark.parametrize("method", METHODS)
def test_every_method_is_probed_or_says_why_not(tmp_path, method, monkeypatch):
    monkeypatch.setattr("unskew.workflows.train.leave_report", lambda folder: None)
    source = vectors((90, 90)) if "linear" in method else images((90, 90))
    backbone = None if "linear" in method else "tiny"
    train(tmp_path, source, method=method, backbone=backbone, rounds=1, diagnostics=True)
    found = json.loads((tmp_path / "diagnostics.json").read_text())
    probes = [branch["probes"] for branch in found["branches"].values()]
    assert bool(probes) != ("not_probed" in found)
    assert all("client" in each for each in probes)


@pytest.mark.filterwarnings("error:Cannot stack")
@pytest.mark.parametrize("method", ["dfl", "fedfa", "fdse"])
def test_on_images_both_executors_agree_and_a_resumed_run_has_the_same_bits(tmp_path, method):
    def stop(record):
        raise KeyboardInterrupt

    data = images((30, 30, 30))
    settings = {"method": method, "backbone": "tiny", "image_size": 8, "precision": "float64"}
    settings |= {"local_steps": 2, "batch_size": 8, "stack_size": 3}
    train(tmp_path / "clients", data, executor="clients", **settings)
    train(tmp_path / "stacked", data, executor="stacked", **settings)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "cut", data, executor="stacked", callback=stop, **settings)
    unskew.resume(tmp_path / "cut", data)
    assert_same(stored_weights(tmp_path / "cut"), stored_weights(tmp_path / "stacked"))
    assert_same(stored_weights(tmp_path / "clients"), stored_weights(tmp_path / "stacked"), 1e-6)


def test_fedsr_draws_the_features_toward_zero_and_toward_their_class(tmp_path):
    def term(name, weight):
        options = {"fedsr": {"length": 0, "information": 0, name: weight}}
        given = {"method": "fedsr", "methods": options, "rounds": 8, "lr": 0.05}
        run = train(tmp_path / f"{name}{weight}", **given)
        return run.history[-1]["losses"][f"train/{name}"] / weight

    assert term("length", 1) < 0.97 * term("length", 0.001)
    assert term("information", 0.01) < 0.97 * term("information", 1e-6)
