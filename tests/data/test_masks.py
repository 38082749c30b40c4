"""Masks as they are saved and laid out, and what is refused of them."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scans import save_nifti, save_png, save_sites, shapes

import unskew
from unskew.config.data import DataSettings
from unskew.data import concatenate, load_federation
from unskew.metrics.overlap import hd95, overlap

pytestmark = pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")
COLOURS = np.array([[0, 0, 0], [255, 0, 0], [255, 255, 0]], np.uint8)


def load(source, **settings):
    return load_federation(source, DataSettings(task="segmentation", **settings))


def masks_of(federation):
    parts = [each for client in federation.clients.values() for each in client.splits().values()]
    return np.stack([mask.numbers(federation.classes) for mask in concatenate(parts).masks])


def palette(mask, path, colours=COLOURS):
    image = Image.fromarray(len(colours) - 1 - mask)  # in another order than the classes
    image.putpalette(colours[::-1].ravel())
    image.save(path.with_suffix(".png"))


def with_stray_shade(mask):
    if np.count_nonzero(mask) > 101:
        mask.flat[mask.argmax()] = 254
    return mask


BINARY = {
    "white": lambda mask, path: save_png(255 * mask, path),
    "one bit": lambda mask, path: save_png(mask > 0, path),
    "16 bits": lambda mask, path: save_png(65535 * mask.astype(np.uint16), path),
    "RGB": lambda mask, path: save_png(np.dstack([255 * mask] * 3), path),
    "black on clear": lambda m, path: save_png(np.dstack([0 * m] * 3 + [255 * m]), path),
    "palette": lambda mask, path: palette(mask, path, np.array([[0] * 3, [255] * 3], np.uint8)),
    "JPEG": lambda mask, path: Image.fromarray(255 * mask).save(f"{path}.jpg", quality=90),
    "an ending": lambda mask, path: save_png(mask, path.with_name(f"{path.name}_mask")),
    "a start": lambda mask, path: save_png(mask, path.with_name(f"mask_{path.name}")),
    "two suffixes": lambda mask, path: Image.fromarray(mask).save(f"{path}.png.png"),
    "a stray shade": lambda mask, path: save_png(with_stray_shade(255 * mask), path),
    "NIfTI": lambda mask, path: save_nifti(mask, path.with_suffix(".nii.gz"), np.eye(4)),
    "NIfTI of ITK": lambda m, p: save_nifti(m.T, p.with_suffix(".nii"), np.diag([-1, -1, 1, 1])),
}


@pytest.mark.parametrize("size", [(40, 48), (40, 40)])
@pytest.mark.parametrize("way", BINARY)
def test_a_mask_is_the_same_however_one_site_saves_it(tmp_path, way, size):
    plain = load(save_sites(tmp_path / "plain", count=5, size=size))
    ways = {"a": save_png, "b": BINARY[way]}
    other = load(save_sites(tmp_path / "other", count=5, save=ways, size=size))
    assert other.classes == plain.classes == ("1",)
    np.testing.assert_array_equal(masks_of(other), masks_of(plain))


def test_colours_and_a_palette_are_the_classes_that_numbers_are(tmp_path):
    plain = load(save_sites(tmp_path / "plain", count=5, classes=2))
    ways = {"a": palette, "b": lambda mask, path: save_png(COLOURS[mask], path)}
    other = load(save_sites(tmp_path / "other", count=5, classes=2, save=ways))
    assert other.classes == ("#ff0000", "#ffff00")
    np.testing.assert_array_equal(masks_of(other), masks_of(plain))


@pytest.mark.parametrize(
    ("values", "way_out"),
    [
        ([0, 128, 255], {"128": "1", "255": "2"}),
        ([0, 1, 1], {"2": "1"}),
        ([0, 1, 0], {"2": "2"}),
        ([0, 0, 255], {"255": "2", "1": "1"}),
        ([0, 0, 0], {"1": "1", "2": "2"}),
    ],
)
def test_values_that_sites_use_differently_are_refused(tmp_path, values, way_out):
    ways = {"a": save_png, "b": lambda mask, path: save_png(np.uint8(values)[mask], path)}
    source = save_sites(tmp_path, count=6, classes=2, save=ways)
    with pytest.raises(unskew.InputError, match=r"The masks of \w hold the values .*--class-map"):
        load(source)
    assert set(load(source, class_map=way_out).classes) <= {"1", "2"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda mask: mask[:, :40], r"x3.png has 40 x 40 pixels, but its image .* has 48 x 40"),
        (lambda mask: shapes(np.random.default_rng(0))[0], "x3.png is no mask"),
    ],
)
def test_a_mask_that_does_not_fit_is_named(tmp_path, change, message):
    file = save_sites(tmp_path, count=6) / "b/masks/x3.png"
    save_png(change(np.asarray(Image.open(file))), file)
    with pytest.raises(unskew.InputError, match=message):
        load(tmp_path)
    assert load(tmp_path, skip_unreadable=True).skipped == ("b/images/x3.png",)


@pytest.mark.parametrize(("lost", "message"), [("masks", "has no mask"), ("images", "no image")])
def test_every_image_needs_its_mask(tmp_path, lost, message):
    (save_sites(tmp_path, count=4) / "a" / lost / "x2.png").unlink()
    with pytest.raises(unskew.InputError, match=f"x2.png.*{message}"):
        load(tmp_path)


def test_a_white_background_is_refused(tmp_path):
    ways = {"a": save_png, "b": lambda mask, path: save_png(255 * (1 - mask), path)}
    with pytest.raises(unskew.InputError, match="seem to mark the background"):
        load(save_sites(tmp_path, count=4, save=ways))


def test_a_background_of_another_value_is_refused_until_it_is_named(tmp_path):
    plain = load(save_sites(tmp_path / "plain", count=4))
    source = save_sites(tmp_path / "other", count=4, save=lambda m, path: save_png(2 - m, path))
    with pytest.raises(unskew.InputError, match="--class-map 2=0"):
        load(source)
    np.testing.assert_array_equal(masks_of(load(source, class_map={"2": "0"})), masks_of(plain))


def test_several_classes_in_a_jpeg_are_refused(tmp_path):
    def save(mask, path):
        Image.fromarray(np.uint8([0, 255, 128])[mask]).save(f"{path}.jpg")

    with pytest.raises(unskew.InputError, match="has blurred values"):
        load(save_sites(tmp_path, count=4, classes=2, save=save))


def test_an_image_that_exif_turns_needs_a_mask_that_is_turned_too(tmp_path):
    exif = Image.Exif()
    exif[274] = 3
    plain = masks_of(load(save_sites(tmp_path, "a", count=1)))
    for folder in ("images", "masks"):
        file = tmp_path / "a" / folder / "x0.png"
        Image.open(file).rotate(180).save(file, exif=exif)
        if folder == "images":
            with pytest.raises(unskew.InputError, match="turned by its EXIF data"):
                load(tmp_path)
    np.testing.assert_array_equal(masks_of(load(tmp_path)), plain)


def test_a_manifest_and_split_folders_give_the_same(tmp_path):
    source = save_sites(tmp_path / "plain", count=8)
    rows = pd.DataFrame(
        (site, f"plain/{site}/images/x{k}.png", f"plain/{site}/masks/x{k}.png")
        for site in "ab"
        for k in range(8)
    )
    rows.set_axis(["site", "image", "mask"], axis=1).to_csv(tmp_path / "m.csv", index=False)
    assert unskew.inspect(tmp_path / "m.csv")["fingerprint"] == load(source).fingerprint
    shutil.move(source / "a", tmp_path / "split/a/train")
    shutil.move(source / "b", tmp_path / "split/a/test")
    client = load(tmp_path / "split").clients["a"]
    assert {name.split("/")[1] for name in client.test.names} == {"test"}


@pytest.mark.parametrize(("size", "width", "side"), [(32, 9, 112), (600, 90, 336), (600, 3, 672)])
def test_the_masks_decide_the_side(tmp_path, size, width, side):
    mask = np.zeros((size, size), np.uint8)
    mask[5 : 5 + width] = 1
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
        save_png(mask, tmp_path / folder / "x")
    assert load(tmp_path).spec.shape == (side, side, 3)


@pytest.mark.parametrize("count", [3, 8])
def test_frames_of_one_video_stay_in_one_split(tmp_path, count):
    rng = np.random.default_rng(0)
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
    for video in range(count):
        image, mask = shapes(rng)
        for number in range(10 * video, 10 * video + 10):
            frame = image + rng.integers(5, size=image.shape, dtype=np.uint8)
            save_png(frame, tmp_path / f"images/{number}")
            save_png(mask, tmp_path / f"masks/{number}")
    (client,) = load(tmp_path).clients.values()
    videos = [{int(name[7:-4]) // 10 for name in e.names} for e in client.splits().values()]
    assert sum(map(len, videos)) == count
    assert videos[0]
    assert videos[-1]


@pytest.mark.parametrize("task", ["classification", "multi-label"])
def test_masks_are_not_taken_for_classes(tmp_path, task):
    with pytest.raises(unskew.InputError, match="Pass --task segmentation"):
        unskew.train(save_sites(tmp_path / "data", count=2), out=tmp_path / "run", task=task)


def test_dice_and_the_distance_of_two_squares():
    said, held = np.zeros((2, 1, 30, 30), np.uint8)
    said[0, 5:15, 5:15] = held[0, 5:15, 9:19] = 1
    assert overlap(said, held, 2, (1, 1, 0.5)).tolist() == [0.6, -1, 2, -1, 1, 0]
    assert hd95(0 * said > 0, held > 0, (1, 3, 4)) == 29 * 5
