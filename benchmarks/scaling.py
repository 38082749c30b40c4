"""How a round's time and memory depend on the number of clients and on the length of the run.

    python benchmarks/scaling.py

DFL with `tiny`, 10 clients a round, 64 images of 32 px each, no evaluation. Each case runs in a
process of its own. Memory is the proportional set size of that process and its workers, less the
images. Linux only; run it on an otherwise idle machine.
"""

import multiprocessing
import statistics
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil

import unskew
from unskew.config.settings import Settings
from unskew.data import load_federation

IMAGES = 64


def measure(clients: int, rounds: int) -> tuple[list[float], list[float]]:
    """Each round's seconds, and the megabytes at every tenth round."""
    warnings.simplefilter("ignore", unskew.UnskewWarning)
    rng = np.random.default_rng(0)
    labels = np.arange(IMAGES) % 10
    federation = load_federation(
        {
            f"client-{k:04}": (rng.integers(256, size=(IMAGES, 32, 32, 3), dtype=np.uint8), labels)
            for k in range(clients)
        },
        Settings(validation_share=0, test_share=0),
    )
    seconds, megabytes = [], []

    def note(record: dict) -> None:
        seconds.append(record["seconds"])
        if record["round"] % 10 == 0:
            processes = [psutil.Process(), *psutil.Process().children()]
            total = sum(process.memory_full_info().pss for process in processes)
            megabytes.append((total - clients * IMAGES * 32 * 32 * 3) / 1e6)
        if record["round"] == rounds:
            raise StopIteration  # the closing evaluation visits every client, by design

    with tempfile.TemporaryDirectory() as out:
        settings = {"backbone": "tiny", "clients_per_round": 10, "evaluate_every": rounds + 2}
        try:
            unskew.train(
                federation, out=out, rounds=rounds + 2, diagnostics=False, callback=note, **settings
            )
        except StopIteration:
            return seconds, megabytes
    raise AssertionError("the run was to be stopped")


def main() -> None:
    print("clients  median s/round  MB at round 20  at 100  at 200")
    for clients in (100, 1000):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, megabytes = pool.submit(measure, clients, 200).result()
        print(
            f"{clients:7}  {statistics.median(seconds[10:]):14.3f}  "
            f"{megabytes[1]:14.0f}  {megabytes[9]:6.0f}  {megabytes[19]:6.0f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
