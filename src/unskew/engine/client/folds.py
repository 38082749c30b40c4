"""The closed form solved again at one site, so that every example there can be scored."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from unskew.config.settings import Settings
from unskew.data import Examples, Federation, concatenate, group_keys, group_numbers
from unskew.engine.client.inputs import Hardware, chunks
from unskew.heads import stacking
from unskew.heads.head import Head
from unskew.heads.stacking import LocalData
from unskew.methods.closed_form import Company
from unskew.metrics import Array

FOLDS = 5
MOST_EXAMPLES = 10_000
MOST_OUTPUTS = 200_000
"""Beyond either, the folds would be slow and the test split is large enough to tell."""

_CPU = Hardware(torch.device("cpu"))


def scorable(federation: Federation, name: str) -> tuple[Examples, Array] | None:
    """All of a site's examples, and which may be scored. None if only its test split may.

    The other sites' sums are not made again, so what they trained on is not scored.
    """
    examples = concatenate(list(federation.clients[name].splits().values()))
    is_cheap = len(examples) <= min(MOST_EXAMPLES, MOST_OUTPUTS / len(federation.classes))
    if name not in federation.split_at_random or not is_cheap:
        return None
    groups = group_numbers(examples)
    own = {key: groups[row] for row, key in _keys(examples)}
    others = (client.train for other, client in federation.clients.items() if other != name)
    trained = {own[key] for each in others for _, key in _keys(each) if key in own}
    is_scored = ~np.isin(groups, list(trained)) & has_company(examples.labels, groups)
    return (examples, is_scored) if len(np.unique(groups[is_scored])) >= FOLDS else None


def has_company(labels: Array, groups: Array, fewest: int = 2) -> Array:
    """Whether each example's class has so many patients. One cannot be trained on and scored."""
    patients: Array = np.bincount(np.unique([labels, groups], axis=1)[0])[labels]
    return patients >= fewest


def fit_to(
    company: Company,
    examples: Examples,
    federation: Federation,
    settings: Settings,
    folds: int = stacking.FOLDS,
) -> stacking.LocalFit:
    """The folds follow the examples' content, so that no order or split moves them."""
    examples = examples.learned(federation.spec)
    given = settings.class_weights if isinstance(settings.class_weights, dict) else {}
    weights = torch.tensor([given.get(name, 1.0) for name in federation.classes])
    return company.head.personalise(
        local_data(examples, torch.from_numpy(group_keys(examples)), weights), folds
    )


def local_data(examples: Examples, groups: Tensor, class_weights: Tensor) -> LocalData:
    """Of examples that are features."""
    return LocalData(
        lambda rows: chunks(examples.take(rows.numpy()), _CPU),
        torch.tensor(examples.labels),
        None if examples.targets is None else torch.tensor(examples.targets),
        groups,
        class_weights,
    )


def head_outputs(head: Head, weights: Tensor, examples: Examples) -> Array:
    """Under one set of weights, or several stacked ones."""
    batches = map(head.expanded, chunks(examples, _CPU))
    none = [torch.zeros(0, weights.shape[-1] - 1)]
    return torch.cat(
        [stacking.applied(weights, x) for x in (batches if len(examples) else none)], -2
    ).numpy()


def _keys(examples: Examples) -> Iterator[tuple[int, str]]:
    """Each row with each key that ties it to its copies and its group."""
    every = () if examples.identities is None else examples.identities
    return ((row, key) for row, keys in enumerate(every) for key in keys)
