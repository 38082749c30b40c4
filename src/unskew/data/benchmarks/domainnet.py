"""DomainNet: a site per drawing style, with the official train and test lists."""

import gzip
import math
import zlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from unskew.config.data import DataSettings
from unskew.data.benchmarks.published_files import data_folder
from unskew.data.federation import Client, Examples, Federation, Store
from unskew.data.fingerprint import fingerprint
from unskew.data.identities import identities_of
from unskew.data.sources.raw import Annotation, RawDataset
from unskew.data.splits import sample, split_datasets
from unskew.errors import InputError
from unskew.inputs import InputSpec
from unskew.inputs.example import ExampleInfo, digest
from unskew.inputs.images.cache import cached_images
from unskew.inputs.images.decoding import decode_files, refuse_unreadable
from unskew.inputs.images.on_demand import ImagesOnDemand
from unskew.names import warn
from unskew.tasks.classification import index_labels

_URL = "http://csr.bu.edu/ftp/visda/2019/multi-source/"
_DOMAINS = ("clipart", "infograph", "painting", "quickdraw", "real", "sketch")
_TEN_CLASSES = frozenset(
    "bird feather headphones ice_cream teapot tiger whale windmill wine_glass zebra".split()  # noqa: SIM905
)


def load_domainnet(settings: DataSettings, spec: InputSpec) -> Federation:
    for key in ("clients", "skew", "skew_strength", "label_skew"):
        if getattr(settings, key) is not None:
            raise InputError(f"domainnet has one site per domain. Leave out the setting {key}.")
    root = (data_folder(settings.data_dir) / "domainnet").absolute()
    datasets = {name: _list_domain(root, name, settings, spec) for name in _find_domains(root)}
    classes = sorted({each.label for dataset in datasets.values() for each in dataset.annotations})
    identities = {name: identities_of(dataset) for name, dataset in datasets.items()}
    chosen = {
        name: {split: rows.tolist() for split, rows in splits.items()}
        for name, splits in split_datasets(datasets, identities, settings).items()
    }
    if (tests := settings.test_per_client) is not None:
        for name, splits in chosen.items():
            splits["test"] = sample(datasets[name], splits["test"], tests, settings.split_seed)
    count = sum(len(rows) for splits in chosen.values() for rows in splits.values())
    fits_cache = count * math.prod(spec.shape) <= settings.domainnet_cache_gb * 1e9

    clients, identities = {}, {}
    skipped = [name for dataset in datasets.values() for name in dataset.unreadable]
    for number, (name, splits) in enumerate(chosen.items()):
        dataset = datasets[name]
        rows = [row for split_rows in splits.values() for row in split_rows]
        labels, names = (np.array(each, object)[rows] for each in dataset.texts())
        paths = [f"{root}/{each}" for each in names]
        store, infos = _open(f"{root} {name}", paths, spec, fits_cache, settings.skip_unreadable)
        truth, domains = index_labels([*labels], classes, dataset.where), np.full(len(rows), number)
        examples = Examples(spec.input, store, np.arange(len(rows)), truth, names, domains)
        readable = np.array([not info.problem for info in infos], bool)
        skipped += names[~readable].tolist()
        parts = np.repeat(list(splits), [len(split_rows) for split_rows in splits.values()])
        kept = (np.flatnonzero(readable & (parts == split)) for split in splits)
        clients[name] = Client(*map(examples.take, kept))
        if not len(clients[name].train):
            raise InputError(f"{dataset.where} has no training images. Unpack them from {_URL}")
        identities[name] = np.array([dataset.infos[row].digest for row in rows], "S32")

    identity = fingerprint(clients, classes, spec, lambda n, e: identities[n][e.rows].tobytes())
    return Federation(
        clients, tuple(classes), spec, identity, "domainnet", "domain", tuple(skipped)
    )


def _find_domains(root: Path) -> list[str]:
    present = [name for name in _DOMAINS if any(root.glob(f"{name}_*.txt*"))]
    if not present:
        raise InputError(
            f"DomainNet is not in {root}. Download the cleaned version from {_URL} (18 GB) and "
            "put DOMAIN_train.txt, DOMAIN_test.txt and the unpacked DOMAIN folders there, or give "
            "--data-dir a folder that holds domainnet/."
        )
    if absent := [name for name in _DOMAINS if name not in present]:
        warn(f"{root} has no lists for {', '.join(absent)}. These domains are left out.")
    return present


def _list_domain(root: Path, name: str, settings: DataSettings, spec: InputSpec) -> RawDataset:
    """A domain before any image is opened. A file's name and size stand for its content."""
    annotations, infos = [], []
    for split in ("train", "test"):
        for path, label in read_list(root / f"{name}_{split}.txt"):
            if settings.domainnet_classes == 10 and label not in _TEN_CLASSES:
                continue
            annotations.append(Annotation(path, label, split))
            try:
                infos.append(ExampleInfo(digest(f"{path} {(root / path).stat().st_size}".encode())))
            except OSError:
                advice = f"Unpack {name}.zip from {_URL} in {root}."
                infos.append(ExampleInfo(problem=f"{root / path} is missing. {advice}"))
    if not settings.skip_unreadable:
        refuse_unreadable(infos)
    return RawDataset(str(root / name), spec.input, annotations, np.empty(0), infos)


def read_list(path: Path) -> Iterable[tuple[str, str]]:
    """Each line is `DOMAIN/class/file number`."""
    packed = path.with_suffix(".txt.gz")
    try:
        content = gzip.decompress(packed.read_bytes()) if packed.exists() else path.read_bytes()
        files = [line.rsplit(maxsplit=1)[0] for line in content.decode().splitlines() if line]
        return [(file, file.split("/")[1]) for file in files]
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise InputError(
            f"{path} is missing or damaged. Fetch {path.name} from {_URL} and put it there."
        ) from error


def _open(
    owner: str, paths: list[str], spec: InputSpec, fits_cache: bool, skip_unreadable: bool
) -> tuple[Store, list[ExampleInfo]]:
    if fits_cache and paths:
        pixels, infos = cached_images(owner, paths, spec)
        if not skip_unreadable:
            refuse_unreadable(infos)
        return pixels, infos
    infos = [ExampleInfo()] * len(paths)
    if skip_unreadable:  # only decoding tells which they are
        batches = decode_files(paths, replace(spec, shape=(8, 8, 3)))
        infos = [info for _, batch in batches for info in batch]
    return ImagesOnDemand(paths, spec), infos
