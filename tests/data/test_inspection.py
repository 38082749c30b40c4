import json

import numpy as np
import pytest
from PIL import Image

from unskew.analysis.inspection import inspect
from unskew.errors import InputError, UnskewWarning

UNSPLIT = {"validation_share": 0, "test_share": 0}


def test_counts_sizes_duplicates_and_unreadable_files(two_clients):
    Image.new("L", (20, 10)).save(two_clients / "a/cat/0.png")
    with Image.open(two_clients / "a/dog/1.png") as image:
        image.save(two_clients / "b/eel/1.png", dpi=(300, 300))
    (two_clients / "a/cat/empty.jpg").touch()
    with pytest.warns(UnskewWarning, match="more than one label"):
        report = json.loads(json.dumps(inspect(two_clients, **UNSPLIT), allow_nan=False))
    assert (report["examples"], report["classes"]) == (40, {"cat": 10, "dog": 20, "eel": 10})
    assert report["clients"]["a"] == {
        "examples": 20,
        "train": 20,
        "validation": 0,
        "test": 0,
        "classes": {"cat": 10, "dog": 10, "eel": 0},
        "sizes": {"8x8": 19, "20x10": 1},
        "modes": {"RGB": 19, "L": 1},
    }
    assert report["duplicates"] == [
        {"names": ["a/dog/1.png", "b/eel/1.png"], "clients": ["a", "b"], "labels": ["dog", "eel"]}
    ]
    assert [file["name"] for file in report["unreadable"]] == ["a/cat/empty.jpg"]
    assert report["skew"]["labels"]["score"] == pytest.approx(0.5)


@pytest.mark.parametrize(("tint", "level"), [(0, "low"), (40, "strong")])
def test_the_probe_sees_a_tint_and_not_the_class_mix(tint, level):
    random = np.random.default_rng(0)

    def client(positives, tint):
        y = np.arange(200) < positives
        return random.integers(0, 100, (200, 8, 8, 3)) + 100 * y[:, None, None, None] + tint, y

    skew = inspect({"a": client(40, 0), "b": client(160, tint)}, image_size=8, **UNSPLIT)["skew"]
    assert skew["labels"]["score"] == pytest.approx(0.6)
    assert skew["appearance"]["level"] == level


def test_one_client_has_no_skew():
    assert inspect({"a": (np.eye(9), range(9))})["skew"] == {"labels": None, "appearance": None}


def test_an_unknown_setting_is_bad_input():
    with pytest.raises(InputError, match="colour"):
        inspect("demo", colour=1)
