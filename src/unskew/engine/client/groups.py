"""The clients that take a step together: one alone, or several stacked into one computation.

Both kinds offer the same few operations, so that there is one training loop.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from unskew.engine.client.stacked_norm import FoldedBatchNorm
from unskew.tensors import Tensors, prefixed, weights_of


class ReusedModel:
    """The one network that a process keeps, and reloads for each client."""

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self.state = network.state_dict()
        self.trainable = {name: w for name, w in network.named_parameters() if w.requires_grad}

    def load(self, weights: Tensors) -> nn.Module:
        for name, target in self.state.items():
            target.copy_(weights[name])
        return self.network


class SingleClient:
    def __init__(self, reused: ReusedModel, weights: Tensors) -> None:
        self.network = reused.load(weights)
        self.trainable: dict[str, Tensor] = dict(reused.trainable)

    def join(self, values: Sequence[Tensor], memory_dim: int = 0) -> Tensor:
        return values[0]

    def split(self, value: Tensor) -> Sequence[Tensor]:
        return [value]

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self.network, *arguments)

    def weights(self) -> list[Tensors]:
        return [weights_of(self.network)]


class StackedClients:
    """Every tensor gains a leading dimension of clients, over which functions are vectorised."""

    def __init__(self, reused: ReusedModel, members: Sequence[Tensors]) -> None:
        self.network = reused.network
        self.size = len(members)
        self.state = {
            name: torch.stack([member[name] for member in members]).to(like)
            for name, like in reused.state.items()
        }
        self.trainable = {name: self.state[name] for name in reused.trainable}
        self._caller = _Caller(self.network)
        self._caller_state = prefixed(self.state, "network.")

    def join(self, values: Sequence[Tensor], memory_dim: int = 0) -> Tensor:
        """`memory_dim` is where the clients lie in memory. Beside the channels is twice as fast,
        because stacked convolutions run as one grouped convolution, channels-last.
        """
        return torch.stack(list(values), memory_dim).movedim(memory_dim, 0)

    def split(self, value: Tensor) -> Sequence[Tensor]:
        return value.unbind()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        def for_one(state: Tensors, *arguments: Any) -> Any:
            with FoldedBatchNorm():
                return functional_call(self._caller, state, (function, *arguments))

        return vmap(for_one)(self._caller_state, *arguments)

    def weights(self) -> list[Tensors]:
        state = {name: value.detach().cpu() for name, value in self.state.items()}
        return [{name: v[k].clone() for name, v in state.items()} for k in range(self.size)]


ClientGroup = SingleClient | StackedClients


class _Caller(nn.Module):
    """Lets `functional_call` swap the weights for any function of the network."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self.network, *arguments)
