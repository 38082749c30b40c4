"""However a picture is stored, it is the same picture."""

import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from unskew.errors import InputError
from unskew.inputs import InputSpec
from unskew.inputs.arrays import read_inputs
from unskew.inputs.images.decoding import decode_files

SPEC = InputSpec((16, 32, 3), kind="images")
COLOUR = np.random.default_rng(0).integers(0, 256, (16, 32, 3), np.uint8)
GREY = COLOUR[..., 0]
OPAQUE = np.full_like(GREY, 255)
BLACK_AND_WHITE = np.where(GREY > 127, 255, 0).astype(np.uint8)
PALETTE = np.random.default_rng(1).integers(0, 256, (256, 3), np.uint8)


def deep(values):
    return values.astype(np.uint16) * 257


def decode(path):
    ((pixels, (info,)),) = decode_files([str(path)], SPEC)
    return pixels[0], info


def assert_shows(path, expected):
    pixels, info = decode(path)
    assert not info.problem
    (as_array,), (array_info,) = read_inputs(expected[None], SPEC, "")
    np.testing.assert_array_equal(pixels, as_array)
    assert info.picture == array_info.picture


TIFFS = {
    "planar": (deep(COLOUR).transpose(2, 0, 1), {"planarconfig": "separate"}, COLOUR),
    "big-endian": (deep(COLOUR), {"byteorder": ">", "bigtiff": True}, COLOUR),
    "white is zero": (255 - GREY, {"photometric": "miniswhite"}, GREY),
    "deep white is zero": (deep(255 - GREY), {"photometric": "miniswhite"}, GREY),
    "12-bit white is zero": (deep(255 - GREY) >> 4, {"photometric": "miniswhite"}, GREY),
    "bilevel": (GREY > 127, {"photometric": "minisblack"}, BLACK_AND_WHITE),
    "fax": (GREY <= 127, {"photometric": "miniswhite"}, BLACK_AND_WHITE),
    "4 bits": (GREY >> 4, {"bitspersample": 4}, (GREY >> 4) * 17),
    "packed 12 bits": (deep(GREY // 8) >> 4, {"bitspersample": 12}, GREY // 8),
    "signed bytes": ((GREY - 128.0).astype(np.int8), {}, GREY),
    "signed words": ((deep(GREY) - 32768.0).astype(np.int16), {}, GREY),
    "32 bits": (GREY.astype(np.uint32) * 0x01010101, {}, GREY),
    "float colour": (COLOUR / np.float32(255), {"photometric": "rgb"}, COLOUR),
    "double": (GREY / 255, {}, GREY),
    "half": (GREY.astype(np.float16), {}, GREY),
    "palette": (GREY, {"colormap": deep(PALETTE).T}, PALETTE[GREY]),
    "cmyk": (deep(np.dstack([255 - COLOUR, 0 * GREY])), {"photometric": "separated"}, COLOUR),
    "ycbcr": (
        np.dstack([GREY, OPAQUE - 127, OPAQUE - 127]),
        {"photometric": "ycbcr", "subsampling": (1, 1)},
        GREY,
    ),
    "grey and alpha": (
        deep(np.dstack([0 * GREY, 255 - GREY])),
        {"photometric": "minisblack", "extrasamples": ["unassalpha"]},
        GREY,
    ),
    "premultiplied": (
        np.dstack([BLACK_AND_WHITE // 5] * 3 + [BLACK_AND_WHITE // 5]),
        {"extrasamples": ["assocalpha"]},
        OPAQUE,
    ),
    "a band that is not alpha": (np.dstack([COLOUR, GREY]), {"extrasamples": [0]}, COLOUR),
    "tiles": (COLOUR, {"tile": (16, 16), "compression": "zstd"}, COLOUR),
    "lzw": (deep(GREY), {"compression": "lzw", "predictor": True}, GREY),
    "webp": (COLOUR, {"compression": "webp", "compressionargs": {"lossless": True}}, COLOUR),
}


@pytest.mark.parametrize("kind", TIFFS)
def test_a_tiff_shows_its_picture(tmp_path, kind):
    samples, options, expected = TIFFS[kind]
    colour = {"photometric": "rgb"} if samples.ndim == 3 else {}
    tifffile.imwrite(tmp_path / "x.tif", samples, **colour | options)
    assert_shows(tmp_path / "x.tif", expected)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        *[("1", "group4"), ("1", "group3"), ("P", "packbits"), ("LA", "tiff_lzw"), ("LAB", None)],
        *[("RGB", "jpeg"), ("YCbCr", "jpeg"), ("CMYK", "jpeg"), ("L", "jpeg"), ("CMYK", None)],
    ],
)
def test_a_tiff_that_pillow_wrote_shows_what_pillow_reads(tmp_path, mode, compression):
    Image.fromarray(COLOUR).convert(mode).save(tmp_path / "x.tif", compression=compression)
    with Image.open(tmp_path / "x.tif") as image:
        expected = np.asarray(image.convert("RGB"))
    pixels, info = decode(tmp_path / "x.tif")
    assert not info.problem
    np.testing.assert_allclose(pixels.astype(int), expected, atol=2 * (compression == "jpeg"))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["tif", "png"])
@pytest.mark.parametrize("samples", [GREY, deep(GREY)], ids=["8", "16"])
def test_every_orientation_is_turned_upright(tmp_path, orientation, suffix, samples):
    upright = Image.fromarray(GREY)
    upright.getexif()[274] = orientation
    Image.fromarray(samples).save(tmp_path / f"x.{suffix}", exif=upright.getexif())
    assert_shows(tmp_path / f"x.{suffix}", np.asarray(ImageOps.exif_transpose(upright)))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_subsampled_ycbcr_is_converted_and_turned(tmp_path, orientation):
    blocks = GREY.reshape(8, 2, 16, 2).transpose(0, 2, 1, 3).reshape(-1, 4)
    strip = np.hstack([blocks, np.full((len(blocks), 2), 128, np.uint8)]).tobytes()
    tags = {256: 32, 257: 16, 258: 8, 262: 6, 273: 8, 274: orientation, 277: 3, 279: len(strip)}
    table = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    table += struct.pack("<HHIHH4x", 530, 3, 2, 2, 2)
    head = b"II*\0" + struct.pack("<I", 8 + len(strip))
    (tmp_path / "x.tif").write_bytes(head + strip + struct.pack("<H", len(tags) + 1) + table)
    upright = Image.fromarray(GREY)
    upright.getexif()[274] = orientation
    assert_shows(tmp_path / "x.tif", np.asarray(ImageOps.exif_transpose(upright)))


@pytest.mark.parametrize(
    "pages",
    [
        [(COLOUR, {}), (COLOUR[:5, :5], {"subfiletype": 1})],
        [(COLOUR[::4, ::4], {"subfiletype": 1}), (COLOUR, {})],
        [(COLOUR, {"subifds": 1}), (COLOUR[::2, ::2], {"subfiletype": 1})],
        [(COLOUR[::2, ::2], {"subifds": 1, "subfiletype": 1}), (COLOUR, {})],
        [(COLOUR, {}), (COLOUR[::2, ::2], {}), (COLOUR[::4, ::4], {})],
    ],
)
def test_previews_and_pyramids_give_the_full_image(tmp_path, pages):
    with tifffile.TiffWriter(tmp_path / "x.tif") as writer:
        for samples, options in pages:
            writer.write(samples, metadata=None, **options)
    assert_shows(tmp_path / "x.tif", COLOUR)


@pytest.mark.parametrize(
    ("samples", "options", "reason"),
    [
        (np.stack([GREY] * 2), {}, "several pages"),
        (np.stack([GREY] * 5), {"imagej": True, "truncate": True}, "several pages"),
        (np.stack([GREY] * 16), {"volumetric": True, "tile": (16, 16, 16)}, "several pages"),
        (np.dstack([GREY] * 5), {"planarconfig": "contig"}, "TIFF with 5 bands"),
        (GREY.astype(np.complex64), {}, "complex64"),
        (GREY * np.float32("nan"), {}, "NaN"),
    ],
)
def test_a_tiff_that_is_no_picture_is_refused_for_what_it_is(tmp_path, samples, options, reason):
    tifffile.imwrite(tmp_path / "x.tif", samples, **options)
    assert reason in decode(tmp_path / "x.tif")[1].problem


@pytest.mark.parametrize(
    ("tag", "value", "reason"),
    [("ImageWidth", 10**8, "more than 80,000,000 pixels"), ("Compression", 32909, "PIXARLOG")],
)
def test_a_tiff_is_refused_from_its_tags(tmp_path, tag, value, reason):
    tifffile.imwrite(tmp_path / "x.tif", GREY, metadata=None)
    with tifffile.TiffFile(tmp_path / "x.tif", mode="r+") as tiff:
        tiff.pages.first.tags[tag].overwrite(value)
    assert reason in decode(tmp_path / "x.tif")[1].problem


@pytest.mark.parametrize("options", [{}, {"compression": "lzw", "tile": (16, 16)}])
def test_a_cut_tiff_is_refused(tmp_path, options):
    tifffile.imwrite(path := tmp_path / "x.tif", COLOUR, **options)
    path.write_bytes(path.read_bytes()[:-40])
    assert "part of its data is missing" in decode(path)[1].problem


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        (deep(COLOUR), COLOUR),
        (deep(COLOUR) >> 4, COLOUR),
        (deep(np.dstack([0 * GREY, 255 - GREY])), GREY),
        (np.dstack([deep(COLOUR) >> 4, deep(OPAQUE)]), COLOUR),
    ],
)
def test_a_16_bit_png_keeps_all_its_bits(tmp_path, samples, expected):
    (path := tmp_path / "x.png").write_bytes(imagecodecs.png_encode(samples))
    assert_shows(path, expected)
    with Image.open(path) as image:
        for _ in range(2):
            pixels, _ = read_inputs([image], SPEC, "")
            np.testing.assert_array_equal(pixels[0], decode(path)[0])


@pytest.mark.parametrize("height", [16, -16])
def test_bmp_colours_may_lie_in_any_bits(tmp_path, height):
    red, green, blue = np.moveaxis(COLOUR.astype("<u4"), -1, 0)
    words = (green << 24 | blue << 12 | red << 2)[:: -np.sign(height)]
    header = struct.pack("<IiiHHI20x3I", 40, 32, height, 1, 32, 3, 255 << 2, 255 << 24, 255 << 12)
    (tmp_path / "x.bmp").write_bytes(b"BM" + struct.pack("<8xI", 66) + header + words.tobytes())
    assert_shows(tmp_path / "x.bmp", COLOUR)


def test_faults_in_exif_do_not_spoil_a_picture(tmp_path):
    tags = struct.pack("<HHI4sHHI4s", 274, 3, 1, b"\3", 283, 2, 4, b"300")
    odd = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    for exif, expected in ((odd, COLOUR[::-1, ::-1]), (b"Exif\0\0nonsense", COLOUR)):
        Image.fromarray(COLOUR).save(tmp_path / "x.png", exif=exif)
        assert_shows(tmp_path / "x.png", expected)


def test_an_animation_is_refused_but_a_cameras_second_frame_is_not(tmp_path):
    for name in ("x.png", "x.webp", "x.mpo"):
        frames = [Image.new("RGB", (8, 8), colour) for colour in ("white", "black")]
        frames[0].save(tmp_path / name, save_all=True, append_images=frames[1:])
    assert "is an animation" in decode(tmp_path / "x.png")[1].problem
    assert "is an animation" in decode(tmp_path / "x.webp")[1].problem
    assert_shows(tmp_path / "x.mpo", np.full((8, 8), 255, np.uint8))


def test_the_picture_digest_tells_pictures_apart_that_resize_alike():
    images = [np.zeros((8, 8), np.uint8), np.zeros((4, 16), np.uint8), np.zeros((64, 64), np.uint8)]
    images.append(images[-1].copy())
    images[-1][0, 0] = 1
    pixels, infos = read_inputs(images, InputSpec((8, 8, 3), kind="images"), "")
    assert not pixels.any()
    assert len({info.picture for info in infos}) == 4


def test_channels_go_where_the_image_is_square():
    spec, image = InputSpec((4, 4, 3), kind="images"), COLOUR[:4, :4]
    for x in (image, image.transpose(2, 0, 1)):
        np.testing.assert_array_equal(read_inputs(x[None], spec, "")[0][0], image)
    with pytest.warns(match="channels first or last"):
        read_inputs(COLOUR[None, :3], spec, "")
    with pytest.raises(InputError, match="numbers of channels"):
        read_inputs(COLOUR[None, ..., :2], spec, "")
