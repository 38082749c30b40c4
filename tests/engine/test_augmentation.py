import numpy as np
import pytest
import torch
from toy import QUICK, assert_same, changed, images, stored_weights, train, vectors

import unskew
from unskew.engine.client.augmentation import transformed
from unskew.inputs import INPUTS
from unskew.inputs.images.augmentation import draw_colours, recolour

SMALL = {"method": "fedavg", "backbone": "tiny", "image_size": 8}


def add_noise(image):
    return image + 0.1 * torch.randn_like(image)


def test_each_image_gets_a_colour_change_of_its_own_within_the_limits():
    grey = torch.full((500, 2, 2, 3), 128, dtype=torch.uint8)
    colours = torch.from_numpy(draw_colours(["colour"], (500,), np.random.default_rng(0)))
    pixels = recolour(grey, colours).flatten(1, 2).float()
    assert (pixels == pixels[:, :1]).all()
    assert 128 * 0.7 * 0.9 - 1 <= pixels.min() < 90
    assert 170 < pixels.max() <= 128 * 1.3 * 1.1 + 1
    assert (pixels[:, 0].amax(1) / pixels[:, 0].amin(1)).max() == pytest.approx(1.1 / 0.9, abs=0.02)


def test_a_transform_gets_one_image_between_0_and_1():
    pixels = torch.arange(24, dtype=torch.uint8).view(2, 2, 2, 3)
    assert torch.equal(transformed(INPUTS["images"], pixels, lambda image: 1 - image), 255 - pixels)
    assert torch.equal(
        transformed(INPUTS["images"], pixels, lambda image: image.flip(2)), pixels.flip(2)
    )


@pytest.mark.parametrize("change", [{"augment": "shift,colour"}, {"transform": add_noise}])
def test_a_random_change_reaches_training_and_resumes_to_the_same_bits(tmp_path, change):
    def interrupt(record):
        raise KeyboardInterrupt

    train(tmp_path / "plain", images(), **SMALL)
    train(tmp_path / "whole", images(), **SMALL | change)
    assert changed(stored_weights(tmp_path / "plain"), stored_weights(tmp_path / "whole"))
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "cut", images(), callback=interrupt, **SMALL | change)
    if "transform" in change:
        with pytest.raises(unskew.InputError, match="pass it again as --transform"):
            unskew.resume(tmp_path / "cut", images())
    unskew.resume(tmp_path / "cut", images(), transform=change.get("transform"))
    assert_same(stored_weights(tmp_path / "cut"), stored_weights(tmp_path / "whole"))
    assert unskew.load(tmp_path / "cut").model("a")(torch.zeros(1, 3, 8, 8)).shape == (1, 3)


def test_a_comparison_runs_again_when_its_transform_changes(tmp_path):
    def trained(factor):
        rounds = []
        settings = QUICK | {"methods": ["fedavg"], "seeds": 1, "callback": rounds.append}
        unskew.compare(vectors(), out=tmp_path, transform=lambda row: row * factor, **settings)
        return bool(rounds)

    assert [trained(2), trained(2), trained(3)] == [True, False, True]


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda image: image[:, :4], r"shape \(3, 8, 8\), not torch.float32 \(3, 4, 8\)"),
        (lambda image: image.numpy(), "not ndarray"),
        (lambda image: image * 255, "between 0 and 1"),
        (lambda image: image.convert("L"), "fails on a tensor of shape"),
        (torch.nn.Dropout, "a function, or an object"),
        ("nowhere:nothing", "Cannot import"),
    ],
)
def test_a_faulty_transform_is_refused_before_the_run_starts(tmp_path, transform, message):
    with pytest.raises(unskew.InputError, match=message):
        train(tmp_path / "run", images(), transform=transform, **SMALL)
    assert not (tmp_path / "run").exists()


def test_a_tenth_of_the_images_turn_grey_and_the_rest_stay_as_they_are():
    pixels = torch.tensor([200, 100, 50], dtype=torch.uint8).expand(1000, 2, 2, 3)
    colours = torch.from_numpy(draw_colours(["grey"], (1000,), np.random.default_rng(0)))
    found, counts = recolour(pixels, colours)[:, 0, 0].unique(dim=0, return_counts=True)
    assert found.tolist() == [[124, 124, 124], [200, 100, 50]]
    assert 70 < counts[0] < 130
