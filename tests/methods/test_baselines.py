import numpy as np
import pytest
import torch
from by_hand import make_runtime, play_round
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from toy import assert_same, changed, images, stored_weights, train, vectors

import unskew
from unskew.methods import METHODS
from unskew.runs.storage import read_tensors
from unskew.tensors import section, weighted_mean

pytestmark = pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")

PLAIN_SGD = {"lr": 1.0, "momentum": 0, "weight_decay": 0, "schedule": "constant"}
# With zero weights both classes get 1/2, so a step moves row c by mean((1[y = c] - 1/2) x).
TWO_CLIENTS = {
    "a": (np.float32([[2, 0], [0, 4]]), np.array([0, 1])),
    "b": (np.float32([[8, 0], [8, 1], [8, 2], [8, 3], [8, 4], [8, 2]]), np.zeros(6, int)),
}


def zeroed_host(out, **settings):
    runtime = make_runtime(out, TWO_CLIENTS, backbone=nn.Identity(), **PLAIN_SGD | settings)
    runtime.initial = {name: torch.zeros_like(value) for name, value in runtime.initial.items()}
    return runtime


def test_mean_is_weighted_by_examples_and_keeps_integer_buffers():
    first = {"weight": torch.tensor([1.0, 2.0]), "var": torch.tensor(4.0), "n": torch.tensor(2)}
    second = {"weight": torch.tensor([5.0, 10.0]), "var": torch.tensor(8.0), "n": torch.tensor(7)}
    expected = {"weight": torch.tensor([4.0, 8.0]), "var": torch.tensor(7.0), "n": torch.tensor(6)}
    assert_same(weighted_mean([first, second], [1, 3]), expected)


@given(st.lists(st.integers(1, 10**6), min_size=1, max_size=20), st.integers(0, 10**9))
def test_mean_of_equal_counters_is_that_counter(counts, value):
    assert weighted_mean([{"n": torch.tensor(value)}] * len(counts), counts)["n"] == value


def test_fedavg_round_by_hand(tmp_path):
    runtime = zeroed_host(tmp_path, method="fedavg")
    _, (a, b), server = play_round(runtime, runtime.method.start(runtime.initial), 1)
    assert a.tensors["head.weight"].tolist() == [[0.5, -1], [-0.5, 1]]
    assert_same({"w": b.tensors["head.weight"]}, {"w": torch.tensor([[4.0, 1], [-4, -1]])}, 1e-6)
    assert server["head.weight"][0].tolist() == pytest.approx([3.125, 0.5])
    assert server["head.bias"].tolist() == pytest.approx([0.375, -0.375])


def test_batchnorm_statistics_are_averaged_by_examples(tmp_path):
    runtime = make_runtime(tmp_path, TWO_CLIENTS, method="fedavg", backbone=nn.BatchNorm1d(2))
    _, _, server = play_round(runtime, runtime.method.start(runtime.initial), 1)
    # The first step leaves nothing of the start. The clients' means are (1, 2) and (8, 2).
    assert server["extractor.running_mean"].tolist() == pytest.approx([(2 * 1 + 6 * 8) / 8, 2])
    assert_same({"n": server["extractor.num_batches_tracked"]}, {"n": torch.tensor(1)})


def test_fedprox_pulls_the_second_step_back_by_mu_times_the_first(tmp_path):
    def after(method, steps, **options):
        runtime = zeroed_host(tmp_path, method=method, local_steps=steps, methods={method: options})
        return play_round(runtime, runtime.method.start(runtime.initial), 1)[1][0].tensors[
            "head.weight"
        ]

    pull = after("fedprox", 2, mu=0.25) - after("fedavg", 2)
    assert pull.flatten().tolist() == pytest.approx([-0.125, 0.25, 0.125, -0.25], abs=1e-6)


def test_fedbn_finds_its_layers_by_type_and_never_sends_them_in_a_round(tmp_path):
    backbone = nn.Sequential()
    backbone.add_module("bn_in_name_only", nn.Linear(6, 4))
    backbone.add_module("downsample", nn.BatchNorm1d(4))
    runtime = make_runtime(tmp_path, method="fedbn", backbone=backbone)
    _, replies, _ = play_round(runtime, runtime.method.start(runtime.initial), 1)
    layers = {name.rpartition(".")[0] for name in replies[0].tensors}
    assert layers == {"extractor.bn_in_name_only", "head"}


def test_fedbn_shared_model_averages_the_local_layers(tmp_path):
    run = train(tmp_path, vectors((40, 80)), method="fedbn")
    a, b, shared = (run.model(client).extractor[0].weight for client in ("a", "b", None))
    n, m = (run.results["clients"][client]["train"] for client in "ab")
    assert not torch.equal(a, b)
    torch.testing.assert_close(shared, (n * a + m * b) / (n + m))


def test_fedbn_without_batchnorm_says_so(tmp_path):
    with pytest.raises(unskew.InputError, match="this backbone has none"):
        train(tmp_path, method="fedbn", backbone=nn.Linear(6, 4))


def test_fedgen_generator_learns_what_the_heads_know(tmp_path):
    runtime = zeroed_host(tmp_path, method="fedgen", methods={"fedgen": {"generator_lr": 0.01}})
    _, replies, server = play_round(runtime, runtime.method.start(runtime.initial), 1)
    assert [reply.tensors["labels/counts"].tolist() for reply in replies] == [[1, 1], [6, 0]]
    runtime.method.generator.load_state_dict(section(server, "generator/"))
    features = runtime.method.generator(torch.rand(50, 32), torch.ones(50, dtype=torch.long))
    # Only client a has class 1, so its head alone teaches that class.
    assert (features @ replies[0].tensors["head.weight"].T).argmax(1).tolist() == [1] * 50

    # Under a zero head every prediction is uniform: cross-entropy log 2 and no divergence.
    _, replies, _ = play_round(runtime, server | runtime.initial, 2)
    assert replies[0].values["losses"] == pytest.approx(
        {
            "train/cross_entropy": np.log(2),
            "train/generated": 10 * 0.98**2 * np.log(2),
            "train/distillation": 0,
        }
    )


def test_local_exchanges_nothing_and_ignores_the_other_clients(tmp_path):
    data = vectors()
    both = train(tmp_path / "both", data, method="local", select="last")
    alone = train(tmp_path / "alone", {"a": data["a"]}, method="local", select="last")
    assert_same(both.model("a").state_dict(), alone.model("a").state_dict())
    assert both.results["megabytes"] == 0
    assert both.results["accuracy"]["shared"] is None


def test_pooled_takes_one_step_on_all_the_examples(tmp_path):
    class FromZero(METHODS["pooled"]):
        def start(self, weights):
            return {name: torch.zeros_like(value) for name, value in weights.items()}

    run = train(
        tmp_path,
        TWO_CLIENTS,
        method=FromZero,
        backbone=nn.Identity(),
        metric="accuracy",
        **PLAIN_SGD | {"rounds": 1, "validation_share": 0, "test_share": 0},
    )
    assert run.results["steps"] == 1
    assert run.model("a").head.weight[0].tolist() == pytest.approx([3.125, 0.5])


def test_fine_tuning_keeps_fedavgs_shared_model_and_helps_clients_that_disagree(tmp_path):
    data = vectors((200, 200))
    data["b"] = data["b"][0], (data["b"][1] + 1) % 3
    plain, tuned = (train(tmp_path / m, data, method=m) for m in ("fedavg", "fedavg-ft"))
    assert not changed(plain.model().state_dict(), tuned.model().state_dict())
    assert plain.results["accuracy"]["own"] < 0.6 < 0.75 < tuned.results["accuracy"]["own"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("backbone", ["small", "tiny", "cnn"])
def test_every_method_trains_every_small_backbone(tmp_path, method, backbone):
    if method in ("fedbn", "fdse") and backbone == "cnn":
        pytest.skip("cnn has no BatchNorm")
    settings = {"backbone": backbone, "image_size": 16, "width": 0.25, "rounds": 2}
    run = train(tmp_path, images(), method=method, **settings)
    initial = read_tensors(tmp_path / "initial.safetensors")
    first = "extractor.0.shared.weight" if method == "fdse" else "extractor.0.weight"
    assert first in changed(initial, run.model("a").state_dict())
    assert all(value.isfinite().all() for value in stored_weights(tmp_path).values())
