import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageSequence

from unskew.data import has_labels, load_unlabelled
from unskew.errors import InputError, UnskewWarning
from unskew.inputs import InputSpec

SPEC = InputSpec((16, 16, 3), kind="images")
GREY = np.arange(256, dtype=np.uint8).reshape(16, 16)
CLEAN = np.stack([GREY] * 3, axis=-1)


def pixels(source, spec=SPEC):
    return load_unlabelled(source, spec).inputs()[0]


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("grey.png", Image.fromarray(GREY)),
        ("grey with alpha.PNG", Image.fromarray(GREY).convert("LA")),
        ("猫.png", Image.fromarray(CLEAN).convert("RGBA")),
        ("palette.Bmp", Image.fromarray(GREY).convert("P")),
        ("cmyk.TIFF", Image.fromarray(CLEAN).convert("CMYK")),
        ("16-bit.png", Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("big-endian.tif", Image.fromarray((GREY.astype(np.uint16) * 257).astype(">u2"))),
        ("32-bit.tif", Image.fromarray(GREY.astype(np.int32) * 257)),
        ("float.tif", Image.fromarray(GREY / np.float32(255))),
        ("lossless.webp", Image.fromarray(CLEAN)),
    ],
)
def test_every_mode_gives_the_clean_pixels(tmp_path, name, image):
    image.save(tmp_path / name, lossless=True)
    np.testing.assert_array_equal(pixels(tmp_path / name), CLEAN)


@pytest.mark.parametrize("suffix", ["png", "tif", "jpg"])
def test_exif_rotation_is_applied(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6  # turn clockwise to view
    Image.fromarray(np.rot90(CLEAN)).save(tmp_path / f"turned.{suffix}", exif=exif)
    np.testing.assert_allclose(pixels(tmp_path).astype(int), CLEAN, atol=6 * (suffix == "jpg"))


def test_transparent_pixels_are_white(tmp_path):
    Image.new("RGBA", (5, 9), (255, 0, 0, 0)).save(tmp_path / "clear.png")
    assert (pixels(tmp_path) == 255).all()


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_files_and_arrays_are_resized_alike(tmp_path, interpolation):
    image = np.random.default_rng(0).integers(0, 256, (23, 40, 3), np.uint8)
    Image.fromarray(image).save(tmp_path / "wide.png")
    expected = Image.fromarray(image).resize((16, 16), Image.Resampling[interpolation.upper()])
    spec = InputSpec((16, 16, 3), interpolation, kind="images")
    for source in (tmp_path, image[None], image.transpose(2, 0, 1)[None] / 255):
        np.testing.assert_array_equal(pixels(source, spec), expected)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9000, 60_000])
def test_a_huge_image_is_refused_from_its_header(write, side):
    (path,) = write(".")
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(InputError, match=r"0\.png has more than 80,000,000 pixels"):
        pixels(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("brain.nrrd", b"", "not supported.*NIfTI"),
        ("phone.HEIC", b"", "not supported.*PNG"),
        ("page.jpg", b"<html>", "is not a JPEG"),
    ],
)
def test_other_formats_say_how_to_convert(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        pixels(tmp_path / name)


def test_a_tiff_stack_is_refused(tmp_path):
    page = Image.fromarray(GREY)
    page.save(tmp_path / "stack.tif", save_all=True, append_images=[page])
    with pytest.raises(InputError, match=r"stack\.tif has several pages"):
        pixels(tmp_path)


@pytest.mark.parametrize("is_plain", [False, True])
@pytest.mark.parametrize("suffix", ["gif", "png", "webp", "tif"])
def test_no_frame_is_chosen_from_a_file_or_a_pil_image(tmp_path, suffix, is_plain):
    path, spec = tmp_path / f"loop.{suffix}", replace(SPEC, plain_reading=is_plain)
    first, second = Image.fromarray(GREY), Image.fromarray(GREY.T)
    first.save(path, save_all=True, append_images=[second], lossless=True)
    with Image.open(path) as unread, Image.open(path) as loaded:
        loaded.load()
        for source in (path, [unread], [loaded]):
            with pytest.raises(InputError, match=r"several|an animation|format is not supported"):
                pixels(source, spec)
        chosen = load_unlabelled(ImageSequence.all_frames(loaded), spec).inputs()
    np.testing.assert_array_equal(chosen[..., 0], [GREY, GREY.T])


def test_a_still_gif_that_pillow_has_loaded_is_read(tmp_path):
    Image.fromarray(GREY).save(tmp_path / "still.gif")
    with Image.open(tmp_path / "still.gif") as image:
        image.load()
    np.testing.assert_array_equal(pixels([image]), CLEAN)


def test_unlabelled_inputs_keep_their_order_and_names(root, write, monkeypatch):
    write("deep/er", 2)
    write(".")
    np.savez(root / "more.npz", x=CLEAN[None])
    monkeypatch.chdir(root)
    examples = load_unlabelled(["./0.png", "more.npz", "deep"], SPEC)
    assert list(examples.names) == ["./0.png", "more.npz[0]", "deep/er/0.png", "deep/er/1.png"]
    assert examples.labels.tolist() == [-1] * 4
    np.testing.assert_array_equal(examples.inputs()[1], CLEAN)


def test_unreadable_unlabelled_images_can_be_skipped(root, write):
    broken, good = write(".", 2)
    broken.write_bytes(b"")
    with pytest.warns(UnskewWarning, match="skipped: 1"):
        examples = load_unlabelled(root, SPEC, skip_unreadable=True)
    assert list(examples.names) == [str(good)]
    np.testing.assert_array_equal(examples.inputs()[0], pixels(good))


def test_unlabelled_inputs_must_suit_the_model():
    with pytest.raises(InputError, match="vectors of 3 features, but the model takes vectors of 4"):
        load_unlabelled(np.zeros((2, 3)), InputSpec((4,)))
    with pytest.raises(InputError, match=r"holds images.*, but the model takes vectors"):
        load_unlabelled(CLEAN[None], InputSpec((4,)))


def test_has_labels(root, write, tmp_path):
    files = write("cat", 2)
    x, y = CLEAN[None], [0]
    np.savez(tmp_path / "x.npz", x=x)
    np.savez(tmp_path / "xy.npz", x=x, y=y)
    labelled = [root, tmp_path / "xy.npz", (x, y), {"a": (x, y)}, "demo", "list.csv"]
    unlabelled = [root / "cat", tmp_path / "x.npz", x, files, files[0]]
    assert list(map(has_labels, labelled + unlabelled)) == [True] * 6 + [False] * 5
