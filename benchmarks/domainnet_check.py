"""Checks the DomainNet protocol on the official lists, without the 18 GB of images.

    python benchmarks/domainnet_check.py FOLDER_OF_LISTS

Every listed path gets a generated image, and each block trains for one round from random weights.
The images are noise, so no accuracy is shown.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import unskew
from unskew.data.benchmarks.domainnet import read_list
from unskew.research.protocol import read_protocol

SHORT = {
    "rounds": 1,
    "local_steps": 2,
    "image_size": 64,
    "examples_per_client": 40,
    "test_per_client": 40,
    "pretrained": False,
    "seeds": 1,
    "methods": ["dfl-paper"],
}


def generate(lists: Path, root: Path) -> int:
    """Fill in the domains that have both lists. A class's files are links to one image."""
    rng, count = np.random.default_rng(0), 0
    first_of: dict[Path, Path] = {}
    root.mkdir()
    for train in lists.glob("*_train.txt*"):
        for listing in (train, train.with_name(train.name.replace("_train", "_test"))):
            shutil.copy(listing, root)
            for name, _ in read_list(root / listing.name.removesuffix(".gz")):
                path = root / name
                if path.parent in first_of:
                    path.hardlink_to(first_of[path.parent])
                else:
                    path.parent.mkdir(parents=True)
                    pixels = rng.integers(256, size=(*rng.integers(40, 120, 2), 3), dtype=np.uint8)
                    Image.fromarray(pixels).convert(rng.choice(["RGB", "L"])).save(path)
                    first_of[path.parent] = path
                count += 1
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lists", type=Path)
    lists = parser.parse_args().lists
    with tempfile.TemporaryDirectory() as work:
        print(f"Generated {generate(lists, Path(work, 'domainnet')):,} files.")
        for block in read_protocol("domainnet").benchmarks:
            began = time.monotonic()
            done = unskew.reproduce(
                "domainnet",
                out=Path(work, "runs"),
                only=block,
                data_dir=work,
                domainnet_cache_gb=0,  # so that images are decoded while training
                **SHORT,
            )
            comparison = done.comparisons[block]
            run = unskew.load(comparison.path / comparison.summary["runs"][0]["run"])
            print(
                f"{block}: {len(run.clients)} domains, {len(run.classes)} classes, "
                f"{run.results['steps']} steps, {time.monotonic() - began:.0f} s"
            )


if __name__ == "__main__":
    main()
