"""Folders of images: `client/class/image`, with split folders above or below the class."""

import os
from dataclasses import replace
from pathlib import Path

from unskew.data.federation import SPLITS
from unskew.data.patients.paths import clues_in
from unskew.data.sources.mask_folders import holds_masks, list_masks
from unskew.data.sources.nesting import ClassFolder, are_patients, check_nesting, level_of_classes
from unskew.data.sources.raw import Annotation, Listing, Naming
from unskew.data.sources.series import are_series, folder_of
from unskew.data.sources.walking import Walk, contents
from unskew.errors import HoldsMasks, InputError
from unskew.inputs.images.formats import refuse_unsupported
from unskew.names import by_tidy_name, only_site, split_in, split_named, tidy, warn
from unskew.tasks import TASKS
from unskew.text import printable, some

_LAYOUT = "Arrange images as SITE/CLASS/IMAGE or SITE/train|val|test/CLASS/IMAGE"


def list_folder(root: Path, client: str | None, naming: Naming) -> dict[str, Listing]:
    """Every site's images, or only those of `client`, whose own level may be left out."""
    if TASKS[naming.task].has_masks:
        return list_masks(root, client, naming)
    if holds_masks(root):
        raise HoldsMasks(root)
    tree = _Tree(root)
    label = naming.columns.get("label", "")  # the level of the class folders, such as `folder2`
    if naming.is_one_site:
        folders = {client or tidy(root.resolve().name): root}
    else:
        folders = tree.clients(client, is_settled=bool(label))
    listings = {name: tree.list_client(name, path) for name, path in folders.items()}
    level = level_of_classes(tree.classes, label)
    doubts = () if label or level else tuple(check_nesting(tree.classes))
    for listing in listings.values():
        if naming.takes_series:
            _join_series(listing, tree.routes, level)
        below = ["/".join(tree.routes[path]) for path in listing.paths]
        listing.clues, listing.doubts = clues_in(below, level), doubts
        if level:
            _label_by_level(listing, [tree.routes[path] for path in listing.paths], level)
            listing.clues[0] = replace(listing.clues[0], is_named=True)
    tree.walk.report()
    return listings


def _join_series(listing: Listing, routes: dict[str, list[str]], level: int) -> None:
    """The folders of slices below the classes take the place of their files."""
    if any(len(routes[path]) <= level + 2 for path in listing.paths):
        return
    if not are_series(listing.paths, [routes[path][level] for path in listing.paths]):
        return
    folders = {}
    for path, each in zip(listing.paths, listing.annotations, strict=True):
        folders[folder_of(path)] = replace(each, name=each.name.rpartition("/")[0])
        routes[folder_of(path)] = routes[path][:-1]
    listing.paths, listing.annotations = list(folders), list(folders.values())


def _label_by_level(listing: Listing, routes: list[list[str]], level: int) -> None:
    for annotation, route in zip(listing.annotations, routes, strict=True):
        if len(route) <= level + 1:
            raise InputError(
                f"{listing.where}: {annotation.name} lies too shallow, outside any class folder. "
                "Arrange images as SITE/PATIENT/CLASS/IMAGE."
            )
        annotation.label = tidy(route[level])


class _Tree:
    def __init__(self, root: Path) -> None:
        self.root, self.walk = root, Walk()
        self.classes: list[ClassFolder] = []
        self.routes: dict[str, list[str]] = {}
        """For each image, the folders below its site other than splits, and then its name."""

    def clients(self, client: str | None, is_settled: bool) -> dict[str, Path]:
        """`is_settled` says that the user named the level of the classes."""
        root = self.root
        if client is not None and self._is_own_folder(client):
            return {client: root}
        if client is None and self._is_one_client(root):
            refuse_unsupported(next(self.walk.images(root), ""))
            subfolders = contents(root)[0]
            if self._are_splits(subfolders) and not self._is_one_client(subfolders[0]):
                raise InputError(f"{root} has its splits above its sites. {_LAYOUT}.")
            raise InputError(
                f"{root} is one level too shallow: it has no folder per site. {_LAYOUT}. "
                "If it is one site, pass --column site=none. To simulate sites from it, add "
                "--deal N."
            )
        folders = by_tidy_name({path: path.name for path in self._folders(root)})
        if not folders:
            self.walk.report()
            raise InputError(f"{root} holds no images and no .npz files. {_LAYOUT}.")
        inner = next(iter(folders.values()))
        is_settled = is_settled or are_patients({each.name for each in contents(inner)[0]})
        if len(folders) == 1 and not is_settled and self._holds_clients(inner):
            raise InputError(
                f"{root} is one level too deep: the sites lie in {inner}. Give that. If it is "
                "the only site and holds the classes, pass --column label=folder1."
            )
        if client is not None:
            self.walk = Walk()  # what lies beside this site is not its business
        return only_site(folders, client, root)

    def list_client(self, client: str, folder: Path) -> Listing:
        listing = Listing(str(folder), [], [])
        prefix = len(str(self.root / "_")) - 1
        found = [
            (split, leaf, {path: _between(leaf, path) for path in self.walk.images(leaf)})
            for split, leaf in self._class_folders(folder)
        ]
        splits = self._splits_among({n for *_, paths in found for p in paths.values() for n in p})
        for given, leaf, paths in found:
            described = ClassFolder(leaf, client, tidy(leaf.name))
            _check_beside_train(leaf, {tuple(inner) for inner in paths.values()}, splits)
            for path, inner in paths.items():
                named = {given, *(splits.get(name, "") for name in inner)} - {""}
                if len(named) > 1:
                    raise InputError(f"{path} lies in folders of two splits. {_LAYOUT}.")
                name = printable(path[prefix:].replace(os.sep, "/"))
                listing.paths.append(path)
                listing.annotations.append(Annotation(name, described.label, "".join(named)))
                route = tuple(tidy(name) for name in inner if name not in splits)
                described.routes.add(route)
                self.routes[path] = [leaf.name, *route, path.rpartition(os.sep)[2]]
            self.classes += [described] if paths else []
        if not listing.paths:
            self.walk.report()
            raise InputError(f"The site {folder} holds no images. Add some, or remove the folder.")
        _check_class_folders(folder, {leaf: bool(paths) for _, leaf, paths in found})
        return listing

    def _class_folders(self, folder: Path) -> list[tuple[str, Path]]:
        """Each with the split that it lies in, if any."""
        subfolders = self._folders(folder)
        if self._are_splits(subfolders):
            splits = [(split_named(s.name, str(s)), s) for s in subfolders]
            splits.sort(key=lambda pair: SPLITS.index(pair[0]))
            return [(split, leaf) for split, sub in splits for leaf in self._folders(sub)]
        if {"train", "test"} <= {split_in(sub.name) for sub in subfolders}:
            raise InputError(f"{folder} has splits with no class folders in them. {_LAYOUT}.")
        return [("", sub) for sub in subfolders]

    def _splits_among(self, inner: set[str]) -> dict[str, str]:
        """Inside a class, `valid` or `dev` alone may mean something else."""
        splits = {name: split for name in inner if (split := split_in(name))}
        return splits if {"train", "test"} & set(splits.values()) else {}

    def _is_one_client(self, folder: Path) -> bool:
        subfolders, _ = Walk().look(folder)
        if self._are_splits(subfolders):
            return True
        # Most decide, so that one stray image is reported as such and does not change the reading.
        inside = [Walk().look(subfolder) for subfolder in subfolders]
        leaves = sum(bool(images and not folders) for folders, images in inside)
        return leaves > sum(bool(folders) for folders, _ in inside)

    def _is_own_folder(self, client: str) -> bool:
        """Whether the root holds the data of `client`, without a level for sites."""
        outer = contents(self.root)[0]
        if client not in {tidy(each.name) for each in outer}:
            inner = [folder for each in outer for folder in contents(each)[0]]
            if self._are_splits_in_classes(inner) or self._hold_patients(outer, inner):
                return True
        return self._is_one_client(self.root)

    def _are_splits_in_classes(self, inner: list[Path]) -> bool:
        """As in `class/split/image`."""
        are_leaves = all(split_in(each.name) and not contents(each)[0] for each in inner)
        return are_leaves and bool(self._splits_among({each.name for each in inner}))

    def _hold_patients(self, outer: list[Path], inner: list[Path]) -> bool:
        """As in `patient/class/image` or `class/patient/image`."""
        return are_patients({each.name for each in outer}) or (
            are_patients({each.name for each in inner}) and all(Walk().look(f)[1] for f in inner)
        )

    def _holds_clients(self, folder: Path) -> bool:
        """Whether each subfolder holds only folders, with a name that they all share: a class."""
        subfolders, _ = self.walk.look(folder)
        if len(subfolders) < 2 or self._are_splits(subfolders):
            return False
        inside = [self.walk.look(subfolder) for subfolder in subfolders]
        if any(images for _, images in inside):
            return False
        shared = set.intersection(*({path.name for path in paths} for paths, _ in inside))
        return bool(shared) and not self._splits_among(shared)

    def _are_splits(self, folders: list[Path]) -> bool:
        # A class may well be called "valid" or "test", but then it holds images and not folders.
        named = [folder for folder in folders if split_in(folder.name)]
        has_train = any(split_in(folder.name) == "train" for folder in named)
        return (has_train or len(named) == len(folders)) and any(contents(f)[0] for f in named)

    def _folders(self, folder: Path) -> list[Path]:
        subfolders, images = self.walk.look(folder)
        if images:
            refuse_unsupported(str(stray := folder / images[0]))
            raise InputError(f"{stray} lies too shallow, outside any class folder. {_LAYOUT}.")
        return subfolders


def _between(folder: Path, path: str) -> list[str]:
    return path[len(str(folder)) + 1 :].split(os.sep)[:-1]  # noqa: PTH206 (once for each image)


def _check_beside_train(leaf: Path, routes: set[tuple[str, ...]], splits: dict[str, str]) -> None:
    """Inside a class, as above it, a folder beside `train` must be a split too."""
    steps = sorted({(route[:i], name) for route in routes for i, name in enumerate(route)})
    with_train = {above for above, name in steps if splits.get(name) == "train"}
    for above, name in steps:
        if above in with_train:
            split_named(name, printable(leaf.joinpath(*above, name)))


def _check_class_folders(client: Path, is_filled: dict[Path, bool]) -> None:
    filled = {tidy(leaf.name) for leaf in is_filled if is_filled[leaf]}
    if empty := sorted({tidy(leaf.name) for leaf in is_filled} - filled):
        warn(f"{printable(client)} has class folders without images: {some(empty)}.")
    firsts: dict[Path, Path] = {}
    for leaf in is_filled:
        if (first := firsts.setdefault(leaf.parent / tidy(leaf.name), leaf)) != leaf:
            warn(f"{printable(client)}: {first.name!a} and {leaf.name!a} are read as one class.")
