"""Time and peak memory of one training round, or of a preset, on a folder of images, at two sizes.

    python benchmarks/data_scaling.py [--images 10000 100000] [--image-size 32] [--preset quick]

Each size runs in a new process with an empty cache, so decoding is included. Memory is sampled
over that process and its workers. It leaves out mapped files (the cache and shared libraries),
which the system can drop at any time. Linux only.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

CLIENTS, CLASSES = 5, 10
TRAIN = """
import sys, unskew
source, out, size, preset = sys.argv[1:]
network = {"preset": preset} if preset else {"rounds": 1, "backbone": "tiny"}
unskew.train(source, out=out, image_size=int(size), **network)
"""


def write_images(folder: Path, count: int) -> None:
    """Distinct 64 px JPEG files, with a tint per client and a bright band per class."""
    random = np.random.default_rng(0)
    for number in range(count):
        client, label = number % CLIENTS, number // CLIENTS % CLASSES
        pixels = random.integers(0, 80, (64, 64, 3), np.uint8)
        pixels[..., client % 3] += 15 * client
        pixels[6 * label : 6 * label + 6] += 100
        path = folder / f"client-{client}" / f"class-{label}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


def unmapped_bytes(process: psutil.Process) -> int:
    """Memory that no file backs. Pages that forked workers share are counted once."""
    try:
        members = [process, *process.children(recursive=True)]
        lines = "".join(Path(f"/proc/{p.pid}/smaps_rollup").read_text() for p in members)
    except (psutil.Error, OSError):  # one has just ended
        return 0
    fields = [line.split() for line in lines.splitlines()]
    if any(field[0] == "Pss_Anon:" for field in fields):
        return sum(int(f[1]) << 10 for f in fields if f[0] in ("Pss_Anon:", "Pss_Shmem:"))
    return sum(int(field[1]) << 10 for field in fields if field[0] == "Anonymous:")


def measure(count: int, image_size: int, preset: str) -> tuple[float, int, int]:
    """Seconds, peak bytes of memory, and bytes of cache."""
    with tempfile.TemporaryDirectory() as scratch:
        images, run, cache = (Path(scratch, name) for name in ("images", "run", "cache"))
        write_images(images, count)
        command = [sys.executable, "-c", TRAIN, str(images), str(run), str(image_size), preset]
        start, peak = time.perf_counter(), 0
        with psutil.Popen(command, env=os.environ | {"UNSKEW_CACHE": str(cache)}) as process:
            while process.poll() is None:
                peak = max(peak, unmapped_bytes(process))
                time.sleep(0.1)
        seconds = time.perf_counter() - start
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        return seconds, peak, sum(f.stat().st_size for f in cache.rglob("*") if f.is_file())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--image-size", type=int, default=32)
    parser.add_argument("--preset", default="")
    arguments = parser.parse_args()
    print("images,seconds,times_the_first,peak_memory_mb,cache_mb")
    first = None
    for count in arguments.images:
        seconds, memory, cache = measure(count, arguments.image_size, arguments.preset)
        first = first or seconds
        row = f"{count},{seconds:.1f},{seconds / first:.2f},{memory / 1e6:.0f},{cache / 1e6:.0f}"
        print(row, flush=True)


if __name__ == "__main__":
    main()
