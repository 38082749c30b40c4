"""What a few labelled images buy a site that joins a finished run.

    python benchmarks/adaptation.py PACS_FOLDER

Each client is held out in turn from a run on a frozen ResNet-18. It then gets a model from a draw
of its training images, and is scored on its test images.
"""

import argparse
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import unskew
from unskew.config.training import Settings
from unskew.data import Client, Examples, Federation, InputSpec
from unskew.engine.client.features import embed
from unskew.engine.client.inputs import Hardware
from unskew.workflows.preparation import load_data

NETWORK = {"backbone": "resnet18", "freeze": True, "image_size": 128}
QUIET = {"workers": 1, "threads": 1, "diagnostics": False}
PER_CLASS = 10
DRAWS = 3
ROUNDS = 10
ALONE = {"method": "local", "rounds": 10, "local_steps": 30}
"""Three times the steps of adapting: the best of 30, 100 and 300 on validation images."""


def draw(examples: Examples, seed: int) -> Examples:
    order = np.random.default_rng(seed).permutation(len(examples))
    by_class = [order[examples.labels[order] == label] for label in np.unique(examples.labels)]
    return examples.take(np.concatenate([rows[:PER_CLASS] for rows in by_class]))


def measure(data: Federation, name: str, split: str, work: Path) -> dict[str, float]:
    """The mean accuracy of each way to a model for the client `name`."""
    base = unskew.train(data, out=work / "base", hold_out=name, rounds=ROUNDS, **NETWORK, **QUIET)
    scored = data.clients[name].splits()[split]
    features = trunk_features(base, scored)

    def accuracy(run: unskew.Run, client: str | None) -> float:
        with torch.no_grad():
            labels = run.model(client)[1](features).argmax(1).numpy()
        return float(np.mean(labels == scored.labels))

    draws = []
    for seed in range(DRAWS):
        few = draw(data.clients[name].train, seed)
        nothing = few.take(slice(0))
        site = replace(data, clients={name: Client(few, nothing, nothing)})
        out = {"out": work / "site", "overwrite": True, "seed": seed}
        draws.append(
            {
                "unlabelled": accuracy(unskew.adapt(base, few.inputs(), client=name, **out), name),
                "alone": accuracy(unskew.train(site, **ALONE, **NETWORK, **QUIET, **out), name),
                "adapt": accuracy(unskew.adapt(base, site, client=name, **out), name),
            }
        )
    return {"shared": accuracy(base, None)} | mean(draws)


def trunk_features(run: unskew.Run, examples: Examples) -> torch.Tensor:
    """Every model here has the same trunk, whose features training has cached."""
    nothing = examples.take(slice(0))
    alone = Federation({"": Client(examples, nothing, nothing)}, (), InputSpec(()), "")
    embedded = embed(alone, run.model()[0], Hardware.choose("cpu"))
    return torch.from_numpy(embedded.clients[""].train.inputs())


def mean(rows: list[dict[str, float]]) -> dict[str, float]:
    return {key: float(np.mean([row[key] for row in rows])) for key in rows[0]}


def show(name: str, row: dict[str, float]) -> None:
    print(f"{name:14}", *(f"{key} {100 * value:.1f}" for key, value in row.items()), sep="   ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a folder of CLIENT/CLASS/IMAGE")
    parser.add_argument("--split", choices=["test", "validation"], default="test")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", unskew.UnskewWarning)  # training alone has no validation data

    data = load_data(arguments.source, Settings(**NETWORK))
    rows = []
    for name in data.clients:
        with tempfile.TemporaryDirectory() as work:
            rows.append(measure(data, name, arguments.split, Path(work)))
        show(name, rows[-1])
    show("mean", mean(rows))


if __name__ == "__main__":
    main()
