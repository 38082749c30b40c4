"""A method's pass over a client's training examples, without gradients."""

import torch
from torch import Tensor, nn

from unskew.data import Examples
from unskew.engine.client.balance import ClassBalance
from unskew.engine.client.inputs import Hardware, chunks
from unskew.methods.exchange import Measure
from unskew.methods.phase import Batch
from unskew.tensors import Tensors, sections_in


@torch.no_grad()
def measure(
    function: Measure,
    model: nn.Module,
    examples: Examples,
    balance: ClassBalance,
    message: Tensors,
    private: Tensors,
    hardware: Hardware,
) -> Tensors:
    """The sum of what `function` gives for each batch."""
    labels = hardware.place(examples.labels)
    weights, offsets = hardware.place(balance.weights), hardware.place(balance.offsets)
    message, private = hardware.place_all(message), hardware.place_all(sections_in(private))
    totals: dict[str, Tensor | int] = {}
    for x in chunks(examples, hardware):
        y, labels = labels[: len(x)].clone(), labels[len(x) :]
        batch = Batch(x, y, weights, message, {}, x.new_empty(len(x), 0), private, offsets)
        for name, value in function(model, batch).items():
            totals[name] = totals.get(name, 0) + value
    return {name: torch.as_tensor(total).cpu() for name, total in totals.items()}
