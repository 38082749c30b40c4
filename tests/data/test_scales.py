"""Which values are black and white, for images that do not hold bytes."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import ConcatDataset
from torchvision.datasets import ImageFolder

from unskew.config.data import DataSettings
from unskew.data import load_federation, load_unlabelled
from unskew.errors import InputError, UnskewWarning
from unskew.inputs import InputSpec
from unskew.inputs.example import Levels

pytestmark = pytest.mark.filterwarnings("error::unskew.errors.UnskewWarning")

SPEC = InputSpec((16, 16, 3), kind="images")
PLAIN = replace(SPEC, plain_reading=True)
WHOLE = {"image_size": 16, "validation_share": 0, "test_share": 0}
RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)
BRIGHT_AND_DARK = np.stack([RAMP, RAMP // 20, RAMP.T])
LABELS = [0, 0, 1]
TWELVE = Levels("16-bit", 0, 4095)


def stored(**scales):
    return replace(SPEC, scales=tuple(scales.items()))


def at_depth(images, bits):
    return (images * ((2**bits - 1) / 255)).round().astype(np.uint16)


def trained_on(source, like=None, **changes):
    train = load_federation(source, DataSettings(**WHOLE | changes), like=like).clients["a"].train
    return train.inputs(np.argsort(train.rows))[..., 0]


def predicted_on(inputs, spec=SPEC):
    return load_unlabelled(inputs, spec).inputs()[..., 0]


def save(images, root):
    for row, (image, label) in enumerate(zip(images, LABELS, strict=True)):
        (root / f"a/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / f"a/{label}/{row}.png")
    return root


def in_two_archives(x, root):
    root.mkdir()
    np.savez(root / "0.npz", x=x[:1])
    np.savez(root / "1.npz", x=x[1:2])
    Image.fromarray(x[2]).save(root / "2.png")
    return sorted(root.iterdir())


WAYS = {
    "files": lambda x, root: trained_on(save(x, root)),
    "array": lambda x, _: trained_on({"a": (x, LABELS)}),
    "items": lambda x, _: trained_on({"a": list(zip(torch.tensor(x), LABELS, strict=True))}),
    "pillow": lambda x, _: trained_on({"a": (list(map(Image.fromarray, x)), LABELS)}),
    "unlabelled files": lambda x, root: predicted_on(save(x, root)),
    "unlabelled array": lambda x, _: predicted_on(x),
    "archives": lambda x, root: predicted_on(in_two_archives(x, root)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("bits", [8, 10, 12, 14])
def test_fewer_bits_keep_their_contrast_and_are_named_once(root, way, bits):
    for _ in range(1 + (way == "files")):  # the second time from the cache
        with pytest.warns(UnskewWarning, match=f"read at {bits} bits") as caught:
            pixels = WAYS[way](at_depth(BRIGHT_AND_DARK, bits), root)
        np.testing.assert_array_equal(pixels, BRIGHT_AND_DARK)
        assert len(caught) == 1


@pytest.mark.parametrize("way", WAYS)
def test_a_dark_16_bit_image_among_bright_ones_stays_dark(root, way):
    x = at_depth(BRIGHT_AND_DARK, 16) | 1
    np.testing.assert_array_equal(WAYS[way](x, root), BRIGHT_AND_DARK)


def test_a_clients_splits_share_a_scale_and_other_clients_have_their_own():
    twelve, sixteen = at_depth(BRIGHT_AND_DARK, 12), at_depth(BRIGHT_AND_DARK // 2, 16)
    source = {
        "a": {"train": (twelve[::2], [0, 1]), "test": (twelve[1:2], [0])},
        "b": (sixteen, LABELS),
    }
    with pytest.warns(UnskewWarning, match="^Site a: the images were read at 12 bits[^:]*$"):
        federation = load_federation(source, DataSettings(**WHOLE))
    np.testing.assert_array_equal(federation.clients["a"].test.inputs()[0, ..., 0], RAMP // 20)
    assert federation.spec.scales == (
        ("a", Levels("16-bit", 0, 4095)),
        ("b", Levels("16-bit", 0, 65535)),
    )


@pytest.mark.parametrize(
    "x",
    [
        BRIGHT_AND_DARK.astype(np.int64),
        BRIGHT_AND_DARK.astype(np.float32),
        BRIGHT_AND_DARK / 255,
        BRIGHT_AND_DARK.astype(np.int32) * 257,
        at_depth(BRIGHT_AND_DARK, 16).astype(">u2"),
    ],
)
def test_the_usual_scales_go_without_saying(x):
    np.testing.assert_array_equal(predicted_on(x), BRIGHT_AND_DARK)


def test_signed_values_keep_their_order():
    x = at_depth(BRIGHT_AND_DARK, 12).astype(np.int16) - 1024
    with pytest.warns(UnskewWarning, match="-1024 as black and 3071 as white"):
        np.testing.assert_array_equal(predicted_on(x), BRIGHT_AND_DARK)


@settings(max_examples=30, derandomize=True)
@given(st.floats(-0.04, 1.04), st.sampled_from([1, 255]))
def test_slight_overshoot_changes_one_pixel(value, white):
    x, expected = BRIGHT_AND_DARK / 255 * white, BRIGHT_AND_DARK.astype(float)
    x[0, 0, 0], expected[0, 0, 0] = value * white, np.clip(value * 255, 0, 255)
    np.testing.assert_allclose(predicted_on(x), expected, atol=0.501)


@pytest.mark.parametrize("factors", [(1, 1, 255), (255, 1, 255), (1, 1, 1.5)])
@pytest.mark.parametrize("way", ["array", "items", "unlabelled array"])
def test_floats_on_two_scales_are_refused(root, way, factors):
    x = BRIGHT_AND_DARK / 255 * np.reshape(factors, (3, 1, 1))
    with pytest.raises(InputError, match=r"some float images end at 1.*\[[02]\] runs to"):
        WAYS[way](x, root)


def test_a_blank_float_image_suits_any_scale():
    expected = np.stack([RAMP, RAMP * 0, RAMP.T])
    np.testing.assert_array_equal(predicted_on(expected.astype(float)), expected)


@pytest.mark.parametrize("way", WAYS)
def test_one_stray_value_that_would_blacken_all_images_is_refused(root, way):
    x = at_depth(BRIGHT_AND_DARK, 12)
    x[2, 0, 0] = 65535
    with pytest.raises(InputError, match=r"nearly black.*2\S* runs from \d+ to 65535"):
        WAYS[way](x, root)


def test_a_dark_image_is_read_at_the_stored_range_but_a_batch_of_fewer_bits_is_refused():
    dark = at_depth(RAMP // 20, 12)[None]
    with pytest.warns(UnskewWarning, match="nearly black"):
        np.testing.assert_array_equal(predicted_on(dark, stored(a=TWELVE))[0], RAMP // 20)
    with pytest.raises(InputError, match="nearly black when read at 12 bits"):
        predicted_on(np.stack([at_depth(RAMP, 8)] * 8), stored(a=TWELVE))


@pytest.mark.parametrize("spec", [SPEC, stored(a=Levels("float", -1024, 3071))])
def test_normalised_values_are_refused(tmp_path, spec):
    tifffile.imwrite(tmp_path / "x.tif", RAMP / 127.5 - 1)
    with pytest.raises(InputError, match=r"x\.tif run from -1 to 1, and should be unnormalised"):
        predicted_on(tmp_path, spec)
    with pytest.raises(InputError, match=r"a\[0\] run from -1 to 1"):
        trained_on({"a": (BRIGHT_AND_DARK / 127.5 - 1, LABELS)})


def test_ct_slices_of_little_contrast_are_not_taken_for_normalised():
    x = np.stack([RAMP * 6.0 - 1000, RAMP * 1.5 - 158, RAMP / 32 - 4])
    with pytest.warns(UnskewWarning, match="-1024 as black and 3071 as white"):
        pixels = trained_on({"a": (x, LABELS)})
    np.testing.assert_allclose(pixels, (x + 1024) / 4095 * 255, atol=0.501)


@pytest.mark.parametrize("dtype", [np.uint16, np.int16, np.int32, np.int64, np.float32, float])
@pytest.mark.parametrize("divisor", [1, 5])
def test_a_stored_range_serves_every_type_without_a_word(dtype, divisor):
    x = at_depth(RAMP // divisor, 12).astype(dtype)[None]
    np.testing.assert_array_equal(predicted_on(x, stored(a=TWELVE))[0], RAMP // divisor)


def test_floats_up_to_one_ignore_a_stored_range():
    np.testing.assert_array_equal(predicted_on(RAMP[None] / 255, stored(a=TWELVE))[0], RAMP)


@pytest.mark.parametrize("write", [save, in_two_archives])
def test_an_image_just_past_the_stored_range_is_clipped_and_changes_no_other(root, write):
    x = at_depth(BRIGHT_AND_DARK, 12)
    x[2, -1, -1] += 1
    with pytest.warns(UnskewWarning, match=r"outside 0 to 4095 were clipped in \S*2\.png"):
        pixels = predicted_on(write(x, root), stored(a=TWELVE))
    np.testing.assert_array_equal(pixels, BRIGHT_AND_DARK)


@pytest.mark.parametrize("write", [save, in_two_archives])
def test_an_image_far_past_the_stored_range_is_refused(root, write):
    x = at_depth(BRIGHT_AND_DARK, 12)
    x[2] = at_depth(RAMP.T, 14)
    with pytest.raises(InputError, match=r"0 to 4095, and \S*2\.png goes far beyond.*`adapt`"):
        predicted_on(write(x, root), stored(a=TWELVE))


def test_a_known_site_is_read_at_its_own_range_and_no_other_by_a_guess(root):
    like, dim = stored(a=TWELVE, b=Levels("16-bit", 0, 1023)), BRIGHT_AND_DARK // 5
    for source in (save(at_depth(dim, 12), root), {"a": (at_depth(dim, 12), LABELS)}):
        train = load_federation(source, DataSettings(**WHOLE), like=like).clients["a"].train
        np.testing.assert_array_equal(train.inputs()[..., 0], dim)
    with pytest.raises(InputError, match=r"different ranges \(0 to 1023, 0 to 4095\).*--client"):
        predicted_on(at_depth(RAMP[None], 10), like)
    far_apart = stored(a=TWELVE, b=Levels("16-bit", 0, 65535))
    with pytest.warns(UnskewWarning, match="the only one that does not leave it nearly black"):
        np.testing.assert_array_equal(predicted_on(at_depth(RAMP[None], 12), far_apart)[0], RAMP)


def test_an_image_folder_that_clips_is_named_with_a_way_out(root):
    folder = save(at_depth(BRIGHT_AND_DARK, 12), root) / "a"
    with pytest.raises(InputError, match=r"loader cuts .*0\.png.*loader=PIL\.Image\.open"):
        trained_on({"a": ConcatDataset([ImageFolder(folder)])})
    with pytest.warns(UnskewWarning, match="read at 12 bits"):
        pixels = trained_on({"a": ImageFolder(folder, loader=Image.open)})
    np.testing.assert_array_equal(pixels, BRIGHT_AND_DARK)


def test_plain_reading_keeps_its_scales(root):
    twelve = at_depth(BRIGHT_AND_DARK, 12)
    for source in (save(twelve, root), {"a": (twelve, LABELS)}):
        with pytest.warns(UnskewWarning, match="nearly black when read at 16 bits"):
            np.testing.assert_array_equal(trained_on(source, PLAIN), (twelve / 257).round())
    with warnings.catch_warnings(action="ignore"):
        assert trained_on({"a": (BRIGHT_AND_DARK / 250, LABELS)}, PLAIN).max() == 1


def test_plain_reading_says_when_it_misreads_a_tiff(tmp_path):
    tifffile.imwrite(tmp_path / "x.tif", at_depth(RAMP, 16))
    np.testing.assert_array_equal(predicted_on(tmp_path, PLAIN)[0], RAMP)
    tifffile.imwrite(tmp_path / "x.tif", at_depth(RAMP, 16), photometric="miniswhite")
    with pytest.warns(UnskewWarning, match="inverted or scrambled"):
        np.testing.assert_array_equal(predicted_on(tmp_path, PLAIN)[0], RAMP)


def test_the_fingerprint_is_the_one_that_stored_runs_hold():
    source = {"a": (at_depth(BRIGHT_AND_DARK, 16) | 1, LABELS)}
    for like in (None, PLAIN):
        federation = load_federation(source, DataSettings(**WHOLE), like=like)
        assert federation.fingerprint[:16] == "6438a32b162de5a9"
