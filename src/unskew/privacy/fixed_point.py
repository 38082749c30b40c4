"""Tensors as 64-bit integers, whose sum is exact in any order and can be masked."""

import torch
from torch import Tensor

from unskew.errors import InputError
from unskew.tensors import Tensors

PREFIX = "fixed-point/"
WIDE = tuple(2.0**power for power in (36, -12, -60, -108))
"""The units of a value's digits, which keep its precision at any scale from 1e-20 to 1e25."""
NARROW = (2.0**-28,)
"""A quarter of the size, for large tensors whose scale a network sets."""
MOST_WIDE = 2**18


def plain_name(name: str) -> str:
    return name.split("/", 2)[2] if name.startswith(PREFIX) else name


def encode(name: str, value: Tensor, weight: int, sites: int, has_usual_scale: bool) -> Tensors:
    """A row for each digit of `weight * value`. The new name keeps the number format."""
    if name.startswith(PREFIX):
        return {name: value}
    units = NARROW if has_usual_scale and value.numel() > MOST_WIDE else WIDE
    rest, digits, most = value.double() * weight, [], 2**62 / sites * units[0]
    largest = float(rest.abs().max()) if rest.numel() else 0
    is_lost = weight == 1 and 0 < largest < 1e3 * units[-1] and units is NARROW
    if is_lost or not largest < most:
        raise InputError(
            f"A secure sum cannot hold {name}, whose values go up to {largest / weight:.3g}. "
            "Bring the features to units in which they are nearer to 1."
        )
    for unit in units:
        digits.append((rest / unit).round())
        rest = rest - digits[-1] * unit
    kind = str(value.sum().dtype).removeprefix("torch.")  # booleans add up to counts
    return {f"{PREFIX}{kind}/{name}": torch.stack(digits).long()}


def decode(name: str, total: Tensor, weight: int) -> Tensors:
    """`weight` is the sum of the sites', for a mean."""
    kind, units = getattr(torch, name.split("/")[1]), NARROW if len(total) == 1 else WIDE
    terms = (digit.double() * unit for digit, unit in zip(total, units, strict=True))
    value = sum(terms, torch.zeros(()).double()) / weight
    return {plain_name(name): (value if kind.is_floating_point else value.round()).to(kind)}
