"""Made-up images and volumes with their masks, in the formats that studies have."""

import nibabel
import numpy as np
import pandas as pd
from PIL import Image
from pydicom import Dataset, FileMetaDataset, uid


def shapes(rng, size=(40, 48), classes=1):
    """A red disc is class 1, and a blue square class 2."""
    rows, columns = np.indices(size)
    y, x, r = rng.integers(10, size[0] - 10), rng.integers(10, size[1] - 10), rng.integers(5, 9)
    mask = (np.hypot(rows - y, columns - x) < r).astype(np.uint8)
    if classes > 1:
        y, x = rng.integers(size[0] - 10), rng.integers(size[1] - 10)
        mask[y : y + 10, x : x + 10] = 2
    colours = np.array([[90, 110, 90], [210, 70, 70], [60, 70, 220]])
    return (colours[mask] + rng.normal(0, 12, (*size, 3))).clip(0, 255).astype(np.uint8), mask


def save_png(mask, path):
    Image.fromarray(mask).save(path.with_suffix(".png"))


def save_sites(root, sites="ab", count=16, seed=0, save=save_png, **options):
    """`save` writes a mask, and may be given by site."""
    rng = np.random.default_rng(seed)
    for site in sites:
        for folder in ("images", "masks"):
            (root / site / folder).mkdir(parents=True)
        for number in range(count):
            image, mask = shapes(rng, **options)
            save_png(image, root / site / f"images/x{number}")
            (save[site] if isinstance(save, dict) else save)(mask, root / site / f"masks/x{number}")
    return root


def ball(rng, shape=(20, 24, 12), radius=5):
    """With the axes toward the right, the front and the head."""
    centre = np.array(shape) // 2 + rng.integers(-2, 3, 3)
    mask = radius > np.linalg.norm(np.indices(shape).T - centre, axis=-1).T
    return (300 + 500 * mask + rng.normal(0, 30, shape)).astype(np.int16), mask.astype(np.uint8)


AFFINE = np.array([[1, 0, 0, -10], [0, 1, 0, 20], [0, 0, 2.5, 5], [0, 0, 0, 1]], float)


def save_nifti(values, path, affine=AFFINE, turns=None):
    """`turns` gives the file other axes, as in "PSL"."""
    image, orient = nibabel.Nifti1Image(values, affine), nibabel.orientations
    if turns:
        now = orient.io_orientation(affine)
        image = image.as_reoriented(orient.ornt_transform(now, orient.axcodes2ornt(turns)))
    path.parent.mkdir(parents=True, exist_ok=True)
    image.to_filename(path)
    return path


def _dicom(pixels, modality, series, patient, intercept):
    data = Dataset()
    data.file_meta = FileMetaDataset()
    data.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    data.SOPClassUID, data.SOPInstanceUID = uid.CTImageStorage, uid.generate_uid()
    data.set_pixel_data((pixels - intercept).astype(np.uint16), "MONOCHROME2", 16)
    data.Modality, data.PatientID, data.SeriesInstanceUID = modality, patient, series
    data.RescaleSlope, data.RescaleIntercept = 1, intercept
    return data


def _position(place):
    """DICOM counts toward the left and the back."""
    return ((AFFINE @ [0, 0, place, 1])[:3] * [-1, -1, 1]).tolist()


def save_series(values, folder, modality="MR", patient="", intercept=0, prefix=""):
    """The files' names are in no order."""
    folder.mkdir(parents=True, exist_ok=True)
    series = uid.generate_uid()
    for place, name in enumerate(np.random.default_rng(0).permutation(values.shape[2])):
        data = _dicom(values[..., place].T, modality, series, patient or folder.name, intercept)
        data.ImagePositionPatient, data.PixelSpacing = _position(place), [1, 1]
        data.ImageOrientationPatient = [-1, 0, 0, 0, -1, 0]
        data.save_as(folder / f"{prefix}{name}.dcm", enforce_file_format=True)
    return folder


def save_frames(values, path):
    """An enhanced file, with its frames from the head down."""

    def group(sequence, **elements):
        inner, outer = Dataset(), Dataset()
        inner.update(elements)
        setattr(outer, sequence, [inner])
        return outer

    data = _dicom(values.T[::-1], "MR", uid.generate_uid(), path.stem, 0)
    shared = group("PlaneOrientationSequence", ImageOrientationPatient=[-1, 0, 0, 0, -1, 0])
    shared.update(group("PixelMeasuresSequence", PixelSpacing=[1, 1]))
    data.SharedFunctionalGroupsSequence = [shared]
    data.PerFrameFunctionalGroupsSequence = [
        group("PlanePositionSequence", ImagePositionPatient=_position(place))
        for place in reversed(range(values.shape[2]))
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    data.save_as(path, enforce_file_format=True)
    return path


def lesions(root, count=300, views=1, seed=0, shade=10, years=15):
    """The ill are so much redder and older. A patient's views are alike but for their noise."""
    rng, rows = np.random.default_rng(seed), []
    root.mkdir(exist_ok=True)
    for number in range(count):
        is_ill, look = rng.random() < 0.5, rng.normal(120, 8, (8, 8, 3))
        age, sex = round(rng.normal(50 + years * is_ill, 8)), rng.choice(["female", "male"])
        for view in range(views):
            pixels = look + np.eye(3)[0] * (shade * is_ill + rng.normal(0, 10))
            Image.fromarray(pixels.astype(np.uint8)).save(path := root / f"{number}-{view}.png")
            label = ["well", "ill"][is_ill]
            rows.append((str(path), "abc"[number % 3], label, f"L{seed}-{number}", age, sex))
    return pd.DataFrame(rows, columns=["path", "client", "label", "group", "age", "sex"])
