"""The cache of a frozen trunk's features never changes what they are."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest
import torch
from torch import nn
from toy import images

from unskew.config.training import Settings
from unskew.data import load_federation
from unskew.engine.client import features
from unskew.engine.client.inputs import Hardware


class Corner(nn.Module):
    """Gives one pixel of each image, times a number that is no weight."""

    def __init__(self, factor=1.0):
        super().__init__()
        self.register_buffer("factor", torch.tensor(factor), persistent=False)

    def forward(self, x):
        return x[:, :, 1, 0] * self.factor


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("UNSKEW_CACHE", str(tmp_path))
    return tmp_path / "features"


def embedded(trunk):
    federation = load_federation(images(), Settings())
    embedded = features.embed(federation, trunk, Hardware.choose("cpu"))
    return embedded.clients["a"].train.inputs()


def test_features_are_computed_once(cache):
    first = embedded(Corner())
    (file,) = cache.iterdir()
    with closing(sqlite3.connect(file)) as database, database:
        database.execute(
            "CREATE TRIGGER no BEFORE INSERT ON features BEGIN SELECT RAISE(FAIL, 'again'); END"
        )
    np.testing.assert_array_equal(embedded(Corner()), first)
    assert list(cache.iterdir()) == [file]


def test_other_buffers_and_other_code_give_other_features(monkeypatch):
    first = embedded(Corner())
    np.testing.assert_array_equal(embedded(Corner(2.0)), 2 * first)
    monkeypatch.setattr(Corner, "forward", lambda self, x: -x[:, :, 1, 0])
    np.testing.assert_array_equal(embedded(Corner()), -first)


def test_a_trunk_that_cannot_be_compared_is_not_cached(cache):
    trunk = Corner()
    trunk.numbers = (number for number in range(3))
    assert embedded(trunk).shape[1] == 3 and not cache.exists()


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE features SET value = zeroblob(12)",
        "UPDATE features SET value = substr(value, 2)",
        "UPDATE features SET value = CAST(x'ff' AS TEXT)",
        "ALTER TABLE features DROP COLUMN crc",
        lambda content: content[: len(content) // 2],
        lambda content: b"no database" + content[11:],
    ],
)
def test_a_damaged_cache_is_made_again(cache, caplog, damage):
    first = embedded(Corner())
    (file,) = cache.iterdir()
    if callable(damage):
        file.write_bytes(damage(file.read_bytes()))
    else:
        with closing(sqlite3.connect(file)) as database, database:
            database.execute(damage)
    for _ in range(2):
        assert embedded(Corner()).tobytes() == first.tobytes()
    assert caplog.text.count("is damaged") == 1
