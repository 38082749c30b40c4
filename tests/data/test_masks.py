import numpy as np
import pytest
from PIL import Image

import unskew


@pytest.mark.parametrize("labels", [("images", "masks"), ("0.png", "1.png")])
def test_masks_are_not_taken_for_classes(tmp_path, labels):
    every = np.random.default_rng(0).integers(255, size=(20, 8, 8, 3), dtype=np.uint8)
    for number, pixels in enumerate(every):
        (folder := tmp_path / "data/a" / labels[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    with pytest.raises(unskew.InputError, match="does no segmentation"):
        unskew.train(tmp_path / "data", out=tmp_path / "run", backbone="tiny")
