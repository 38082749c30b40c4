"""The sites that take a step together: one alone, or several stacked into one computation.

Both kinds offer the same few operations, so that there is one training loop.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import vmap

from unskew.encoders.networks import call_with
from unskew.engine.client.stacked_norm import FoldedBatchNorm
from unskew.tensors import Tensors, names_of_weights, prefixed, weights_of


class ReusedModel:
    """The one network that a process keeps, and reloads for each site."""

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self.state = network.state_dict()
        self.names = names_of_weights(network)
        self.trainable = {name: w for name, w in network.named_parameters() if w.requires_grad}

    def load(self, weights: Tensors) -> nn.Module:
        for name, target in self.state.items():
            target.copy_(weights[name])
        return self.network


class SingleClient:
    def __init__(self, reused: ReusedModel, weights: Tensors) -> None:
        self.network, self.names = reused.load(weights), reused.names
        self.trainable: dict[str, Tensor] = dict(reused.trainable)

    def join(self, values: Sequence[Tensor], memory_dim: int = 0) -> Tensor:
        return values[0]

    def split(self, value: Tensor) -> Sequence[Tensor]:
        return [value]

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self.network, *arguments)

    def clip_gradients(self, longest: float) -> None:
        nn.utils.clip_grad_norm_(self.trainable.values(), longest)

    def weights(self) -> list[Tensors]:
        return [weights_of(self.network)]


class StackedClients:
    """Every tensor gains a leading dimension of sites, over which functions are vectorised."""

    def __init__(self, reused: ReusedModel, members: Sequence[Tensors]) -> None:
        self.network, self.names = reused.network, reused.names
        self.size = len(members)
        self.state = {
            name: torch.stack([member[name] for member in members]).to(reused.state[name])
            for name in self.names
        }
        self.trainable = {name: self.state[name] for name in reused.trainable}
        self._caller = _Caller(self.network)

    def join(self, values: Sequence[Tensor], memory_dim: int = 0) -> Tensor:
        """`memory_dim` is where the sites lie in memory. Beside the channels is twice as fast,
        because stacked convolutions run as one grouped convolution, channels-last.
        """
        return torch.stack(list(values), memory_dim).movedim(memory_dim, 0)

    def split(self, value: Tensor) -> Sequence[Tensor]:
        return value.unbind()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        def for_one(state: Tensors, *arguments: Any) -> Any:
            weights = prefixed(self._under_all_names(state), "network.")
            with FoldedBatchNorm():
                return call_with(self._caller, weights, function, *arguments)

        return vmap(for_one)(self.state, *arguments)

    def clip_gradients(self, longest: float) -> None:
        """Each site's on its own."""
        gradients = [w.grad for w in self.trainable.values() if w.grad is not None]
        lengths = torch.stack([g.reshape(self.size, -1).norm(dim=1) for g in gradients]).norm(dim=0)
        factors = (longest / (lengths + 1e-6)).clamp(max=1)
        for gradient in gradients:
            gradient.movedim(0, -1).mul_(factors)

    def weights(self) -> list[Tensors]:
        state = self._under_all_names({n: value.detach().cpu() for n, value in self.state.items()})
        return [{name: v[k].clone() for name, v in state.items()} for k in range(self.size)]

    def _under_all_names(self, state: Tensors) -> Tensors:
        return {alias: value for name, value in state.items() for alias in self.names[name]}


ClientGroup = SingleClient | StackedClients


class _Caller(nn.Module):
    """Lets `call_with` swap the weights for any function of the network."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self.network, *arguments)
