import json
import shutil

from using.sites import stdout

import unskew


def test_inspect_shows_counts_problems_and_skew(sites, tmp_path):
    data = shutil.copytree(sites, tmp_path / "data")
    shutil.copy(data / "leeds/benign/0020.png", data / "leeds/malignant/copy.png")
    (data / "porto/benign/bad.png").write_bytes(b"not an image")
    text = stdout("inspect", data)
    rows = [line.split() for line in text.splitlines()]
    assert text.startswith("2 sites, 2 classes, 161 images, read at 32 px.")
    assert ["malignant", "81", "41", "40"] in rows
    assert "Sizes: 20x20 (161)\nModes: RGB (161)" in text
    assert "leeds/benign/0020.png = leeds/malignant/copy.png (with different labels)" in text
    assert "Unreadable: 1\n" in text
    assert "bad.png is not a JPEG" in text
    assert "Skew in labels: low" in text
    assert "Skew in appearance: strong" in text


def test_json_is_what_the_function_returns(sites):
    printed = json.loads(stdout("inspect", sites, "--json", "--image-size", 8))
    assert printed == unskew.inspect(sites, image_size=8)
    assert printed["input_shape"] == [8, 8, 3]


def test_one_client_has_no_skew(sites, tmp_path):
    shutil.copytree(sites / "leeds", tmp_path / "leeds")
    assert "Skew in appearance: too few sites" in stdout("inspect", tmp_path)
