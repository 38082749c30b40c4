"""Data that is sound but unbalances training: very rare classes, and columns in raw units."""

import numpy as np
import pytest
import torch
from by_hand import make_runtime, play_round
from hypothesis import given
from hypothesis import strategies as st
from toy import train, vectors

import unskew
from unskew.config.settings import Settings
from unskew.engine.client.balance import MOST_WEIGHT, class_balance


def balance_of(counts, **settings):
    settings = Settings(class_weights="balanced", **settings)
    return class_balance(torch.tensor(counts), list(map(str, range(len(counts)))), settings)


def test_mildly_unequal_classes_are_balanced_by_weights_alone():
    balance = balance_of([200, 75, 25, 0])
    assert balance.weights.tolist() == pytest.approx([0.5, 4 / 3, 4, MOST_WEIGHT])
    assert not balance.offsets.any()


def test_with_a_very_rare_class_offsets_take_the_place_of_weights_above_one():
    balance = balance_of([248, 50, 2])
    assert balance.weights.tolist() == pytest.approx([100 / 248, 1, 1])
    assert balance.offsets.exp().tolist() == pytest.approx([1, 1 / 2, 1 / 50])


def test_a_larger_batch_bears_larger_weights():
    assert balance_of([97, 3], batch_size=32).weights.max() == 1
    assert balance_of([97, 3], batch_size=128).weights.max() == pytest.approx(50 / 3)


@given(st.lists(st.integers(1, 500), min_size=2, max_size=6))
def test_where_inputs_say_nothing_the_balanced_loss_is_lowest_at_equal_logits(counts):
    balance, logits = balance_of(counts), torch.zeros(len(counts), requires_grad=True)
    y = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    batch = unskew.Batch(y, y, balance.weights, {}, {}, y, {}, balance.offsets)
    batch.cross_entropy(logits.expand(len(y), -1)).backward()
    assert logits.grad.abs().max() < 1e-5


@pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")
def test_the_offsets_reach_the_loss_of_a_round(tmp_path):
    data = {"a": (np.zeros((100, 1), np.float32), np.arange(100) // 99)}
    settings = {"backbone": torch.nn.Identity(), "batch_size": 100, "class_weights": "balanced"}
    runtime = make_runtime(tmp_path, data, method="fedavg", **settings)
    zeros = {name: torch.zeros_like(value) for name, value in runtime.initial.items()}
    _, (reply,), _ = play_round(runtime, zeros, 1)
    expected = 0.5 * np.log(1 + 1 / 50) + 0.01 * np.log(1 + 50)
    assert reply.values["losses"] == pytest.approx({"train/cross_entropy": expected}, rel=1e-5)


@pytest.mark.parametrize("method", ["fedavg", "dfl", "fedbn", "pooled"])
@pytest.mark.parametrize(("scale", "shift"), [(0.01, 0), (1000, 0), (1, 300)])
def test_the_shared_model_does_not_suffer_from_a_tables_units(tmp_path, method, scale, shift):
    x, y = vectors((400,))["a"]
    x = x * scale + shift
    run = train(tmp_path, {"a": (x[:200], y[:200]), "b": (x[200:], y[200:])}, method=method)
    assert run.results["accuracy"]["shared"] > 0.75


def tinted(count, seed):
    """The class is the overall colour, and the pixels vary little."""
    random, y = np.random.default_rng(seed), np.arange(count) % 2
    x = random.normal(120, 10, (count, 8, 8, 3)) + np.outer(y, [25, 0, 0])[:, None, None]
    return x.astype(np.uint8), y


@pytest.mark.parametrize("executor", ["clients", "stacked"])
def test_the_shared_models_statistics_keep_up_with_a_few_steps(tmp_path, executor):
    settings = {"backbone": "small", "image_size": 8, "rounds": 4, "executor": executor}
    run = train(tmp_path, {"a": tinted(40, 0), "b": tinted(40, 1)}, method="fedavg", **settings)
    x, y = tinted(200, 2)
    assert (run.predict(x) == y).mean() > 0.9


def test_a_shared_model_that_is_blind_to_the_class_gets_a_warning(tmp_path):
    sites = {"a": tinted(200, 0), "b": tinted(200, 1)}
    with pytest.warns(unskew.UnskewWarning, match="shared model is hardly better"):
        train(tmp_path, sites, method="dfl", backbone="tiny", image_size=8, rounds=4)
