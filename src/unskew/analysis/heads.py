"""Where a network turns features into logits, found by watching it predict."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from unskew.encoders.networks import TwoBranch

NO_HEAD = (
    "Its logits do not come from one layer, or from one call of a module named head, so there is "
    "no single set of features to probe."
)


@dataclass(frozen=True)
class Call:
    """One call of a module that maps a vector per example to another."""

    features: Tensor
    output: Tensor


def trace(
    network: nn.Module, modules: Iterable[nn.Module], x: Tensor
) -> tuple[Tensor, dict[nn.Module, list[Call]]]:
    """The logits, and the calls of `modules`, with inner modules before those around them."""
    calls = defaultdict(list)

    def keep(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        ends = (*inputs, output)
        if len(ends) == 2 and all(_is_vectors(end, len(x)) for end in ends):
            calls[module].append(Call(*ends))

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(keep))
        return network(x), dict(calls)


@torch.no_grad()
def find_heads(network: nn.Module, x: Tensor) -> dict[str, tuple[nn.Module, int]]:
    """For each branch, the module that reads its features, and which of its calls counts.

    A network of one branch has just its "features". One that blends several calls has none.
    """
    logits, calls = trace(network, list(network.modules())[1:], x)
    if isinstance(network, TwoBranch):
        both = {"invariant": network.head, "specific": network.specific.head}
        if all(len(calls.get(head, ())) == 1 for head in both.values()):
            return {branch: (head, 0) for branch, head in both.items()}
    named = {m for name, m in network.named_modules() if name.rpartition(".")[2] == "head"}
    of_heads = [(m, k) for m in calls if m in named for k in range(len(calls[m]))]
    of_layers = [(m, k) for m in calls if isinstance(m, nn.Linear) for k in range(len(calls[m]))]
    final = [(m, k) for m, k in of_heads + of_layers if torch.equal(calls[m][k].output, logits)]
    # Failing that, the logits may be one head's after a correction, such as a temperature.
    alone = [(m, k) for m, k in of_heads if calls[m][k].output.shape == logits.shape]
    found = final or (alone if len(alone) == 1 else [])
    return {"features": found[0]} if found else {}


def _is_vectors(value: Any, count: int) -> bool:
    return isinstance(value, Tensor) and value.ndim == 2 and len(value) == count
