from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from unskew.inputs import InputSpec
from unskew.inputs.images.decoding import decode_files
from unskew.inputs.images.on_demand import ImagesOnDemand


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    coarse = np.random.default_rng(0).integers(256, size=(15, 20, 3), dtype=np.uint8)
    exif, path = Image.Exif(), tmp_path_factory.mktemp("photo") / "turned.jpg"
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(coarse).resize((2000, 1500), Image.Resampling.BICUBIC).save(path, exif=exif)
    return str(path)


def decoded(path, side, is_plain=False):
    ((pixels, (info,)),) = decode_files(
        [path], InputSpec((side, side, 3), kind="images", plain_reading=is_plain)
    )
    return pixels[0], info


def error(pixels, path):
    whole = ImageOps.exif_transpose(Image.open(path))
    return np.abs(
        pixels.astype(int) - whole.resize(pixels.shape[:2], Image.Resampling.BILINEAR)
    ).mean()


def test_a_reduced_decoding_is_upright_and_within_a_grey_level(photo):
    pixels, info = decoded(photo, 128)
    assert 0 < error(pixels, photo) < 1
    assert info.size == "2000x1500"
    on_demand = ImagesOnDemand([photo], InputSpec((128, 128, 3), kind="images"))
    np.testing.assert_array_equal(on_demand[np.array([0])][0], pixels)


def test_large_inputs_and_plain_reading_get_the_whole_image(photo):
    assert error(decoded(photo, 256)[0], photo) == error(decoded(photo, 128, True)[0], photo) == 0


def test_a_picture_is_known_at_any_image_size(photo):
    assert decoded(photo, 32)[1].picture == decoded(photo, 256)[1].picture


def test_a_truncated_one_is_refused_by_name(photo, tmp_path):
    (tmp_path / "cut.jpg").write_bytes(Path(photo).read_bytes()[:50_000])
    assert "cut.jpg cannot be read" in decoded(str(tmp_path / "cut.jpg"), 32)[1].problem
