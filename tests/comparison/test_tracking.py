import json

import pytest
from toy import QUICK, train, vectors

import unskew

SOURCE = dict(zip(["a", "St. Mary's (2)"], vectors().values(), strict=True))


def validation_of(run):
    lines = (run.path / "metrics.jsonl").read_text().splitlines()
    return [(record["round"], record["validation"]) for record in map(json.loads, lines)]


def test_events_name_the_method_the_seed_and_the_client(tmp_path):
    events = []
    variant = {"slow": {"method": "fedavg", "lr": 0.001}}
    settings = QUICK | {"methods": ["slow", "local"], "method_settings": variant, "seeds": 2}
    done = unskew.compare(vectors(), out=tmp_path, track=events.append, **settings)
    assert {(e["method"], e["seed"], e["client"]) for e in events} == {
        (method, seed, client)
        for method in ("slow", "local")
        for seed in (0, 1)
        for client in (None, "a", "b")
    }
    tests = [e["scores"].get("test/balanced_accuracy") for e in events if e["client"] is None]
    assert [s for s in tests if s is not None] == pytest.approx([row["own"] for row in done.rows])


def test_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(tmp_path, SOURCE, track="tensorboard", rounds=1)
    run = train(tmp_path, SOURCE, track="tensorboard", overwrite=True)
    stored = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    logged = [(each.step, pytest.approx(each.value)) for each in stored.Scalars("validation")]
    assert logged == validation_of(run)
    assert len(stored.Scalars("clients/a/train/specific")) == 3


def test_mlflow(tmp_path, monkeypatch):
    import mlflow

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    run = train(tmp_path / "run", SOURCE, track="mlflow", seed=4)
    stored = mlflow.last_active_run()
    assert (stored.info.run_name, stored.data.params["seed"]) == ("dfl, seed 4", "4")
    history = mlflow.MlflowClient().get_metric_history(stored.info.run_id, "validation")
    assert [(each.step, each.value) for each in history] == validation_of(run)
    assert sum(name.endswith("/test/accuracy") for name in stored.data.metrics) == 2


def test_wandb(tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for folder in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{folder}", str(tmp_path))
    train(tmp_path / "run", SOURCE, track="wandb")
    wandb.teardown()
    (stored,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"dfl, seed 0" in stored.read_bytes()
    assert b"clients/a/test/accuracy" in stored.read_bytes()


def test_a_tracker_that_fails_does_not_end_the_training(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.utils.tensorboard.SummaryWriter.add_scalar", lambda *_: 1 / 0)
    with pytest.warns(unskew.UnskewWarning, match="Tracking with tensorboard stopped"):
        assert train(tmp_path, track="tensorboard").results["rounds"] == 3
