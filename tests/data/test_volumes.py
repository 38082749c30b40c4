"""A volume gives the same slices however it is saved, or is refused by name."""

import gzip
import shutil

import nibabel
import numpy as np
import pytest
from scans import AFFINE, ball, save_frames, save_nifti, save_series

import unskew
from unskew.config.data import DataSettings
from unskew.data import load_federation, load_unlabelled
from unskew.inputs import InputSpec

pytestmark = pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")
VALUES, MASK = ball(np.random.default_rng(0))
SPEC = InputSpec((28, 28, 3), kind="volumes")
CT = InputSpec((28, 28, 3), kind="CT volumes")


def volume(path, spec=SPEC):
    (stack,) = load_unlabelled(path, spec).stacks
    return stack


def slices(path, spec=SPEC):
    return volume(path, spec).pictures(spec, np.arange(12)).astype(int)


WAYS = {
    "uncompressed": lambda values, to: save_nifti(values, to / "x.nii"),
    "other axes": lambda values, to: save_nifti(values, to / "x.nii.gz", turns="PIL"),
    "floats": lambda values, to: save_nifti(values.astype(float), to / "x.nii"),
    "a fourth axis": lambda values, to: save_nifti(values[..., None], to / "x.nii"),
    "a series": lambda values, to: save_series(values, to / "x", intercept=-1024),
    "frames": lambda values, to: save_frames(values, to / "x.dcm"),
}


@pytest.mark.parametrize("way", WAYS)
def test_slices_and_masks_are_the_same_from_any_file(tmp_path, way):
    plain, other = save_nifti(VALUES, tmp_path / "plain.nii.gz"), WAYS[way](VALUES, tmp_path)
    np.testing.assert_array_equal(slices(other), slices(plain))
    assert volume(other).spacing == (2.5, 1, 1)
    assert volume(other).digest == volume(plain).digest
    numbers = volume(other).read_mask(str(save_nifti(MASK, tmp_path / "mask.nii", turns="SLA")))
    np.testing.assert_array_equal(numbers, MASK.T[:, ::-1, ::-1])
    written = nibabel.Nifti1Image.from_bytes(gzip.decompress(volume(other).mask_file(numbers, "1")))
    assert written.shape[:3] == volume(other).shape
    written = nibabel.as_closest_canonical(written)
    np.testing.assert_array_equal(np.squeeze(written.dataobj), MASK)
    np.testing.assert_allclose(written.affine, AFFINE)


def test_mr_is_scaled_by_itself_and_ct_is_in_hounsfield_units(tmp_path):
    plain = slices(save_nifti(VALUES, tmp_path / "mr.nii"))
    assert abs(slices(save_nifti(VALUES * 1e3 + 7, tmp_path / "other.nii")) - plain).max() <= 1
    units = np.full(VALUES.shape, 50, np.int16)
    units[..., 0] = -1000
    series = save_series(units, tmp_path / "ct", "CT", intercept=-1024)
    for path in (series, save_nifti(units, tmp_path / "ct.nii")):
        assert slices(path, CT)[:2, 0, 0].tolist() == [[0, 0, 0], [128, 167, 149]]
        with pytest.raises(unskew.InputError, match="is CT, unlike the model's data"):
            slices(path)
    with pytest.raises(unskew.InputError, match="not in Hounsfield units"):
        slices(tmp_path / "mr.nii", CT)


def test_slices_are_cut_across_the_coarsest_axis(tmp_path):
    found = volume(save_nifti(VALUES, tmp_path / "x.nii", np.diag([4, 1, 1, 1])))
    assert (found.count, found.size, found.spacing) == (20, (12, 24), (4, 1, 1))


FAULTS = {
    "a slice missing or twice": lambda x: (x / "3.dcm").unlink(),
    "lie at one place": lambda x: shutil.copy(x / "3.dcm", x / "copy.dcm"),
    "holds 2 DICOM series": lambda x: save_series(VALUES, x, prefix="second"),
    "damaged": lambda x: (x / "3.dcm").write_bytes((x / "3.dcm").read_bytes()[:-99]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_series_is_named(tmp_path, fault):
    for number, label in enumerate("aabb"):
        save_series(VALUES + number, tmp_path / "site" / label / f"p{number}")
    federation = load_federation(tmp_path, DataSettings())
    assert (federation.spec.kind, unskew.inspect(tmp_path)["examples"]) == ("volumes", 4)
    FAULTS[fault](tmp_path / "site/b/p2")
    with pytest.raises(unskew.InputError, match=f"p2 .*{fault}"):
        load_federation(tmp_path, DataSettings())


def test_slices_are_examples_if_asked_or_if_each_has_its_class(tmp_path):
    for number in range(4):
        folder = save_series(VALUES + number, tmp_path / f"site/{'ab'[number % 2]}/p{number}")
    settings = {"column": {"label": "folder1"}}
    assert unskew.inspect(tmp_path, **settings)["examples"] == 4
    assert unskew.inspect(tmp_path, per="example", **settings)["examples"] == 48
    (other := tmp_path / "site/a/p3").mkdir()
    shutil.move(folder / "0.dcm", other)
    assert unskew.inspect(tmp_path, **settings)["examples"] == 48


@pytest.mark.parametrize(
    ("values", "affine"),
    [(MASK[1:], AFFINE), (MASK, AFFINE + np.eye(4, k=3) * 3), (MASK, AFFINE * [2, 2, 1, 1])],
)
def test_a_mask_on_another_grid_is_refused(tmp_path, values, affine):
    save_nifti(VALUES, tmp_path / "images/x.nii")
    save_nifti(values, tmp_path / "masks/x.nii.gz", affine)
    with pytest.raises(unskew.InputError, match=r"x\.nii\.gz does not lie on the grid of"):
        load_federation(tmp_path, DataSettings(task="segmentation"))


@pytest.mark.parametrize(
    ("values", "message"),
    [(np.stack([VALUES] * 2, -1), "several volumes"), (np.where(MASK, np.nan, VALUES), "NaN")],
)
def test_what_is_no_volume_is_named(tmp_path, values, message):
    with pytest.raises(unskew.InputError, match=f"x.nii holds {message}"):
        volume(save_nifti(values, tmp_path / "x.nii"))


def test_a_mask_that_does_not_say_how_it_lies_must_not_be_ambiguous(tmp_path):
    save_nifti(MASK, tmp_path / "masks/x.nii", np.eye(4))
    save_nifti(VALUES, tmp_path / "images/x.nii")
    assert load_federation(tmp_path, DataSettings(task="segmentation")).classes == ("1",)
    save_nifti(VALUES, tmp_path / "images/x.nii", turns="LPS")
    with pytest.raises(unskew.InputError, match="does not say how it lies"):
        load_federation(tmp_path, DataSettings(task="segmentation"))


def test_a_file_in_metres_is_measured_in_millimetres(tmp_path):
    image = nibabel.Nifti1Image(VALUES, np.diag([1e-3, 1e-3, 1e-3, 1]) @ AFFINE)
    image.header.set_xyzt_units("meter")
    image.to_filename(tmp_path / "x.nii")
    assert volume(tmp_path / "x.nii").spacing == pytest.approx((2.5, 1, 1))
    file = volume(tmp_path / "x.nii").mask_file(np.zeros((12, 24, 20), np.uint8), ["1"])
    written = nibabel.Nifti1Image.from_bytes(gzip.decompress(file))
    np.testing.assert_allclose(written.affine, image.affine, atol=1e-8)


def test_ct_and_mr_are_not_mixed(tmp_path):
    save_nifti(VALUES, tmp_path / "site/a/mr.nii")
    save_nifti(VALUES - 1200, tmp_path / "site/b/ct.nii")
    with pytest.raises(unskew.InputError, match=r"ct\.nii is CT, but .*mr\.nii does not seem"):
        load_federation(tmp_path, DataSettings())
