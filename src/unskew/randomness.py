"""All randomness derives from the seed and from what it is for, never from what ran before."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def generator(seed: int, *purpose: int | str) -> np.random.Generator:
    """An independent stream for a purpose such as (round, site name, phase)."""
    digest = hashlib.sha256(json.dumps([seed, *purpose]).encode()).digest()
    return np.random.default_rng(int.from_bytes(digest))


@contextmanager
def seeded_torch(rng: np.random.Generator, device: torch.device | None = None) -> Iterator[None]:
    """Seed PyTorch's global generator, which initialisers and dropout use, then put it back."""
    gpus = [device.index or 0] if device and device.type == "cuda" else []
    seed = int(rng.integers(2**62))
    with torch.random.fork_rng(devices=gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        yield
