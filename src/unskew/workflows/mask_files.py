"""Predicted masks as files, each on the grid of its image or volume."""

import os
import re
from collections.abc import Iterable
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from unskew.data import Examples
from unskew.data.patients.paths import without_suffix
from unskew.errors import InputError
from unskew.metrics import Array
from unskew.names import tidy
from unskew.progress import advance, log
from unskew.runs.folder import new_folder
from unskew.runs.storage import check_new, write_bytes
from unskew.runs.trained import StoredRun


def write_masks(
    examples: Examples,
    outlines: Iterable[Array],
    stored: StoredRun,
    out: str | os.PathLike[str] | None,
    overwrite: bool,
) -> list[dict[str, Any]]:
    """Below `out` they lie as the inputs do below the folder that holds them all."""
    assert examples.stacks is not None
    folder = new_folder(Path("outlines"), stored.folder.path.name) if out is None else Path(out)
    sources = [Path(each.path).resolve() for each in examples.stacks]
    paths = [Path(os.path.normpath(Path(each.path).absolute())) for each in examples.stacks]
    root = os.path.commonpath([path.parent for path in paths])
    files = []
    owners: dict[Path, Path] = {}
    for path, source in zip(paths, examples.stacks, strict=True):
        name = str(path.relative_to(root))
        file = folder / ((name if path.is_dir() else without_suffix(name)) + source.mask_suffix)
        if owners.setdefault(file, path) != path:
            raise InputError(f"{owners[file]} and {path} would have one mask. Rename one.")
        files.append(file)
    if not {*sources}.isdisjoint(file.resolve() for file in files):
        raise InputError(f"Masks in {folder} would replace their own images. Choose another --out.")
    check_new(files, overwrite)
    rows, classes, values = [], stored.classes, _values(stored)
    for name, source, file, numbers in zip(
        examples.names, examples.stacks, files, outlines, strict=True
    ):
        write_bytes(file, source.mask_file(numbers, values))
        sizes = {
            f"{source.unit}_{each}": round(np.count_nonzero(numbers == k) * prod(source.spacing))
            for k, each in enumerate(classes, 1)
        }
        rows.append({"path": str(name), "mask": str(file), **sizes})
        advance("masks", len(rows), len(examples))
    log.info("The masks are in %s.", folder)
    return rows


def _values(stored: StoredRun) -> list[str]:
    """For each class, what stood for it in the masks before `class_map` gave it a name."""
    renamed = sorted((stored.run_config.settings.class_map or {}).items(), reverse=True)
    values = {tidy(new): old for old, new in renamed if not re.fullmatch(r"\d+|#\w{6}", new)}
    return [values.get(name, name) for name in stored.classes]
