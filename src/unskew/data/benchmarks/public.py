"""Public data sets of real sites. Each is laid out once as files, and then read like a user's."""

import bz2
import csv
import io
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

from unskew.data.benchmarks.domains import DOMAINS, domains_manifest
from unskew.data.benchmarks.mnist import read_idx
from unskew.data.benchmarks.published_files import PublicFile, data_folder
from unskew.errors import InputError
from unskew.progress import log
from unskew.text import suggest

PREFIX = "public:"
DOWNLOADS = "downloads"
PACS_CLASSES = ("dog", "elephant", "giraffe", "guitar", "horse", "house", "person")
PACS_SIZE, HAM10000_SIZE = (128, 128), (200, 150)
DIGITS_PER_SITE = 2000

_DATAVERSE = "https://dataverse.harvard.edu/api/access/datafile/"
HAM10000_LABELS = PublicFile(
    DOWNLOADS, f"{_DATAVERSE}4338392?format=original", None, "HAM10000_metadata.csv"
)
HAM10000_IMAGES = [
    PublicFile(DOWNLOADS, f"{_DATAVERSE}{file}", f"md5:{md5}", f"HAM10000_images_part_{part}.zip")
    for part, file, md5 in [
        (1, 3172585, "4639bfa73ab251610530a97c898e6e46"),
        (2, 3172584, "da43d6cc50f6613013be07e8986b384b"),
    ]
]
USPS = PublicFile(
    DOWNLOADS,
    "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/multiclass/usps.bz2",
    "md5:ec16c51db3855ca6c91edd34d0e9b197",
)


def public_source(source: str, data_dir: str | None) -> str:
    """The path that `public:NAME` stands for, which is built unless the data folder has it."""
    if not source.startswith(PREFIX):
        return source
    name = source.removeprefix(PREFIX)
    if name in DOMAINS:
        return str(domains_manifest(name, data_folder(data_dir)))
    if name not in _BUILDERS:
        known = [*_BUILDERS, *DOMAINS]
        raise InputError(f"There is no public data set {name!r}.{suggest(name, known)}")
    folder = data_folder(data_dir) / name
    if not folder.exists():
        log.info("Building %s", folder)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder.parent) as scratch:  # so that none is left half made
            (draft := Path(scratch) / name).mkdir()
            _BUILDERS[name](draft, data_dir)
            draft.rename(folder)
    return str(folder / "manifest.csv" if name == "ham10000" else folder)


def _pacs(folder: Path, data_dir: str | None) -> None:
    for number, row in enumerate(_hub_rows("flwrlabs/pacs", data_dir)):
        place = folder / Path(row["domain"]).name / PACS_CLASSES[row["label"]]
        _shrink(row["image"]["bytes"], PACS_SIZE, place / f"{number}.jpg")


def _ham10000(folder: Path, data_dir: str | None) -> None:
    for file in HAM10000_IMAGES:
        with zipfile.ZipFile(file.locate(data_dir)) as archive:
            for member in archive.namelist():
                if (name := Path(member).name).startswith("ISIC_"):
                    _shrink(archive.read(member), HAM10000_SIZE, folder / "images" / name)
    with HAM10000_LABELS.locate(data_dir).open(encoding="utf-8-sig", newline="") as labels:
        rows = sorted(
            [f"images/{row['image_id']}.jpg", row["dataset"], row["dx"], row["lesion_id"]]
            for row in csv.DictReader(labels)
        )
    with (folder / "manifest.csv").open("w", encoding="utf-8", newline="") as manifest:
        csv.writer(manifest).writerows([["path", "client", "label", "group"], *rows])


def _digits(folder: Path, data_dir: str | None) -> None:
    """MNIST-M's training images come from MNIST's, so the test images stand for MNIST."""
    with bz2.open(USPS.locate(data_dir), "rt") as file:
        usps = np.array(
            [[float(cell.rpartition(":")[2]) for cell in line.split()] for line in file]
        )
    blended = list(_hub_rows("Mike0307/MNIST-M", data_dir))[:DIGITS_PER_SITE]
    sites = {
        "mnist": [
            read_idx(f"t10k-{kind}-ubyte", data_dir) for kind in ("images-idx3", "labels-idx1")
        ],
        "usps": [((usps[:, 1:] + 1) * 127.5).round().reshape(-1, 16, 16), usps[:, 0] - 1],
        "mnist_m": [
            np.stack([np.asarray(_opened(row["image"]["bytes"])) for row in blended]),
            np.array([row["label"] for row in blended]),
        ],
    }
    for site, parts in sites.items():
        x, y = (part[:DIGITS_PER_SITE].astype(np.uint8) for part in parts)
        np.savez_compressed(folder / site, x=x, y=y)


def _hub_rows(repository: str, data_dir: str | None) -> Iterator[dict[str, Any]]:
    """The training rows of a data set on the Hugging Face Hub, or of the user's copy of it."""
    from huggingface_hub import snapshot_download
    from pyarrow.parquet import ParquetFile

    folder, pattern = data_folder(data_dir) / DOWNLOADS / repository, "*train*.parquet"
    reason: object = "it has no such files"
    if not any(folder.rglob(pattern)):
        try:
            snapshot_download(
                repository, repo_type="dataset", allow_patterns=pattern, local_dir=folder
            )
        except Exception as error:  # the hub's client raises many unrelated types
            reason = type(error).__name__
    if not (files := sorted(folder.rglob(pattern))):
        raise InputError(
            f"Cannot download the data set {repository} from the Hugging Face Hub ({reason}). Put "
            f"its training Parquet files in {folder}, or give --data-dir a folder with the data."
        )
    for file in files:
        for batch in ParquetFile(file).iter_batches(256):
            yield from batch.to_pylist()


def _opened(content: bytes) -> Image.Image:
    return Image.open(io.BytesIO(content)).convert("RGB")


def _shrink(content: bytes, size: tuple[int, int], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    _opened(content).resize(size, Image.Resampling.LANCZOS).save(path, quality=95)


_BUILDERS: dict[str, Callable[[Path, str | None], None]] = {
    "pacs": _pacs,
    "ham10000": _ham10000,
    "digits": _digits,
}
