"""A manifest: a table whose `path` column names image files."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from unskew.data.patients.paths import clues_in
from unskew.data.sheets.beside import cells_beside
from unskew.data.sheets.missed_roles import check_missed_roles
from unskew.data.sheets.sheet import Sheet
from unskew.data.sources.raw import Annotation, Listing
from unskew.data.sources.walking import Walk
from unskew.errors import InputError
from unskew.inputs.files import claimed_by
from unskew.inputs.masks import Mask
from unskew.names import key_of, split_in
from unskew.tasks import TASKS
from unskew.text import printable, some


class Manifest:
    def __init__(self, file: Path, sheet: Sheet) -> None:
        self.file, self.sheet = file, sheet
        self.written = [path.replace("\\", "/") for path in sheet.roles["path"]]

    def listings(self, client: str | None) -> dict[str, Listing]:
        sheet, listings = self.sheet, {}
        by_client = sheet.by_client(client)
        check_missed_roles(sheet)
        beside, unused = cells_beside(sheet, by_client, "images")
        clues = sheet.clues(by_client)
        for name, rows in by_client.items():
            sheet.check_filled("path", rows)
            written = [self.written[row] for row in rows]
            annotations = sheet.annotations(rows, map(printable, written))
            where, paths = f"{self.file}, site {name}", list(map(self.path, rows))
            listings[name] = Listing(
                where,
                annotations,
                paths,
                unused,
                clues[name] + clues_in(written),
                beside=beside[name],
            )
            if TASKS[sheet.naming.task].has_masks:
                sheet.check_filled("label", rows)
                for each in annotations:
                    each.mask = Mask(str(self.file.parent / each.label.replace("\\", "/")))
                    each.label = ""
            if "split" not in sheet.roles:
                _split_by_folders(annotations, written)
        return listings

    def path(self, row: int) -> str:
        """As it is written, or else the one image below the manifest that has this name or ID."""
        path = self.file.parent / self.written[row]
        if _is_example(path):
            return str(path)
        found = self._images.get(key_of(self.written[row]), [])
        if len(found) > 1 and "client" in self.sheet.roles:
            client = key_of(self.sheet.roles["client"][row])
            found = [each for each in found if client in map(key_of, Path(each).parts)] or found
        if len(found) > 1:
            raise InputError(
                f"{self.sheet.at(row)}: {self.written[row]!r} may mean any of {some(found, 3)}. "
                "Give its whole path."
            )
        if not (found or self.sheet.naming.skip_missing):
            raise InputError(
                f"{self.sheet.at(row)}: there is no file {path}, and no image of that name below "
                "the manifest's folder. Correct the path (it is absolute, or relative to the "
                "manifest), or pass --skip-unreadable."
            )
        return found[0] if found else str(path)

    @cached_property
    def _images(self) -> dict[str, list[str]]:
        images = defaultdict(list)
        for image in Walk().images(self.file.parent):
            path = Path(image).relative_to(self.file.parent)
            for key in set(map(key_of, (path.name, path.stem, path.with_suffix("").as_posix()))):
                images[key].append(image)
        return images


def _split_by_folders(annotations: Sequence[Annotation], paths: Sequence[str]) -> None:
    """Folders such as `train` and `test` may keep patients apart that nothing else shows."""
    names = [path.split("/")[:-1] for path in paths]
    known = {name: split_in(name) for name in set().union(*names)}
    # A class may well be called "valid", and a folder above all the images "dev".
    known |= dict.fromkeys(set(known).intersection(*names))
    splits = [
        next((split for n in reversed(folders) if n != each.label and (split := known[n])), "")
        for each, folders in zip(annotations, names, strict=True)
    ]
    if "train" in splits and len(set(splits) - {""}) > 1:
        for annotation, split in zip(annotations, splits, strict=True):
            annotation.split = split


def _is_example(path: Path) -> bool:
    """A folder is one if it holds a series of slices."""
    try:
        return path.is_file() or (path.is_dir() and not all(map(claimed_by, Walk().look(path)[1])))
    except OSError:  # a name too long to be one
        return False
