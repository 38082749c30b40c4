import weakref

import numpy as np
import pytest
import torch
from torch import nn
from toy import FOR_VECTORS, assert_same, changed, images, stored_weights, train, vectors

import unskew
from unskew.methods import METHODS


class Stop(Exception):
    pass


def stop_after(round):
    def callback(record):
        if record["round"] == round:
            raise Stop

    return callback


def without_costs(run):
    """Resuming takes time, and asks for the sites' styles again."""
    costs = {"seconds", "bytes_up", "megabytes"}
    return [{key: each[key] for key in each.keys() - costs} for each in [*run.history, run.results]]


@pytest.mark.parametrize("method", [name for name in FOR_VECTORS if "linear" not in name])
def test_two_rounds_and_two_resumed_equal_four(tmp_path, method):
    data = vectors((40, 40, 40))
    settings = {
        "method": method,
        "rounds": 4,
        "clients_per_round": 2,
        "restyle": method != "pooled",
    }
    whole = train(tmp_path / "whole", data, **settings)
    with pytest.raises(Stop):  # round 1 is announced once round 2 has trained
        train(tmp_path / "broken", data, callback=stop_after(1), **settings)
    assert len((tmp_path / "broken/metrics.jsonl").read_text().splitlines()) == 2
    resumed = unskew.resume(tmp_path / "broken", data)
    assert_same(stored_weights(whole.path), stored_weights(resumed.path))
    assert without_costs(whole) == without_costs(resumed)


def test_a_method_alone_equals_it_after_another_and_the_seed_matters(tmp_path):
    def with_dropout():
        return nn.Sequential(nn.Linear(6, 8), nn.Dropout())

    train(tmp_path / "alone", backbone=with_dropout)
    train(tmp_path / "other", method="fedgen", backbone=with_dropout)
    train(tmp_path / "after", backbone=with_dropout)
    train(tmp_path / "seed", backbone=with_dropout, seed=1)
    assert_same(stored_weights(tmp_path / "alone"), stored_weights(tmp_path / "after"))
    assert changed(stored_weights(tmp_path / "alone"), stored_weights(tmp_path / "seed"))


def test_test_labels_choose_nothing(tmp_path):
    def split(permute):
        clients = {}
        for name, (x, y) in vectors((90, 90)).items():
            test = np.random.default_rng(0).permutation(y[60:]) if permute else y[60:]
            parts = {"train": (x[:40], y[:40]), "val": (x[40:60], y[40:60]), "test": (x[60:], test)}
            clients[name] = parts
        return clients

    true, permuted = (train(tmp_path / str(p), split(p), rounds=6) for p in (False, True))
    assert_same(stored_weights(true.path), stored_weights(permuted.path))
    assert true.results["selected_round"] == permuted.results["selected_round"]
    assert true.results["accuracy"]["own"] > permuted.results["accuracy"]["own"] + 0.2


@pytest.mark.parametrize("executor", ["clients", "stacked"])
def test_any_number_of_workers_gives_the_same_weights(tmp_path, executor):
    settings = {"executor": executor, "backbone": "tiny", "image_size": 8, "restyle": True}
    for workers in (1, 2, 3):
        train(tmp_path / str(workers), images([30] * 5), workers=workers, **settings)
    assert_same(stored_weights(tmp_path / "1"), stored_weights(tmp_path / "2"))
    assert_same(stored_weights(tmp_path / "1"), stored_weights(tmp_path / "3"))


@pytest.mark.filterwarnings("error:Cannot stack")
@pytest.mark.parametrize(
    ("method", "more"),
    [(method, {}) for method in METHODS if method != "pooled"]
    + [("dfl", {"optimizer": "adamw", "local_epochs": 2, "augment": [], "reestimate": False})],
)
def test_stacked_clients_agree_with_ordinary_ones(tmp_path, monkeypatch, method, more):
    from unskew.engine.client import trainer

    stacks = []
    stack = trainer.StackedClients
    monkeypatch.setattr(trainer, "StackedClients", lambda *a: stacks.append(a) or stack(*a))
    settings = {"method": method, "backbone": "tiny", "image_size": 8, "precision": "float64"}
    settings |= {"restyle": True, "batch_size": 8, "rounds": 2, **more}
    for executor in ("clients", "stacked"):
        assert not stacks
        train(tmp_path / executor, images([30, 30, 30, 30, 45]), executor=executor, **settings)
    assert stacks
    assert_same(stored_weights(tmp_path / "clients"), stored_weights(tmp_path / "stacked"), 1e-7)


@pytest.mark.parametrize(("size", "stacks"), [(None, [3, 3]), (6, [6]), (2, [2, 2, 2])])
def test_stack_size_bounds_the_clients_in_a_stack(tmp_path, monkeypatch, size, stacks):
    from unskew.engine.client import trainer

    seen, stack = [], trainer.StackedClients
    monkeypatch.setattr(trainer, "StackedClients", lambda *a: seen.append(len(a[1])) or stack(*a))
    settings = {"method": "fedavg", "rounds": 1, "executor": "stacked", "stack_size": size}
    train(tmp_path, vectors([30] * 6), batch_size=4, local_steps=1, **settings)
    assert seen == stacks


def test_a_model_that_cannot_be_stacked_runs_the_ordinary_way(tmp_path):
    def with_dropout():
        return nn.Sequential(nn.Linear(6, 8), nn.Dropout())

    data = vectors([40] * 4)
    train(tmp_path / "clients", data, backbone=with_dropout, executor="clients")
    with pytest.warns(unskew.UnskewWarning, match="Cannot stack"):
        train(tmp_path / "stacked", data, backbone=with_dropout, executor="stacked")
    assert_same(stored_weights(tmp_path / "clients"), stored_weights(tmp_path / "stacked"))


def test_a_failed_stack_is_freed_before_its_clients_train_one_by_one(tmp_path, monkeypatch):
    from unskew.engine.client import trainer

    stacks, alive = [], []

    class Overflowing(trainer.StackedClients):
        def call(self, function, *arguments):
            stacks.append(weakref.ref(self))
            raise torch.OutOfMemoryError("out of memory")

    class Checking(trainer.SingleClient):
        def weights(self):
            alive.append(stacks[-1]() is not None)
            return super().weights()

    monkeypatch.setattr(trainer, "StackedClients", Overflowing)
    monkeypatch.setattr(trainer, "SingleClient", Checking)
    settings = {"method": "fedavg", "rounds": 1, "executor": "stacked", "stack_size": 2}
    with pytest.warns(unskew.UnskewWarning, match="Cannot stack sites: out of memory"):
        train(tmp_path, batch_size=4, local_steps=1, **settings)
    assert alive == [False, False]
