"""NIfTI files, through nibabel."""

import gzip
from typing import Any

import numpy as np

from unskew.errors import InputError
from unskew.inputs.images.formats import reading
from unskew.inputs.volumes.scan import Scan, check_voxels
from unskew.metrics import Array

SUFFIXES = (".nii", ".nii.gz")
_MILLIMETRES = {"meter": 1000.0, "micron": 0.001}


def read_nifti(path: str) -> Scan:
    import nibabel

    with reading(path):
        image: Any = nibabel.load(path)
        check_voxels(path, image.shape)
        if np.prod(image.shape[3:]) > 1 or image.get_data_dtype().kind not in "buif":
            raise InputError(
                f"{path} holds several volumes or channels, and a model takes one. Save the one "
                "that you mean as a file of its own."
            )
        values = np.atleast_3d(image.dataobj.get_unscaled().reshape(image.shape[:3]))
        affine = _in_millimetres(image.header) @ image.affine
    return Scan(values, affine, image.dataobj.slope, image.dataobj.inter, header=image.header)


def nifti_file(values: Array, affine: Array, like: Any) -> bytes:
    """Of the header `like`, only the geometry is kept. Its texts may name the patient."""
    import nibabel

    library: Any = nibabel
    affine = np.linalg.inv(_in_millimetres(like)) @ affine if like else affine
    image = library.Nifti1Image(
        values.reshape(like.get_data_shape() if like else values.shape), affine
    )
    image.header.set_xyzt_units(like.get_xyzt_units()[0] if like else "mm")
    if like:
        image.set_qform(*like.get_qform(coded=True))
        image.set_sform(*like.get_sform(coded=True))
    return gzip.compress(image.to_bytes(), 3, mtime=0)


def _in_millimetres(header: Any) -> Array:
    return np.diag([*[_MILLIMETRES.get(header.get_xyzt_units()[0], 1.0)] * 3, 1.0])
