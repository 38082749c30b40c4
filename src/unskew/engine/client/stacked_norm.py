"""BatchNorm for stacked sites as one call, with the sites folded into the channels.

PyTorch's own rule applies the weight and the bias in separate passes, which for a small network
cost more than its convolutions.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class FoldedBatchNorm(TorchFunctionMode):
    """Enter this inside `vmap`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not F.batch_norm:
            return func(*args, **(kwargs or {}))
        rest = ("weight", "bias", "training", "momentum", "eps")
        return _Folded.apply(*args, *(kwargs[name] for name in rest))


class _Folded(torch.autograd.Function):
    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        raise RuntimeError("a BatchNorm layer ran on tensors that belong to no site")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing to save: autograd records the plain operations in `vmap` below."""

    @staticmethod
    def vmap(info: Any, dims: Any, x: Tensor, *arguments: Any) -> tuple[Tensor, int]:
        per_channel, options = arguments[:4], arguments[4:]
        x = x.movedim(dims[0], 1)
        # A view, so that the running statistics are updated in place.
        folded: list[Any] = [None if value is None else value.view(-1) for value in per_channel]
        return F.batch_norm(x.flatten(1, 2), *folded, *options).unflatten(1, x.shape[1:3]), 1
