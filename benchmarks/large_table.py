"""Time and peak memory of `train` on a large CSV table, with its report.

    python benchmarks/large_table.py [--rows 1000000] [--columns 30]

It has five sites. A fifth of its columns hold categories and the rest numbers, and a fifth have
gaps. Memory is sampled over the process and its workers, less mapped files. Linux only.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from multiprocessing import Process
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
from data_scaling import unmapped_bytes
from pyarrow import csv


def write_table(path: Path, rows: int, count: int) -> None:
    rng = np.random.default_rng(0)
    sites, odds, columns = rng.integers(5, size=rows), rng.logistic(size=rows), {}
    for place in range(count):
        values = rng.normal(size=rows)
        odds += values / 4
        cells = (values * 10 + 100 + sites).round(2)
        if place >= 0.8 * count:
            cells = np.array(["none", "low", "mid", "high"])[np.digitize(values, [-1, 0, 1])]
        columns[f"x{place}"] = pa.array(cells, mask=rng.random(rows) < 0.1 * (place % 5 == 0))
    roles = {"client": np.array(list("abcde"))[sites], "label": np.where(odds > 0, "ill", "well")}
    csv.write_csv(pa.table(columns | roles), path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--columns", type=int, default=30)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        table, run = Path(scratch, "table.csv"), Path(scratch, "run")
        writer = Process(target=write_table, args=(table, arguments.rows, arguments.columns))
        writer.start()
        writer.join()
        command = [sys.executable, "-m", "unskew", "train", table, "--out", run]
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        start, peak = time.perf_counter(), 0
        with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                peak = max(peak, unmapped_bytes(process))
                time.sleep(0.2)
        seconds = time.perf_counter() - start
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        resident, cpu = used.ru_maxrss << 10, used.ru_utime + used.ru_stime - before
        auroc = json.loads((run / "results.json").read_text())["auroc"]["own"]
        memory = f"{peak / 1e6:.0f} MB in all, {resident / 1e6:.0f} MB resident in one process"
        print(f"{seconds:.0f} s, {cpu:.0f} s of CPU, {memory}, AUROC {100 * auroc:.1f}")


if __name__ == "__main__":
    main()
