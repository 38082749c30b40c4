"""Folders for segmentation: `SITE/images/x.*` beside `SITE/masks/x.*`."""

import re
from collections import defaultdict
from pathlib import Path

from unskew.data.patients.paths import clues_in, without_suffix
from unskew.data.sources.raw import Annotation, Listing, Naming
from unskew.data.sources.series import folder_of
from unskew.data.sources.walking import Walk, contents
from unskew.errors import InputError
from unskew.inputs.files import claimed_by
from unskew.inputs.masks import Mask
from unskew.names import by_tidy_name, key_of, only_site, split_in, split_named, tidy
from unskew.text import printable, some

_IMAGES = re.compile(r"(images?|imgs?|volumes)(tr)?", re.I)
_MASKS = re.compile(r"(masks?|labels?|segs?|segmentations?|gt|ground.?truth)(tr)?", re.I)
_KIND = "images?|img|volume|mask|seg|segmentation|labels?|gt"
_ADDED = re.compile(rf"(?<![^/])({_KIND})[ _.-]|[ _.-]({_KIND}|jpe?g|png|tiff?|dcm)$")
_CHANNEL = "_0000"
"""nnU-Net numbers an image's channels."""
_LAYOUT = (
    "Arrange the files as SITE/images/NAME.png beside SITE/masks/NAME.png, or list them in a "
    "manifest with the columns image and mask"
)


def holds_masks(root: Path) -> bool:
    return root.is_dir() and any(map(_pairs, [root, *contents(root)[0]]))


def list_masks(root: Path, client: str | None, naming: Naming) -> dict[str, Listing]:
    """The level of the sites may be left out, if there is only one."""
    if _pairs(root):
        folders = {client or tidy(root.resolve().name): root}
    elif holds_masks(root):
        folders = only_site(by_tidy_name({p: p.name for p in contents(root)[0]}), client, root)
    else:
        raise InputError(f"{root} has no masks beside images. {_LAYOUT}.")
    if naming.is_one_site and len(folders) > 1:
        raise InputError(f"{root} holds several sites, so leave out --column site=none.")
    walk = Walk()
    listings = {name: _list_site(root, folder, walk) for name, folder in folders.items()}
    walk.report()
    return listings


def images_among(folder: Path) -> list[Path]:
    """The folders to predict on, less any of masks that lie beside images."""
    if pairs := _pairs(folder):
        return [images for _, images, _ in pairs]
    if holds_masks(folder):
        return [each for site in contents(folder)[0] for each in images_among(site)]
    return [folder]


def _pairs(site: Path) -> list[tuple[str, Path, Path]]:
    """Each folder of images with that of its masks, after the split that they lie in, if any."""
    subfolders = contents(site)[0]
    images, masks = (
        [f for f in subfolders if kind.fullmatch(f.name)] for kind in (_IMAGES, _MASKS)
    )
    if len(images) == len(masks) == 1:
        return [("", images[0], masks[0])]
    splits = (folder for folder in subfolders if split_in(folder.name))
    return [(split_named(f.name, str(f)), *pair[1:]) for f in splits for pair in _pairs(f)]


def _list_site(root: Path, site: Path, walk: Walk) -> Listing:
    listing, routes = Listing(str(site), [], []), []
    for split, images, masks in _pairs(site):
        wanted = _by_key(masks, [*walk.images(masks)])
        found = _by_key(images, _with_series(images, walk, wanted))
        if all(key.endswith(_CHANNEL) and key not in wanted for key in found):
            found = {key.removesuffix(_CHANNEL): path for key, path in found.items()}
        for key, path in found.items():
            if key not in wanted:
                spare = [wanted[each] for each in wanted if each not in found]
                hint = f" No image has the name of {some(spare, 2)}." if spare else ""
                raise InputError(
                    f"{path} has no mask of its name in {masks}. Add one, which may be empty, or "
                    f"remove the image.{hint}"
                )
            routes.append(route := Path(path).relative_to(images).as_posix())
            inner = next(filter(None, map(split_in, route.split("/")[:-1])), "")
            name = printable(Path(path).relative_to(root).as_posix())
            listing.paths.append(path)
            listing.annotations.append(
                Annotation(name, "", split or inner, mask=Mask(wanted.pop(key)))
            )
        if wanted:
            raise InputError(
                f"The masks {some([*wanted.values()], 3)} have no image of their names in "
                f"{images}. Add those, or remove the masks."
            )
    if not listing.paths:
        raise InputError(f"The site {site} holds no images with masks. {_LAYOUT}.")
    listing.clues = clues_in(routes)
    return listing


def _with_series(images: Path, walk: Walk, masks: dict[str, str]) -> list[str]:
    """A folder of slices that has one mask is one example."""

    def example(path: str) -> str:
        folder = folder_of(path)
        is_series = not claimed_by(path) and folder != str(images) and _key(images, folder) in masks
        return folder if is_series else path

    return list(dict.fromkeys(map(example, walk.images(images))))


def _by_key(folder: Path, paths: list[str]) -> dict[str, str]:
    found = defaultdict(list)
    for path in paths:
        found[_key(folder, path)].append(path)
    for first, second, *_ in (each for each in found.values() if len(each) > 1):
        raise InputError(f"{first} and {second} have one name. Keep one, or rename it.")
    return {key: each[0] for key, each in found.items()}


def _key(folder: Path, path: str) -> str:
    """Programs add words to a name, as in `img_7` and `7_mask`, or keep the image's suffix."""
    name = Path(path).relative_to(folder).as_posix()
    return _ADDED.sub("", key_of(name if Path(path).is_dir() else without_suffix(name)))
