"""A frozen trunk run over many inputs, as quickly as the machine allows."""

import copy
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from unskew.data import Examples
from unskew.engine.client.inputs import Hardware, chunks
from unskew.models.normalisation import batch_norms
from unskew.models.pretrained import Standardised

MOST_THREADS = 4
SMALL_BATCH = 16
"""Its feature maps stay in a processor's cache."""

Forward = Callable[[Examples], NDArray[np.float32]]


@contextmanager
def forward_passes(trunk: nn.Module, hardware: Hardware, edition: int) -> Iterator[Forward]:
    """On a CPU, batches side by side are quicker than threads that share each layer.

    Only published models are sure to allow that, and edition 1 keeps the bits that it had.
    """
    trunk, before = trunk.to(hardware.device), torch.get_num_threads()
    is_halved = hardware.precision == "bfloat16"
    is_published = any(isinstance(module, Standardised) for module in trunk.modules())
    is_tuned = is_published and hardware.device.type == "cpu" and edition > 1
    count, own = min(before, MOST_THREADS) if is_tuned else 1, threading.local()

    @cache
    def fused(shape: torch.Size) -> nn.Module | None:
        return _fused(trunk, shape) if is_tuned and batch_norms(trunk) and not is_halved else None

    def start_thread() -> None:
        torch.set_num_threads(before // count)
        # A layer may keep state while it runs, so each thread has its own, over the same weights.
        weights = {id(each): each for each in (*trunk.parameters(), *trunk.buffers())}
        own.trunk = copy.deepcopy(trunk, weights) if count > 1 else trunk

    def forward(examples: Examples) -> NDArray[np.float32]:
        batches = list(chunks(examples, hardware))
        batches = [x for each in batches for x in each.split(SMALL_BATCH)] if is_tuned else batches
        network = fused(batches[0].shape[1:])
        passes = threads.map(torch.no_grad()(lambda x: (network or own.trunk)(x)), batches)
        return torch.cat(list(passes)).float().cpu().numpy()

    try:
        with ThreadPoolExecutor(count, initializer=start_thread) as threads:
            yield forward
    finally:
        torch.set_num_threads(before)


@torch.no_grad()
def _fused(trunk: nn.Module, shape: torch.Size) -> nn.Module | None:
    """With BatchNorm folded in and weights in oneDNN's layout, if that gives the same features.

    TorchScript is deprecated, but its successor needs a C++ compiler on the user's machine.
    """
    x: Tensor = torch.rand(3, *shape, generator=torch.Generator().manual_seed(0))
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        traced = torch.jit.trace(trunk, x[:2], check_trace=False)
        fused: nn.Module = torch.jit.optimize_for_inference(traced)
        if torch.allclose(fused(x), trunk(x), rtol=1e-3, atol=1e-4):
            return fused
    return None
