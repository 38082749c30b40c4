import multiprocessing
import os
import pickle
import time

import numpy as np
import pytest
from PIL import Image
from torch import nn
from toy import QUICK
from typer.testing import CliRunner

import unskew
from unskew.cli import app
from unskew.config.data import DataSettings
from unskew.data import load_federation, load_unlabelled
from unskew.errors import InputError, UnskewError
from unskew.inputs import InputSpec
from unskew.inputs.images import cache as cache_module
from unskew.inputs.images.decoding import decode_files
from unskew.inputs.images.on_demand import ImagesOnDemand

SPEC = InputSpec((8, 8, 3), kind="images")
FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


def train(root):
    settings = DataSettings(image_size=8, validation_share=0, test_share=0)
    return load_federation(root, settings).clients["a"].train


def pixels(root):
    return train(root).inputs().tobytes()


@pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")
def test_clearing_deletes_all_that_was_cached_and_nothing_else(
    two_clients, tmp_path_factory, monkeypatch
):
    cache, out = (tmp_path_factory.mktemp(name) for name in ("cache", "run"))
    monkeypatch.setenv("UNSKEW_CACHE", str(cache))
    trunk = nn.Sequential(nn.Conv2d(3, 2, 3), nn.Flatten())
    unskew.train(
        two_clients, out=out, method="fedavg", backbone=trunk, freeze=True, image_size=8, **QUICK
    )
    assert list(cache.glob("images/*/pixels")) and list(cache.glob("features/*"))
    mine = [cache / "images/leeds/index.json", cache / "features/mine.sqlite"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    assert CliRunner().invoke(app, ["clear-cache"]).exit_code == 0
    assert set(cache.glob("*/**/*")) == {*mine, mine[0].parent}


def test_images_are_decoded_once_and_mapped(two_clients, monkeypatch):
    first = pixels(two_clients)
    monkeypatch.delattr(cache_module, "decode_files")
    assert pixels(two_clients) == first
    assert isinstance(train(two_clients).store.base, np.memmap)


def test_a_change_is_noticed_even_at_the_same_size_and_time(root, cache):
    path = root / "a/cat/0.bmp"
    path.parent.mkdir(parents=True)
    loaded = []
    for grey in (10, 20):
        Image.new("L", (8, 8), grey).save(path)
        os.utime(path, (0, 0))
        loaded.append(train(root))
    assert [examples.inputs().max() for examples in loaded] == [10, 20]
    assert len(list(cache.rglob("pixels"))) == 1


def test_an_interrupted_or_cut_entry_is_rebuilt(two_clients, write, cache, monkeypatch):
    def interrupted(paths, spec):
        yield np.zeros((len(paths), *spec.shape), np.uint8), []
        raise KeyboardInterrupt

    pixels(two_clients)
    write("a/cat")
    expected = load_unlabelled(two_clients / "a", SPEC).inputs().tobytes()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cache_module, "decode_files", interrupted)
        pixels(two_clients)
    assert pixels(two_clients) == expected
    for file in cache.rglob("pixels"):
        os.truncate(file, 5)
    assert pixels(two_clients) == expected


@pytest.mark.parametrize("name", ["pixels", "index.json", "seal"])
@pytest.mark.parametrize("damage", ["a digit", "zeros", "emptied", "removed"])
def test_a_damaged_entry_is_rebuilt(two_clients, cache, name, damage):
    def read():
        federation = load_federation(two_clients, DataSettings(image_size=8))
        return federation.fingerprint, pixels(two_clients)

    expected = read()
    for file in cache.rglob(name):
        content = file.read_bytes()
        digit = b"1" if content[5:6] == b"0" else b"0"
        damaged = {"a digit": content[:5] + digit + content[6:], "zeros": bytes(len(content))}
        file.unlink()
        if damage != "removed":
            file.write_bytes(damaged.get(damage, b""))
    assert read() == expected


def test_of_several_processes_only_one_fills_the_cache(two_clients, monkeypatch):
    decodings, together = FORK.Value("i", 0), FORK.Barrier(3)

    def decode_slowly(paths, spec):
        with decodings.get_lock():
            decodings.value += 1
        time.sleep(0.2)  # so that the others arrive meanwhile
        return decode_files(paths, spec)

    monkeypatch.setattr(cache_module, "decode_files", decode_slowly)
    with FORK.Pool(3, initializer=together.wait) as pool:
        results = pool.map(pixels, [two_clients] * 3)
    assert results == [load_unlabelled(two_clients / "a", SPEC).inputs().tobytes()] * 3
    assert decodings.value == 2  # once for each client


def test_an_unwritable_cache_is_explained(two_clients, monkeypatch):
    monkeypatch.setenv("UNSKEW_CACHE", str(two_clients / "a/cat/0.png"))
    with pytest.raises(UnskewError, match="set UNSKEW_CACHE to another folder"):
        train(two_clients)


def test_images_on_demand_work_after_a_fork_and_a_copy(write):
    paths = [str(path) for path in write(".", 6)]
    rows = np.array([4, 1, 4, 5])
    expected = load_unlabelled(paths, SPEC).inputs(rows).tobytes()
    store = ImagesOnDemand(paths, SPEC)
    store.prefetch(rows[:2])
    results = FORK.Queue()
    FORK.Process(target=lambda: results.put(store[rows].tobytes()), daemon=True).start()
    assert results.get(timeout=20) == expected
    assert pickle.loads(pickle.dumps(store))[rows].tobytes() == expected
    assert store[rows].tobytes() == expected


def test_prefetched_images_are_not_read_again(write):
    (path,) = write(".")
    store, rows = ImagesOnDemand([str(path)], SPEC), np.array([0])
    expected = store[rows]
    store.prefetch(rows)
    store._pending[0].result()
    path.unlink()
    np.testing.assert_array_equal(store[rows], expected)
    with pytest.raises(InputError, match=r"0\.png cannot be read"):
        store[rows]
