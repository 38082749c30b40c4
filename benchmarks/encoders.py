"""Balanced accuracy of the closed form on each encoder's features, to choose the presets by.

    python benchmarks/encoders.py SOURCE [--only NAME ...] [--examples 1000] [--device cuda]

The test split is set aside and never scored. The rest is dealt into four folds by group.

    own        each site's own model, as a mean over sites
    stranger   each site under the shared model of the others
"""

import argparse
import warnings
from dataclasses import replace
from functools import partial, reduce
from operator import add

import numpy as np
import torch

import unskew
from unskew.data import concatenate, group_numbers
from unskew.engine.client.features import embed
from unskew.engine.client.inputs import Hardware
from unskew.heads.discriminants import Discriminants
from unskew.heads.moments import Totals
from unskew.heads.stacking import LocalData, deal
from unskew.metrics import score
from unskew.tasks import TASKS
from unskew.workflows.choose_settings import choose_settings
from unskew.workflows.preparation import load_data, prepare

FOLDS = 4
RESNET, DINO = "resnet18.tv_in1k", "hf:facebook/dinov2-small"
ENCODERS = {
    "resnet18-means": (RESNET, (3, 4), False, 128),
    "resnet18": (RESNET, (2, 3, 4), True, 128),
    "resnet18-a1": ("resnet18.a1_in1k", (2, 3, 4), True, 128),
    "mobilenetv3": ("mobilenetv3_large_100.ra_in1k", (2, 3, 4), True, 128),
    "efficientnet-b0": ("efficientnet_b0.ra_in1k", (2, 3, 4), True, 128),
    "convnext-atto": ("convnext_atto.d2_in1k", (1, 2, 3), True, 128),
    "dinov2-means": (DINO, (6, 9), False, 168),
    "dinov2": (DINO, (6, 9), True, 168),
}


def features(source: str, encoder: str, most: int, device: str) -> list[tuple[torch.Tensor, ...]]:
    """Each site's features, labels and groups, less its test split."""
    names = ("backbone", "layers", "deviations", "image_size")
    values = dict(zip(names, ENCODERS[encoder], strict=True))
    config = choose_settings(values | {"device": device, "feature_precision": "bfloat16"})
    data = load_data(source, config.with_settings(examples_per_client=most).settings)
    untested = {name: replace(c, test=c.test.take(slice(0))) for name, c in data.clients.items()}
    config = prepare(config, data)
    trunk = config.build(data.spec, len(data.classes), load_weights=True).embedder
    data = embed(replace(data, clients=untested), trunk, Hardware.for_trunk(config.settings))
    sites = [concatenate([site.train, site.validation]) for site in data.clients.values()]
    return [tuple(map(torch.tensor, (s.inputs(), s.labels, group_numbers(s)))) for s in sites]


def cross_validated(sites: list[tuple[torch.Tensor, ...]]) -> tuple[float, float]:
    classes = max(int(y.max()) for _, y, _ in sites) + 1
    solver = Discriminants(TASKS["classification"], classes, is_balanced=True)
    folds = [deal(y, groups, FOLDS) for _, y, groups in sites]
    logits = [torch.zeros(2, len(y), classes).double() for _, y, _ in sites]
    for fold in range(FOLDS):
        kept = [[part[f != fold] for part in site] for site, f in zip(sites, folds, strict=True)]
        fits = [
            solver.personalise(LocalData(partial(_rows, x), y, None, g, torch.ones(0)))
            for x, y, g in kept
        ]
        sent = [fit.moments.contribution() for fit in fits]
        total = {name: reduce(add, (each[name].double() for each in sent)) for name in sent[0]}
        for (x, _, _), f, fit, own, found in zip(sites, folds, fits, sent, logits, strict=True):
            others = Totals.of_others(total, own)
            heads = torch.stack([fit.head(others), solver.solve(others)])
            found[:, f == fold] = x[f == fold].double() @ heads[..., :-1].mT + heads[:, None, :, -1]
    scores = [
        [score("balanced_accuracy", each.numpy(), y.numpy()) for each in found]
        for found, (_, y, _) in zip(logits, sites, strict=True)
    ]
    return tuple(100 * np.mean(scores, 0))


def _rows(x: torch.Tensor, rows: torch.Tensor) -> list[torch.Tensor]:
    return [x[rows]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source")
    parser.add_argument("--only", nargs="+", choices=ENCODERS, default=list(ENCODERS))
    parser.add_argument("--examples", type=int, default=1000, help="the most that a site keeps")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", unskew.UnskewWarning)
    print("encoder,features,own,stranger")
    for encoder in arguments.only:
        sites = features(arguments.source, encoder, arguments.examples, arguments.device)
        own, stranger = cross_validated(sites)
        print(f"{encoder},{sites[0][0].shape[1]},{own:.2f},{stranger:.2f}", flush=True)


if __name__ == "__main__":
    main()
