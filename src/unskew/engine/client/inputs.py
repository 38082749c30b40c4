"""From stored examples to the tensors that a network takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from unskew.config.settings import Settings
from unskew.data import Examples
from unskew.encoders.bfloat16 import InBfloat16, has_bfloat16, tunes_in_bfloat16
from unskew.errors import InputError
from unskew.inputs import Input
from unskew.inputs.example import Indices
from unskew.tensors import Tensors

CHUNK_VALUES = 800_000
"""Input values per forward pass without gradients: 260 images of 32 px."""


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str = "float32"

    @classmethod
    def choose(cls, device: str, precision: str = "float32") -> "Hardware":
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        chosen = torch.device(device)
        if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
            raise InputError(f"PyTorch finds no device {device!r} here. Use --device cpu.")
        return cls(chosen, precision)

    @classmethod
    def for_training(cls, settings: Settings) -> "Hardware":
        device = cls.choose(settings.device).device
        is_halved = tunes_in_bfloat16(settings, device)
        return cls(device, "bfloat16" if is_halved else settings.precision)

    @classmethod
    def for_trunk(cls, settings: Settings) -> "Hardware":
        """For a frozen backbone. Only that can use Apple's GPU, which has no float64."""
        device = cls.choose(settings.device).device
        if settings.device == "auto" and torch.backends.mps.is_available():
            device = torch.device("mps")
        is_halved = settings.feature_precision == "bfloat16" and has_bfloat16(device)
        return cls(device, "bfloat16" if is_halved else "float32")

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64 if self.precision == "float64" else torch.float32

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.precision == "bfloat16")

    def in_precision(self, trunk: nn.Module) -> nn.Module:
        return InBfloat16(trunk) if self.precision == "bfloat16" else trunk

    @contextmanager
    def deterministic(self) -> Iterator[None]:
        """Resuming promises the same weights, but CUDA's default kernels add in any order.

        PyTorch warns of a layer that has no deterministic kernel.
        """
        if self.device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
            yield
            return
        tunes = torch.backends.cudnn.benchmark
        torch.backends.cudnn.benchmark = False
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            with sdpa_kernel(SDPBackend.MATH):  # under warn_only, the fused ones stay as they are
                yield
        finally:
            torch.use_deterministic_algorithms(False)
            torch.backends.cudnn.benchmark = tunes

    def place(self, values: Tensor | np.ndarray) -> Tensor:
        tensor = torch.as_tensor(values)
        return tensor.to(self.device, self.dtype if tensor.is_floating_point() else tensor.dtype)

    def place_all(self, tensors: Tensors) -> Tensors:
        return {name: self.place(value) for name, value in tensors.items()}

    def network_input(self, examples: Examples, index: Indices | slice = slice(None)) -> Tensor:
        return self.prepared(examples.input, read(examples, index))

    def prepared(self, kind: Input, stored: Tensor) -> Tensor:
        return kind.network_input(stored.to(self.device).to(self.dtype))


def read(examples: Examples, index: Indices | slice = slice(None)) -> Tensor:
    return torch.from_numpy(np.require(examples.inputs(index), requirements=["C", "W"]))


def chunks(examples: Examples, hardware: Hardware, at_least: int = 32) -> Iterator[Tensor]:
    """All the examples in order, in batches of nearly equal size."""
    if not len(examples):
        return
    size = min(1024, max(at_least, CHUNK_VALUES // examples.inputs(slice(1)).size))
    for index in np.array_split(np.arange(len(examples)), -(-len(examples) // size)):
        yield hardware.network_input(examples, index)
