"""The cache of a frozen trunk's features never changes what they are."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest
import torch
from torch import nn
from toy import images

from unskew.config.settings import Settings
from unskew.data import load_federation
from unskew.encoders.layers import SeveralLayers
from unskew.encoders.pretrained import timm_backbone
from unskew.engine.client import features
from unskew.engine.client.inputs import Hardware
from unskew.engine.client.trunk_passes import forward_passes
from unskew.runs import code_hash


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


def test_an_interrupted_pass_keeps_its_blocks(cache, monkeypatch):
    def interrupt(what, done, total):
        raise KeyboardInterrupt

    def stored():
        with closing(sqlite3.connect(next(cache.iterdir()))) as database:
            return database.execute("SELECT count(*) FROM features").fetchone()[0]

    monkeypatch.setattr(features, "BLOCK", 7)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(features, "advance", interrupt)
        embedded(Corner())
    assert stored() == 7
    embedded(Corner())
    assert stored() == 60


@pytest.mark.parametrize("threads", [1, 3])
def test_a_folded_trunk_on_several_threads_gives_the_plain_features(threads):
    trunk = SeveralLayers(timm_backbone("test_resnet", 32, False, None), [2]).eval()
    federation = load_federation(images((70,)), Settings(image_size=32))
    hardware = Hardware.choose("cpu")
    try:
        torch.set_num_threads(threads)
        found = features.embed(federation, trunk, hardware).clients["a"].train.inputs()
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(1)
    x = hardware.network_input(federation.clients["a"].train)
    np.testing.assert_allclose(found, trunk(x).detach(), rtol=1e-3, atol=1e-4)


def test_a_feature_has_the_same_bits_alone_and_among_others():
    trunk = timm_backbone("resnet18", 32, False, None).eval()
    examples = load_federation(images((70,)), Settings(image_size=32)).clients["a"].train
    with forward_passes(trunk, Hardware.choose("cpu")) as forward:
        alone, together = forward(examples.take(slice(1))), forward(examples)
    assert len(together) == len(examples)
    np.testing.assert_array_equal(alone, together[:1])


def test_features_from_another_rewriting_of_the_trunk_are_kept_apart(cache, monkeypatch):
    embedded(Corner())
    monkeypatch.setitem(code_hash._OURS, "encoders/winograd.py", "edited")
    embedded(Corner())
    assert len(list(cache.iterdir())) == 2
