"""Tiny clients, and short ways to train on them."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

import unskew
from unskew.data import load_federation
from unskew.engine.client.runtime import ClientRuntime
from unskew.engine.messages import Request
from unskew.runs.folder import RunFolder
from unskew.runs.run_config import RunConfig
from unskew.workflows.preparation import prepare

QUICK = {"rounds": 3, "workers": 1, "threads": 1, "device": "cpu", "diagnostics": False}


def vectors(sizes=(60, 60), features=6, classes=3, seed=0):
    """Each class raises one column, and each client shifts all of them."""
    rng = np.random.default_rng(seed)
    clients = {}
    for index, size in enumerate(sizes):
        y = np.arange(size) % classes
        x = rng.normal(size=(size, features)) + 2 * np.eye(features)[y] + index
        clients["abcdefgh"[index]] = x.astype(np.float32), y
    return clients


def images(sizes=(30, 30), side=8):
    """Each class lights one row, and each client has its own brightness."""
    rng = np.random.default_rng(0)
    clients = {}
    for index, size in enumerate(sizes):
        y = np.arange(size) % 3
        x = rng.integers(60, size=(size, side, side, 3), dtype=np.uint8) + 20 * index
        x[np.arange(size), 2 * y + 1] += 100
        clients["abcdefgh"[index]] = x, y
    return clients


def save_npz(folder, clients):
    folder.mkdir(exist_ok=True)
    for name, (x, y) in clients.items():
        np.savez(folder / f"{name}.npz", x=x, y=y)
    return folder


def train(out, source=None, **settings):
    return unskew.train(vectors() if source is None else source, out=out, **QUICK | settings)


def stored_weights(folder):
    """Every tensor of the finished models in a run folder."""
    files = [Path(folder, "shared.safetensors"), *Path(folder).glob("clients/*/model.safetensors")]
    return {
        f"{file.relative_to(folder)}:{name}": value
        for file in files
        for name, value in load_file(file).items()
    }


def assert_same(first, second, tolerance=0):
    assert first
    torch.testing.assert_close(first, second, rtol=tolerance, atol=tolerance)


def changed(before, after):
    return {name for name in before if not torch.equal(before[name], after[name])}


def make_runtime(out, source=None, **settings):
    """The client half alone, with every example used for training."""
    run_config = RunConfig.from_values(QUICK | {"validation_share": 0, "test_share": 0} | settings)
    federation = load_federation(vectors() if source is None else source, run_config.settings)
    run_config = prepare(run_config, federation)
    initial_model = run_config.build(federation.spec, len(federation.classes))
    return ClientRuntime(initial_model, federation, run_config.settings, RunFolder(out))


def play_round(runtime, server, round):
    """One round by hand: the messages, the replies and the server's next state."""
    rng = np.random.default_rng(0)
    version = round - 1 if any(runtime.folder.clients.glob("*/state-*")) else 0
    messages = {name: runtime.method.send(server, name, rng) for name in runtime.federation.clients}
    replies = runtime.handle(
        [Request(name, "train", round, version, tensors=sent) for name, sent in messages.items()]
    )
    updates = [unskew.Update(reply.client, reply.examples, reply.tensors) for reply in replies]
    return messages, replies, runtime.method.merge(server, updates, rng)
