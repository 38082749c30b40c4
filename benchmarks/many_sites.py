"""Time and peak memory of dfl-linear with many sites and classes.

    python benchmarks/many_sites.py [--sites 100] [--classes 345] [--examples 1000]

The sites hold generated vectors of 896 features. Linux only.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from data_scaling import unmapped_bytes

FEATURES = 896


def write_sites(folder: Path, sites: int, classes: int, examples: int) -> None:
    rng = np.random.default_rng(0)
    invariant = rng.normal(size=(classes, FEATURES)) / 8
    folder.mkdir()
    for site in range(sites):
        y = rng.integers(classes, size=examples)
        x = invariant[y] + rng.normal(size=FEATURES) / 2 + rng.normal(size=(examples, FEATURES))
        np.savez(folder / f"site-{site}.npz", x=x.astype(np.float32), y=y)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sites", type=int, default=100)
    parser.add_argument("--classes", type=int, default=345)
    parser.add_argument("--examples", type=int, default=1000, help="per site")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data, run = Path(scratch, "data"), Path(scratch, "run")
        write_sites(data, arguments.sites, arguments.classes, arguments.examples)
        command = [sys.executable, "-m", "unskew", "train", data, "--out", run]
        start, peak = time.perf_counter(), 0
        with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                peak = max(peak, unmapped_bytes(process))
                time.sleep(0.2)
        seconds = time.perf_counter() - start
        own = json.loads((run / "results.json").read_text())["balanced_accuracy"]["own"]
        print(f"{seconds:.0f} s, {peak / 1e6:.0f} MB, balanced accuracy {100 * own:.1f}")


if __name__ == "__main__":
    main()
