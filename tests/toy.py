"""Tiny sites, and short ways to train on them."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

import unskew
from unskew.methods import METHODS

QUICK = {"rounds": 3, "workers": 1, "threads": 1, "device": "cpu", "diagnostics": False}
FOR_VECTORS = [name for name in METHODS if name != "fedfa"]


def vectors(sizes=(60, 60), features=6, classes=3, seed=0):
    """Each class raises one column, and each site shifts all of them."""
    rng = np.random.default_rng(seed)
    clients = {}
    for index, size in enumerate(sizes):
        y = np.arange(size) % classes
        x = rng.normal(size=(size, features)) + 2 * np.eye(features)[y] + index
        clients["abcdefgh"[index]] = x.astype(np.float32), y
    return clients


def images(sizes=(30, 30), side=8):
    """Each class lights one row, and each site has its own brightness."""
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
