"""What a source holds, and how skewed it is, before any training."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from unskew.analysis import probes
from unskew.analysis.columns import describe_columns, differences
from unskew.analysis.drafting import draft_dictionary
from unskew.config.data import DataSettings
from unskew.config.dictionary import as_text
from unskew.data import Examples, Federation, Source, appearance
from unskew.data.load import survey
from unskew.data.masks import or_segmentation
from unskew.data.sources.raw import Naming, RawDataset
from unskew.errors import InputError, explaining_failures
from unskew.metrics import Array
from unskew.runs.storage import write_json
from unskew.tasks import TASKS

_PROBE_EXAMPLES_PER_CLIENT = 200
_PROBE_EXAMPLES = 4000
_FEWEST_EXAMPLES = 6


@explaining_failures()
@or_segmentation
def inspect(
    source: Source, *, write_schema: str | os.PathLike[str] | None = None, **data_settings: Any
) -> dict[str, Any]:
    """Describe a source in plain values, ready for JSON. Unreadable files are listed, not fatal.

    Args:
        source: The data, as `train` takes it.
        write_schema: A new JSON file, in which to draft a table's `dictionary`.
        **data_settings: Settings that decide how it is read and split, such as `image_size`.

    Returns:
        What `unskew inspect --json` prints, including the counts of the `clients` and the
        `classes`, the `duplicates`, the `unreadable` files, the `skew`, any `unused_columns`,
        the `differences` between the sites' `columns`, what each site is `grouped_by`, and the
        `doubts` that `train` would refuse the data for.

    Examples:
        >>> inspect("demo", skew="background")["skew"]["appearance"]["level"]
        'strong'
    """
    try:
        settings = DataSettings(**data_settings | {"skip_unreadable": True})
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"The data setting {first['loc'][0]}: {first['msg']}.") from None
    federation, datasets, doubts = survey(
        source,
        _unscaled(settings) if write_schema else settings,
        joins_columns=not TASKS[settings.task].has_masks,
    )

    if write_schema:
        draft = draft_dictionary(federation, datasets, Naming.of(settings))
        if os.path.lexists(write_schema):
            raise InputError(f"{write_schema} already exists. Choose another name, or delete it.")
        write_json(Path(write_schema), draft)
    clients = {
        name: _describe_client(federation, name, datasets.get(name)) for name in federation.clients
    }
    problems = {e.name: f.problem for h in datasets.values() for e, f in h.described() if f.problem}
    columns = describe_columns(datasets)
    unused = dict.fromkeys(name for each in datasets.values() for name in each.unused)
    found = {name for each in datasets.values() for name in (each.grouped_by, each.suspect)}
    named = (c.name for each in datasets.values() for c in each.clues if c.kind == "column")
    return {
        "task": settings.task,
        "unused_columns": list(unused),
        "group_like_columns": sorted(found.intersection(named)),
        "grouped_by": {name: each.grouped_by for name, each in datasets.items() if each.grouped_by},
        "doubts": list(doubts),
        "columns": columns,
        "differences": list(differences(columns)),
        "benchmark": federation.benchmark,
        "attribute": federation.attribute,
        "input": federation.spec.kind,
        "input_shape": list(federation.spec.shape),
        "per_group": federation.spec.per_group,
        "fingerprint": federation.fingerprint,
        "examples": sum(client["examples"] for client in clients.values()),
        "classes": {
            name: sum(client["classes"][name] for client in clients.values())
            for name in federation.classes
        },
        "clients": clients,
        "duplicates": _find_duplicates(datasets),
        "unreadable": [
            {"name": name, "problem": problems.get(name, "It is missing or damaged.")}
            for name in federation.skipped
        ],
        "skew": measure_skew(federation),
    }


def measure_skew(federation: Federation) -> dict[str, Any]:
    """How far the sites' training data differs in labels and in appearance.

    Each part has a `score` from 0 (alike) to 1 (nothing in common) and a `level` in words. A part
    is None where there are too few sites or examples to measure it.
    """
    train = {name: client.train for name, client in federation.clients.items()}
    return {"labels": _label_skew(train, federation), "appearance": _appearance_skew(train)}


def _describe_client(
    federation: Federation, name: str, dataset: RawDataset | None
) -> dict[str, Any]:
    splits = federation.clients[name].splits()
    counts = np.sum([_class_counts(each, federation) for each in splits.values()], 0).tolist()
    infos = [dataset.infos[row] for row in dataset.readable] if dataset else []
    return {
        "examples": sum(map(len, splits.values())),
        **{split: len(examples) for split, examples in splits.items()},
        "classes": dict(zip(federation.classes, counts, strict=True)),
        "sizes": dict(Counter(info.size for info in infos).most_common()),
        "modes": dict(Counter(info.mode for info in infos).most_common()),
    }


def _class_counts(examples: Examples, federation: Federation) -> Array:
    if TASKS[federation.spec.task].is_multi_label:
        return np.asarray(examples.truth.sum(0), np.int64)
    return np.bincount(examples.labels, minlength=len(federation.classes))


def _find_duplicates(datasets: Mapping[str, RawDataset]) -> list[dict[str, list[str]]]:
    copies = defaultdict(list)
    for client, dataset in datasets.items():
        for annotation, infos in dataset.described():
            if not infos.problem:
                copies[infos.picture or infos.digest].append((client, annotation))
    return [
        {
            "names": [annotation.name for _, annotation in same],
            "clients": sorted({client for client, _ in same}),
            "labels": sorted({annotation.label for _, annotation in same}),
        }
        for same in copies.values()
        if len(same) > 1
    ]


def _label_skew(train: Mapping[str, Examples], federation: Federation) -> dict[str, Any] | None:
    """Total variation distance from a site's class shares to the mean of the others'."""
    if len(train) < 2:
        return None
    counts = np.array([_class_counts(each, federation) for each in train.values()])
    if not TASKS[federation.spec.task].has_classes:  # its quarters stand in for classes
        values = [each.truth[:, 0] for each in train.values()]
        cuts = np.quantile(np.concatenate(values), [0.25, 0.5, 0.75])
        counts = np.array([np.bincount(cuts.searchsorted(each), minlength=4) for each in values])
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    others = (shares.sum(axis=0) - shares) / (len(train) - 1)
    distances = np.abs(shares - others).sum(axis=1) / 2
    return _scored(distances.mean(), train, distances)


def _appearance_skew(train: Mapping[str, Examples]) -> dict[str, Any] | None:
    """Cross-validated balanced accuracy of a linear probe that tells the site from an input."""
    train = {name: each for name, each in train.items() if len(each) >= _FEWEST_EXAMPLES}
    if len(train) < 2:
        return None
    random = np.random.default_rng(0)
    each = min(_PROBE_EXAMPLES_PER_CLIENT, max(_FEWEST_EXAMPLES, _PROBE_EXAMPLES // len(train)))
    samples = [site.take(random.permutation(len(site))[:each]) for site in train.values()]
    features = np.concatenate([appearance(sample) for sample in samples])
    labels = np.concatenate([sample.labels for sample in samples])
    owners = np.repeat(np.arange(len(samples)), [len(sample) for sample in samples])
    for label in np.unique(labels):  # or the probe would tell sites by their classes
        features[labels == label] -= features[labels == label].mean(axis=0)
    # A trace of noise keeps the covariance regular when a feature is constant within sites.
    features = features / (features.std(axis=0) + 1e-9) + random.normal(0, 1e-3, features.shape)

    chance = 1 / len(train)
    recalls = probes.recalls(features, owners)
    score = max(0, (recalls.mean() - chance) / (1 - chance))
    return _scored(score, train, recalls, probe_accuracy=float(recalls.mean()), chance=chance)


def _scored(score: float, sites: Iterable[str], each: Array, **more: float) -> dict[str, Any]:
    level = "low" if score < 0.15 else "moderate" if score < 0.5 else "strong"
    by_site = dict(zip(sites, each.tolist(), strict=True))
    return {"score": float(score), "level": level, **more, "clients": by_site}


def _unscaled(settings: DataSettings) -> DataSettings:
    """A new draft takes its quantiles from the data, and not from an earlier one."""
    if not settings.dictionary:
        return settings
    stated = json.loads(settings.dictionary)
    stated["fields"] = [field | {"quantiles": []} for field in stated["fields"]]
    return settings.model_copy(update={"dictionary": as_text(stated)})
