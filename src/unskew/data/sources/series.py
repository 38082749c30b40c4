"""Tells folders that each hold a DICOM series from folders of single images."""

import os
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from unskew.inputs.files import claimed_by
from unskew.inputs.stacks import spread
from unskew.inputs.volumes import MOST_PEEKED


def are_series(paths: Sequence[str], labels: Sequence[str]) -> bool:
    """Whether the files' folders are. Not if a series is sorted into classes slice by slice."""
    if any(map(claimed_by, paths)):
        return False
    from unskew.inputs.volumes.series import is_series, uid_of  # pydicom is slow to import

    files, classes = defaultdict(list), {}
    for path, label in zip(paths, labels, strict=True):
        files[folder_of(path)].append(path)
        classes[folder_of(path)] = label
    folders = list(files)
    peeked = [folders[place] for place in spread(np.arange(len(folders)), MOST_PEEKED)]
    if 2 * sum(is_series(files[folder]) for folder in peeked) <= len(peeked):
        return False
    pairs = {(uid_of(files[folder][0]), classes[folder]) for folder in folders}
    return len(pairs) == len({uid for uid, _ in pairs})


def folder_of(path: str) -> str:
    return path.rpartition(os.sep)[0]
