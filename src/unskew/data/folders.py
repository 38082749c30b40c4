"""Folders of images: `client/class/image`, or `client/split/class/image`."""

import os
from collections.abc import Iterator
from pathlib import Path

from unskew.data.federation import SPLITS
from unskew.data.images import is_image_name, refuse_unsupported
from unskew.data.names import SPLIT_NAMES, split_named, tidy, unknown_client
from unskew.data.raw import Annotation, Listing
from unskew.errors import InputError

_LAYOUT = "Arrange images as CLIENT/CLASS/IMAGE or CLIENT/train|val|test/CLASS/IMAGE"
_CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found"}


def contents(folder: Path) -> tuple[list[Path], list[str]]:
    """Subfolders and file names in order, less hidden ones and what systems leave behind."""
    try:
        with os.scandir(folder) as scan:
            found = [
                (entry.name, entry.is_dir())
                for entry in scan
                if not entry.name.startswith(".") and entry.name.lower() not in _CLUTTER
            ]
    except OSError as error:
        raise InputError(f"{folder} cannot be listed ({error.strerror}). Check it.") from error
    found.sort(key=lambda entry: (tidy(entry[0]), entry[0]))
    return (
        [folder / name for name, is_folder in found if is_folder],
        [name for name, is_folder in found if not is_folder],
    )


def images_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Paths of the images at any depth. Links are followed, but not in a circle."""
    if (real := folder.resolve()) in above:
        return
    subfolders, files = contents(folder)
    yield from (f"{folder}{os.sep}{name}" for name in files if is_image_name(name))
    for subfolder in subfolders:
        yield from images_under(subfolder, (*above, real))


def list_folder(root: Path, client: str | None) -> dict[str, Listing]:
    """Every client's images, or only those of `client`, whose own level may be left out."""
    if client is not None and _is_one_client(root):
        return {client: _list_client(root, root)}
    if _is_one_client(root):
        refuse_unsupported(next(images_under(root), ""))
        raise InputError(
            f"{root} is one level too shallow: it has no folder per client. {_LAYOUT}."
        )
    folders = {tidy(folder.name): folder for folder in _only_folders(root)}
    if not folders:
        raise InputError(f"{root} holds no images and no .npz files. {_LAYOUT}.")
    if len(folders) == 1 and _holds_clients(inner := next(iter(folders.values()))):
        raise InputError(f"{root} is one level too deep: the clients lie in {inner}. Give that.")
    if client is not None:
        if client not in folders:
            raise unknown_client(client, folders, root)
        folders = {client: folders[client]}
    return {name: _list_client(folder, root) for name, folder in folders.items()}


def _is_one_client(folder: Path) -> bool:
    subfolders, _ = contents(folder)
    if _are_splits(subfolders):
        return True
    # Most decide, so that one stray image is reported as such and does not change the reading.
    has_images = [any(map(is_image_name, contents(sub)[1])) for sub in subfolders]
    is_nested = [bool(contents(sub)[0]) for sub in subfolders]
    leaves = sum(
        images and not nested for images, nested in zip(has_images, is_nested, strict=True)
    )
    return leaves > sum(is_nested)


def _holds_clients(folder: Path) -> bool:
    """Whether each subfolder holds only folders, with a name that they all share: a class."""
    subfolders, _ = contents(folder)
    if len(subfolders) < 2 or _are_splits(subfolders):
        return False
    inside = [contents(subfolder) for subfolder in subfolders]
    if any(is_image_name(name) for _, files in inside for name in files):
        return False
    return bool(set.intersection(*({path.name for path in paths} for paths, _ in inside)))


def _are_splits(folders: list[Path]) -> bool:
    # A class may well be called "valid" or "test", but then it holds images and not folders.
    named = [folder for folder in folders if folder.name.lower() in SPLIT_NAMES]
    has_train = any(SPLIT_NAMES[folder.name.lower()] == "train" for folder in named)
    return (has_train or len(named) == len(folders)) and any(contents(f)[0] for f in named)


def _list_client(folder: Path, root: Path) -> Listing:
    subfolders = _only_folders(folder)
    if _are_splits(subfolders):
        splits = [(split_named(sub.name, str(sub)), sub) for sub in subfolders]
        splits.sort(key=lambda pair: SPLITS.index(pair[0]))
        classes = [(split, leaf) for split, sub in splits for leaf in _only_folders(sub)]
    else:
        classes = [("", sub) for sub in subfolders]
        if {"train", "test"} <= {SPLIT_NAMES.get(sub.name.lower()) for sub in subfolders}:
            raise InputError(f"{folder} has splits with no class folders in them. {_LAYOUT}.")
    listing = Listing(str(folder))
    prefix = len(str(root / "_")) - 1
    for split, class_folder in classes:
        label = tidy(class_folder.name)
        for path in images_under(class_folder):
            listing.add(path, Annotation(path[prefix:].replace(os.sep, "/"), label, split))
    if not listing.paths:
        raise InputError(f"The client {folder} holds no images. Add some, or remove the folder.")
    return listing


def _only_folders(folder: Path) -> list[Path]:
    subfolders, files = contents(folder)
    if stray := next(filter(is_image_name, files), None):
        refuse_unsupported(str(folder / stray))
        raise InputError(f"{folder / stray} lies too shallow, outside any class folder. {_LAYOUT}.")
    return subfolders
