import pytest
import torch
from by_hand import make_runtime, play_round
from toy import assert_same, stored_weights, train, vectors

import unskew
from unskew.engine.stages.selection import has_stalled


def history(*scores):
    return [
        {"round": round, "validation": metric, "validation_loss": loss}
        for round, (metric, loss) in enumerate(scores, 1)
    ]


def test_a_run_has_stalled_when_neither_the_metric_nor_the_loss_improves():
    assert has_stalled(history((0.9, 1), (0.8, 2), (0.9, 1)), 2)
    assert not has_stalled(history((0.9, 1), (0.8, 2), (0.8, 0.5)), 2)
    assert not has_stalled(history((0.9, 1), (0.95, 2), (0.8, 2)), 2)
    assert not has_stalled(history((0.9, 1), (None, None), (None, None)), 2)
    assert not has_stalled(history((0.9, 1), (0.8, 2), (0.8, 2)), None)


def test_a_run_goes_on_while_only_its_shared_model_improves():
    def with_shared(*metrics):
        records = history((0.9, 1), (0.8, 2), (0.8, 2))
        firsts = ({"validation": metric, "validation_loss": 1} for metric in metrics)
        return [r | {"first_candidate": first} for r, first in zip(records, firsts, strict=True)]

    assert not has_stalled(with_shared(0.5, 0.6, 0.7), 2)
    assert has_stalled(with_shared(0.7, 0.6, 0.5), 2)


def test_patience_ends_a_run_at_the_same_round_after_an_interruption(tmp_path):
    settings = {"rounds": 200, "patience": 3, "lr": 0.1, "checkpoint_seconds": 0}
    whole = train(tmp_path / "whole", **settings).results
    assert whole["selected_round"] + 3 <= whole["rounds"] < 50

    def interrupt(record):
        if record["round"] == whole["rounds"] - 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "cut", callback=interrupt, **settings)
    assert unskew.resume(tmp_path / "cut", vectors()).results["rounds"] == whole["rounds"]
    assert_same(stored_weights(tmp_path / "cut"), stored_weights(tmp_path / "whole"))


@pytest.mark.filterwarnings("ignore:No site has validation")
@pytest.mark.parametrize("executor", ["clients", "stacked"])
def test_each_clients_step_is_clipped_on_its_own(tmp_path, executor):
    plain = {"lr": 1.0, "momentum": 0, "weight_decay": 0, "local_steps": 1, "executor": executor}
    runtime = make_runtime(tmp_path, method="fedavg", clip_norm=0.01, **plain)
    _, replies, _ = play_round(runtime, runtime.method.start(runtime.initial), 1)
    for reply in replies:
        steps = [reply.tensors[name] - runtime.initial[name] for name in runtime.reused.trainable]
        assert torch.cat([step.flatten() for step in steps]).norm() == pytest.approx(0.01, rel=1e-3)
