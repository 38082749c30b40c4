import itertools

import numpy as np
import pytest
from PIL import Image


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """An empty cache for each test, since many of them look inside it."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("UNSKEW_CACHE", str(folder))
    return folder


@pytest.fixture
def root(tmp_path):
    return tmp_path / "images"


@pytest.fixture
def write(root):
    """Write images that all differ: `write("a/cat", 3)` makes a/cat/0.png to 2.png."""
    seeds = itertools.count()

    def write(folder, count=1, start=0):
        (root / folder).mkdir(parents=True, exist_ok=True)
        paths = [root / folder / f"{number}.png" for number in range(start, start + count)]
        for path in paths:
            pixels = np.random.default_rng(next(seeds)).integers(0, 256, (8, 8, 3), np.uint8)
            Image.fromarray(pixels).save(path)
        return paths

    return write


@pytest.fixture
def two_clients(root, write):
    """Site a has 10 cats and 10 dogs; b has 10 dogs and 10 eels."""
    for folder in ("a/cat", "a/dog", "b/dog", "b/eel"):
        write(folder, 10)
    return root
