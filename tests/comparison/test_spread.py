"""Through submitit's local engine, which starts real processes."""

import os
import sqlite3
from contextlib import closing

import pytest
from toy import QUICK, assert_same, images, stored_weights, train, vectors

import unskew
from unskew.engine.client import features
from unskew.workflows.spreading import Spread

FROZEN = {"backbone": "test_resnet", "freeze": True, "method": "dfl-linear", "image_size": 32}


def test_jobs_do_a_whole_comparison_whose_runs_are_then_reused(tmp_path):
    def note_process(record):
        (tmp_path / f"{os.getpid()}.pid").touch()

    settings = QUICK | {"methods": ["local", "fedavg"], "seeds": 2, "grid": {"lr": [0.01, 0.1]}}
    settings |= {"out": tmp_path / "out", "callback": note_process}
    spread = unskew.compare(vectors(), spread="local:2", **settings)
    assert (spread.finished, spread.planned) == (6, 6)
    assert unskew.compare(vectors(), **settings).rows == spread.rows
    processes = {int(file.stem) for file in tmp_path.glob("*.pid")}
    assert len(processes) == 2
    assert os.getpid() not in processes


def test_jobs_compute_every_feature_of_a_run(tmp_path, monkeypatch):
    import timm
    from safetensors.torch import save_file

    save_file(timm.create_model("test_resnet").state_dict(), tmp_path / "weights.safetensors")
    settings = FROZEN | {"weights": tmp_path / "weights.safetensors"}
    train(tmp_path / "alone", images(), **settings)

    def only_from_the_cache(examples, forward, *others, find=features._features):
        return find(examples, None, *others)

    monkeypatch.setenv("UNSKEW_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(features, "_features", only_from_the_cache)
    train(tmp_path / "spread", images(), spread="local:2", **settings)
    assert_same(stored_weights(tmp_path / "spread"), stored_weights(tmp_path / "alone"), 1e-2)
    (file,) = (tmp_path / "cache/features").iterdir()
    with closing(sqlite3.connect(file)) as database:
        assert database.execute("SELECT count(*) FROM features").fetchone() == (60,)
    assert not list((tmp_path / "cache/jobs").iterdir())


def test_a_job_that_fails_leaves_its_log(tmp_path, monkeypatch):
    monkeypatch.setenv("UNSKEW_CACHE", str(tmp_path))
    with pytest.raises(unskew.UnskewError, match=r"A job failed.*See the logs in"):
        Spread("local", 1).run(lambda share: 1 / 0)
    assert any("ZeroDivisionError" in log.read_text() for log in tmp_path.rglob("*.err"))


@pytest.mark.parametrize(
    ("spread", "message"),
    [
        ("ray:2", "local:N or slurm:N"),
        ("local:0", "from 1 to 1,000"),
        ("local:2", "frozen backbone"),
    ],
)
def test_what_cannot_be_spread_is_refused(tmp_path, spread, message):
    with pytest.raises(unskew.InputError, match=message):
        train(tmp_path, spread=spread)
