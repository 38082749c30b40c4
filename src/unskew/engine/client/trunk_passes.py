"""A frozen trunk run over many inputs, as quickly as the machine allows."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from unskew.data import Examples
from unskew.encoders.folding import quickened, sharing_weights
from unskew.encoders.pretrained import Standardised
from unskew.engine.client.inputs import Hardware, chunks

MOST_THREADS = 4
SMALL_BATCH = 16
"""Its feature maps stay in a processor's cache."""

Forward = Callable[[Examples], NDArray[np.float32]]


@contextmanager
def forward_passes(trunk: nn.Module, hardware: Hardware) -> Iterator[Forward]:
    """On a CPU, batches side by side are quicker than threads that share each layer.

    Only published models are sure to allow that.
    """
    trunk, before = trunk.to(hardware.device), torch.get_num_threads()
    is_halved = hardware.precision == "bfloat16"
    is_published = any(isinstance(module, Standardised) for module in trunk.modules())
    is_tuned = is_published and hardware.device.type == "cpu"
    count = min(before, MOST_THREADS) if is_tuned else 1

    @cache
    def network_for(shape: torch.Size) -> nn.Module:
        return quickened(trunk, shape) if is_tuned and not is_halved else trunk

    @cache
    def own_copy(network: nn.Module, thread: int) -> nn.Module:
        """A layer may keep state while it runs."""
        return sharing_weights(network) if count > 1 else network

    def forward(examples: Examples) -> NDArray[np.float32]:
        batches = list(chunks(examples, hardware))
        if is_tuned:
            batches = [_filled(x) for x in torch.cat(batches).split(SMALL_BATCH)]
        network = network_for(batches[0].shape[1:])
        run = torch.no_grad()(lambda x: own_copy(network, threading.get_ident())(x))
        return torch.cat(list(threads.map(run, batches)))[: len(examples)].float().cpu().numpy()

    try:
        with ThreadPoolExecutor(
            count, initializer=lambda: torch.set_num_threads(before // count)
        ) as threads:
            yield forward
    finally:
        torch.set_num_threads(before)


def _filled(x: Tensor) -> Tensor:
    """Kernels round by the batch's size, and a feature must not depend on what else was cached."""
    return x if len(x) == SMALL_BATCH else torch.cat([x, x[[0] * (SMALL_BATCH - len(x))]])
