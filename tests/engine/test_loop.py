import multiprocessing

import numpy as np
import pytest
import torch
from torch import nn
from toy import FOR_VECTORS, assert_same, stored_weights, train, vectors

import unskew
from unskew.config.settings import Settings
from unskew.engine.client.local import learning_rate


@pytest.mark.parametrize("method", FOR_VECTORS)
def test_tiny_lopsided_and_untested_clients(tmp_path, method):
    x, y = vectors((200,))["a"]
    rows = {
        "one": {"train": np.s_[:1], "val": np.s_[1:2], "test": np.s_[2:5]},
        "five": {"train": np.s_[5:10], "val": np.s_[10:12], "test": np.s_[12:20]},
        "thirty-three": {"train": np.s_[20:53], "val": np.s_[53:70], "test": np.s_[70:90]},
        "one-class": {"train": np.s_[90:150:3], "test": np.s_[150:180:3]},
        "no-test": {"train": np.s_[180:]},
    }
    clients = {name: {s: (x[i], y[i]) for s, i in splits.items()} for name, splits in rows.items()}
    results = train(tmp_path, clients, method=method, validation_share=0, test_share=0).results
    sizes = {name: scores["train"] for name, scores in results["clients"].items()}
    assert sizes == {"one": 1, "five": 5, "thirty-three": 33, "one-class": 20, "no-test": 20}
    assert results["clients"]["no-test"]["accuracy"] is None
    assert results["clients"]["one-class"]["auroc"] is None
    scored = [s["accuracy"] for name, s in results["clients"].items() if name != "no-test"]
    assert results["accuracy"]["own"] == pytest.approx(sum(scored) / 4)
    assert results["accuracy"]["worst"] == min(scored)


def test_the_selected_round_is_the_best_on_validation_and_its_weights_are_kept(tmp_path):
    class Spoiled(unskew.Method):
        """Forgets all from the third round on."""

        def merge(self, server, updates, rng):
            age = server.get("clock/age", torch.tensor(0)) + 1
            merged = super().merge(server, updates, rng) | {"clock/age": age}
            return merged | {"head.weight": merged["head.weight"] * (age < 3)}

    settings = {"method": Spoiled, "schedule": "constant"}
    best = train(tmp_path / "best", rounds=5, **settings)
    scores = [record["validation"] for record in best.history]
    chosen = best.results["selected_round"]
    assert chosen < 3 and scores[chosen - 1] == max(scores) == best.results["validation"]
    train(tmp_path / "short", rounds=chosen, select="last", **settings)
    assert_same(stored_weights(tmp_path / "best"), stored_weights(tmp_path / "short"))
    assert (
        train(tmp_path / "last", rounds=5, select="last", **settings).results["selected_round"] == 5
    )


def test_sampling_steps_validation_and_traffic_are_as_asked(tmp_path):
    seen = []
    settings = {"rounds": 5, "evaluate_every": 2, "clients_per_round": 2, "local_steps": 3}
    run = train(
        tmp_path,
        vectors([40] * 3),
        method="fedavg",
        backbone=nn.Identity(),
        callback=seen.append,
        **settings,
    )
    model = (6 * 3 + 3) * 4
    assert seen == run.history
    assert [record["steps"] for record in seen] == [6] * 5
    assert [record["validation"] is not None for record in seen] == [False, True, False, True, True]
    assert [record["bytes_up"] / model for record in seen] == [2] * 5
    assert [record["bytes_down"] / model for record in seen] == [2, 2, 3, 2, 3]


def test_a_held_out_client_never_trains_and_is_scored_on_all_its_data(tmp_path):
    data = vectors([60] * 3)
    held = train(tmp_path / "held", data, hold_out="b")
    train(tmp_path / "absent", {"a": data["a"], "c": data["c"]})
    assert_same(stored_weights(tmp_path / "held"), stored_weights(tmp_path / "absent"))
    x, y = data["b"]
    accuracy = (held.model()(torch.from_numpy(x)).argmax(1).numpy() == y).mean()
    assert held.results["accuracy"]["unseen"] == pytest.approx(accuracy)


def test_statistics_are_those_of_the_clients_training_data(tmp_path):
    x, y = vectors((80,))["a"]
    data = {name: {"train": (x + shift, y)} for name, shift in {"a": 0, "b": 10}.items()}
    settings = {"method": "fedavg", "validation_share": 0, "test_share": 0}
    with pytest.warns(unskew.UnskewWarning, match="last round is kept"):
        own = train(tmp_path / "own", data, **settings)
        averaged = train(tmp_path / "averaged", data, reestimate=False, **settings)
    np.testing.assert_allclose(own.model("b").extractor[0].running_mean, x.mean(0) + 10, rtol=1e-5)
    assert_same(averaged.model("b").state_dict(), averaged.model().state_dict())


def test_cosine_schedule():
    rates = [learning_rate(Settings(lr=2, rounds=4), round) for round in (1, 2, 3, 4)]
    assert rates == pytest.approx([2, 1 + 0.5**0.5, 1, 1 - 0.5**0.5])


@pytest.mark.parametrize("executor", ["clients", "stacked"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float64"])
def test_a_loss_is_computed_in_the_precision_asked_for_and_learns(tmp_path, executor, precision):
    seen = set()

    class Watching(unskew.Method):
        def phases(self, round, message):
            return [unskew.Phase("train", self.loss)]

        def loss(self, model, batch):
            seen.add((model.extractor(batch.x) @ model.head.weight.T).dtype)
            return {"loss": batch.cross_entropy(model(batch.x))}

    settings = {"method": Watching, "precision": precision, "executor": executor, "rounds": 4}
    run = train(tmp_path, vectors([90] * 4), **settings)
    assert seen == {getattr(torch, precision)}
    assert run.results["accuracy"]["own"] > 0.7


def _train_in_worker(out):
    train(out, vectors([30] * 4), method="fedavg", workers=2)


def test_a_run_in_a_worker_of_the_users_pool_gives_the_same_weights(tmp_path):
    _train_in_worker(tmp_path / "outside")
    # What makes a pool's worker differ: it is a daemon, and so may start no process.
    worker = multiprocessing.get_context("fork").Process(
        target=_train_in_worker, args=[tmp_path / "inside"], daemon=True
    )
    worker.start()
    worker.join()
    assert worker.exitcode == 0
    assert_same(stored_weights(tmp_path / "outside"), stored_weights(tmp_path / "inside"))
