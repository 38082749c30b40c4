"""Real processes, really killed."""

import errno
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
import toy
from torch import nn
from toy import assert_same, save_npz, stored_weights, train, vectors

import unskew
from unskew.runs.checkpoint import load_checkpoint
from unskew.runs.folder import RunFolder

ROUNDS = 25
needs_fork = pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available(), reason="needs worker processes"
)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_npz(tmp_path_factory.mktemp("data"), vectors((60, 60, 60)))


@pytest.fixture(scope="module")
def unbroken(source, tmp_path_factory):
    return stored_weights(train(tmp_path_factory.mktemp("run"), source, rounds=ROUNDS).path)


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@needs_fork
@pytest.mark.parametrize(
    ("victim", "signum", "status", "message"),
    [
        ("parent", signal.SIGKILL, -9, ""),
        ("parent", signal.SIGTERM, 1, "repeat the command"),
        ("group", signal.SIGINT, 1, "repeat the command"),
        ("worker", signal.SIGKILL, 1, "A worker process died (exit code -9)"),
    ],
)
def test_a_killed_run_leaves_no_process_and_resumes_to_the_same_weights(
    tmp_path, source, unbroken, victim, signum, status, message
):
    # Only kill -9 of the parent relies on a timed checkpoint; the others save on the way out.
    seconds = 0 if status == -9 else 1000
    command = [sys.executable, "-m", "unskew", "train", source, "--out", tmp_path, "--workers=2"]
    command += [f"--rounds={ROUNDS}", "--set=diagnostics=false", "--set=threads=1"]
    command += [f"--set=checkpoint_seconds={seconds}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        folder = RunFolder(tmp_path)
        wait_for(lambda: any(folder.clients.glob("*/state-[3-9].safetensors")))
        os.killpg(process.pid, signal.SIGSTOP)
        workers = psutil.Process(process.pid).children()
        try:
            with pytest.raises(unskew.InputError, match="Another process is using"):
                unskew.resume(tmp_path)
            with pytest.raises(unskew.InputError, match="Another process is using"):
                train(tmp_path, source, overwrite=True)
        finally:
            targets = {"parent": process.pid, "group": -process.pid, "worker": workers[0].pid}
            os.kill(targets[victim], signum)
            os.killpg(process.pid, signal.SIGCONT)
        errors = process.communicate(timeout=120)[1]

    assert (process.returncode, len(workers)) == (status, 2)
    assert message in errors and "Traceback" not in errors
    wait_for(lambda: all(map(is_gone, workers)))
    assert 2 <= load_checkpoint(folder).now.round < ROUNDS
    assert_same(stored_weights(unskew.resume(tmp_path, workers=1).path), unbroken)


def test_a_disk_that_fills_at_any_write_loses_nothing(tmp_path, monkeypatch):
    data, settings = vectors((20, 20)), {"rounds": 2, "checkpoint_seconds": 0, "width": 0.05}
    room, real_fsync = [10**6], os.fsync

    def fsync(descriptor):
        room[0] -= 1
        if room[0] < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real_fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    expected = stored_weights(train(tmp_path / "whole", data, **settings).path)
    writes = 10**6 - room[0]
    assert writes > 20
    for allowed in range(writes):
        out, room[0] = tmp_path / str(allowed), allowed
        with pytest.raises(unskew.UnskewError, match="No space left on device"):
            train(out, data, **settings)
        room[0] = 10**6
        run = unskew.resume(out, data) if RunFolder(out).started else train(out, data, **settings)
        assert_same(stored_weights(run.path), expected)


def test_a_non_finite_loss_names_round_and_client_and_keeps_the_last_good_round(tmp_path):
    class Explodes(unskew.Method):
        def phases(self, round, message):
            def loss(model, batch):
                poisoned = round == 3 and batch.x.mean() > 0.9  # only client b is that bright
                return {"loss": batch.cross_entropy(model(batch.x)) / (0 if poisoned else 1)}

            return [unskew.Phase("train", loss)]

    with pytest.raises(unskew.UnskewError, match="round 3 at site 'b'"):
        train(tmp_path, method=Explodes, rounds=5)
    progress = load_checkpoint(RunFolder(tmp_path))
    assert progress.now.round == 2
    assert all(value.isfinite().all() for value in progress.now.server.values())


def test_repeating_train_goes_on_only_with_the_same_run(tmp_path):
    def stop(record):
        raise KeyboardInterrupt

    settings, rounds = {"method": "fedavg", "rounds": 4}, []
    whole = toy.train(tmp_path / "whole", **settings)
    with pytest.raises(KeyboardInterrupt):
        toy.train(tmp_path / "run", callback=stop, **settings)
    for changes in ({"lr": 0.01}, {"source": toy.vectors(seed=1)}):
        with pytest.raises(unskew.InputError, match="holds an unfinished run"):
            toy.train(tmp_path / "run", **settings | changes)
    run = toy.train(tmp_path / "run", callback=lambda r: rounds.append(r["round"]), **settings)
    assert rounds == [2, 3, 4]
    toy.assert_same(toy.stored_weights(run.path), toy.stored_weights(whole.path))


def test_repeating_train_never_goes_on_with_another_network_of_the_same_name(tmp_path):
    def stop(record):
        raise KeyboardInterrupt

    first, second = (nn.Sequential(nn.Linear(6, 4), nn.LeakyReLU(slope)) for slope in (0.1, 0.5))
    with pytest.raises(KeyboardInterrupt):
        toy.train(tmp_path, backbone=first, callback=stop)
    with pytest.raises(unskew.InputError, match="unskew resume"):
        toy.train(tmp_path, backbone=second)
