"""A method's pass over a site's training examples, without gradients."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unskew.data import Examples
from unskew.engine.client.balance import ClassBalance
from unskew.engine.client.inputs import Hardware, chunks
from unskew.errors import InputError
from unskew.methods.exchange import Measure
from unskew.methods.method_checks import tensors_from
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
    task: str,
) -> Tensors:
    """The sum of what `function` gives for each batch."""
    labels = hardware.place(examples.labels)
    weights, offsets = hardware.place(balance.weights), hardware.place(balance.offsets)
    message, private = hardware.place_all(message), hardware.place_all(sections_in(private))
    targets = None if examples.targets is None else hardware.place(examples.targets)
    totals: Tensors = {}
    rows = slice(0, 0)
    for x in chunks(examples, hardware) if len(examples) else [_no_inputs(examples, hardware)]:
        rows = slice(rows.stop, rows.stop + len(x))
        y, noise = labels[rows].clone(), x.new_empty(len(x), 0)
        wanted = None if targets is None else targets[rows].clone()
        batch = Batch(x, y, weights, message, {}, noise, private, offsets, wanted, task)
        totals = add_measurement(totals, function(model, batch))
    return {name: total.cpu() for name, total in totals.items()}


def _no_inputs(examples: Examples, hardware: Hardware) -> Tensor:
    """Where the floor hides every example, a measurement still needs its form."""
    return hardware.network_input(examples, np.arange(0))


def add_measurement(totals: Tensors, measured: Any) -> Tensors:
    """Plain numbers and arrays count as tensors, and booleans add up to counts."""
    if isinstance(measured, Mapping):
        measured = {name: torch.as_tensor(value) for name, value in measured.items()}
    for name, value in tensors_from("`measure`", measured).items():
        if name in totals and totals[name].shape != value.shape:
            raise InputError(
                f"The method's `measure` gave {name!r} in two shapes. Its results are added up "
                "over the batches, so sum over a batch's examples."
            )
        totals = totals | {name: totals.get(name, 0) + value}
    return totals
