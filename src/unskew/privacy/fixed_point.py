"""Tensors as 64-bit integers, whose sum is exact in any order and can be masked."""

import torch

from unskew.errors import InputError
from unskew.tensors import Tensors

PREFIX = "fixed-point/"
UNIT = 2**32
"""For a sum. A mean's terms are first multiplied by the examples, and take `MEAN_UNIT`."""
MEAN_UNIT = 2**26


def plain_name(name: str) -> str:
    return name.split("/", 2)[2] if name.startswith(PREFIX) else name


def encode(name: str, value: torch.Tensor, examples: int | None, sites: int) -> Tensors:
    """`examples` is for a mean. The new name keeps the number format."""
    if name.startswith(PREFIX):
        return {name: value}
    factor = UNIT if examples is None else examples * MEAN_UNIT
    if not (value.double().abs() < 2**63 / sites / factor).all():
        raise InputError(
            f"{name} is too large for a secure sum, which takes values up to "
            f"{2**63 / sites / factor:.3g} here. Bring the features to smaller units."
        )
    kind = str(value.sum().dtype).removeprefix("torch.")  # booleans add up to counts
    return {f"{PREFIX}{kind}/{name}": (value.double() * factor).round().long()}


def decode(name: str, total: torch.Tensor, examples: int | None) -> Tensors:
    """`examples` is their total, for a mean."""
    kind = getattr(torch, name.split("/")[1])
    value = total.double() / (UNIT if examples is None else examples * MEAN_UNIT)
    return {plain_name(name): (value if kind.is_floating_point else value.round()).to(kind)}
