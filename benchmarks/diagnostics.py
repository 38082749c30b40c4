"""What diagnostics add to training, and what the report costs, on the demo.

    python benchmarks/diagnostics.py [--backbone tiny] [--rounds 30] [--workers 1]

Run it on an otherwise idle machine. Each training is a process of its own, so that it pays for
every import. "within" times the diagnostics inside their run, which is steadier than the
difference between two runs.
"""

import argparse
import multiprocessing
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any


def timed_training(out: Path, settings: dict[str, Any]) -> Counter[str]:
    """Seconds in all, in diagnostics and in the report."""
    from unskew.analysis.diagnostics import Diagnostics
    from unskew.workflows import train as training

    seconds: Counter[str] = Counter()

    def clock(owner: Any, name: str, account: str) -> None:
        function = getattr(owner, name)

        def timed(*arguments: Any, **keywords: Any) -> Any:
            began = time.perf_counter()
            result = function(*arguments, **keywords)
            seconds[account] += time.perf_counter() - began
            return result

        setattr(owner, name, timed)

    clock(Diagnostics, "watch", "diagnostics")
    clock(Diagnostics, "store", "diagnostics")
    clock(training, "carry_on", "all")
    clock(training, "leave_report", "report")
    training.train("demo", out=out, **settings)
    return seconds


def in_new_process(out: Path, **settings: Any) -> Counter[str]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(timed_training, out, settings).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--methods", nargs="+", default=["fedavg", "dfl-alternating"])
    parser.add_argument("--backbone")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--workers", type=int)
    arguments = vars(parser.parse_args())
    methods = arguments.pop("methods")
    settings = {key: value for key, value in arguments.items() if value is not None}

    print("method   without s   with s    added   within   report s   report MB")
    for method in methods:
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder)
            plain = in_new_process(root / "off", method=method, diagnostics=False, **settings)
            full = in_new_process(root / "on", method=method, **settings)
            size = (root / "on" / "report.html").stat().st_size / 1e6
        added = full["all"] / plain["all"] - 1
        within = full["diagnostics"] / (full["all"] - full["diagnostics"])
        print(
            f"{method:8} {plain['all']:9.1f} {full['all']:8.1f} {added:8.1%} {within:8.1%} "
            f"{full['report']:10.1f} {size:11.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
