"""Which kind of input a file holds."""

from collections.abc import Sequence

from unskew.errors import InputError
from unskew.inputs.images import Images
from unskew.inputs.images.formats import is_image_name, refuse_unsupported
from unskew.inputs.input import INPUTS, Input
from unskew.inputs.volumes import Volumes, are_dicom_volumes


def claimed_by(path: str) -> Input | None:
    """By its suffix."""
    if (name := path.lower()).endswith(Images.suffixes):  # first, since most files are
        return INPUTS[Images.name]
    if name.endswith(Volumes.suffixes):
        return INPUTS[Volumes.name]
    return next((each for each in INPUTS.values() if name.endswith(each.suffixes)), None)


def is_input_name(name: str) -> bool:
    return bool(claimed_by(name)) or is_image_name(name)


def input_of_files(paths: Sequence[str]) -> Input:
    """What no kind claims is told by its content, as an image or as DICOM's volume."""
    firsts: dict[Input, str] = {}
    kinds = {path: claimed_by(path) for path in paths}
    unclaimed = [path for path in paths if not kinds[path]]
    rest = INPUTS[Volumes.name if unclaimed and are_dicom_volumes(unclaimed) else Images.name]
    for path, kind in kinds.items():
        if not kind:
            refuse_unsupported(path)
        firsts.setdefault(kind or rest, path)
    if len(firsts) > 1:
        first, second, *_ = firsts.values()
        raise InputError(f"{first} and {second} are different kinds of input. Give only one kind.")
    return next(iter(firsts), INPUTS[Images.name])
