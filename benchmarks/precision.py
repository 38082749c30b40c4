"""What bfloat16 features cost a preset, and whether sites with other processors can be summed.

    python benchmarks/precision.py SOURCE [--preset quick] [--splits 5]

It gives the features' relative distance from float32, and test balanced accuracy with them:

    float32, bfloat16   every site has that precision
    mixed               every second site has bfloat16
    exported            sites train on bfloat16 and predict on float32, as an exported model does

Another processor is imitated by holding PyTorch to AVX2. Run it on one that has bfloat16.
"""

import argparse
import multiprocessing
import os
import tempfile
import warnings
from dataclasses import replace

import numpy as np
import torch
from quick import AVX2

import unskew
from unskew.data import Federation
from unskew.engine.client.features import embed
from unskew.engine.client.inputs import Hardware
from unskew.engine.client.trunk_passes import forward_passes
from unskew.workflows.choose_settings import choose_settings
from unskew.workflows.preparation import load_data

CPU = torch.device("cpu")
SAMPLE = 128


def load(source: str, preset: str, seed: int) -> tuple[Federation, torch.nn.Module]:
    run_config = choose_settings({"preset": preset, "split_seed": seed})
    data = load_data(source, run_config.settings)
    return data, run_config.build(data.spec, len(data.classes), load_weights=True).embedder


def sample_features(source: str, preset: str, precision: str) -> np.ndarray:
    (data, trunk), hardware = load(source, preset, 0), Hardware(CPU, precision)
    with forward_passes(hardware.in_precision(trunk), hardware, data.spec.edition) as forward:
        parts = [client.train for client in data.clients.values()]
        return np.concatenate([forward(part.take(slice(SAMPLE // len(parts)))) for part in parts])


def distances(source: str, preset: str) -> dict[str, float]:
    exact, halved = (sample_features(source, preset, each) for each in ("float32", "bfloat16"))
    os.environ |= AVX2  # this process has chosen its kernels already
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        older = pool.apply(sample_features, (source, preset, "float32"))
    return {
        name: (np.linalg.norm(x - exact, axis=1) / np.linalg.norm(exact, axis=1)).mean()
        for name, x in {"bfloat16": halved, "float32 with AVX2": older}.items()
    }


def scores(source: str, preset: str, seed: int) -> dict[str, list[float]]:
    data, trunk = load(source, preset, seed)
    exact, halved = (embed(data, trunk, Hardware(CPU, each)) for each in ("float32", "bfloat16"))
    names, found = list(data.clients), {}
    for case, clients in {
        "float32": exact.clients,
        "bfloat16": halved.clients,
        "mixed": {n: (halved if k % 2 else exact).clients[n] for k, n in enumerate(names)},
        "exported": {n: replace(halved.clients[n], test=exact.clients[n].test) for n in names},
    }.items():
        with tempfile.TemporaryDirectory() as out:
            features = replace(exact, clients=clients)
            run = unskew.train(features, out=out, preset="quick", diagnostics=False)
            found[case] = [run.results["balanced_accuracy"][kind] for kind in ("own", "shared")]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source")
    parser.add_argument("--preset", default="quick")
    parser.add_argument("--splits", type=int, default=5)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", unskew.UnskewWarning)
    splits = [scores(arguments.source, arguments.preset, seed) for seed in range(arguments.splits)]
    for case in splits[0]:
        own, shared = 100 * np.mean([each[case] for each in splits], axis=0)
        print(f"{case}: own {own:.2f}, shared {shared:.2f}")
    for name, distance in distances(arguments.source, arguments.preset).items():
        print(f"{name}: distance {distance:.1e}")


if __name__ == "__main__":
    main()
