"""Named tensors: the form of every weight, state and message.

A model's weights keep their PyTorch names. Anything else lies in a section, as `section/name`.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from unskew.errors import InputError

Tensors = dict[str, Tensor]
Transform = Callable[[Tensor], Tensor]


def weights_of(model: nn.Module) -> Tensors:
    """A copy on the CPU of a model's parameters and buffers."""
    return {
        name: value.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, value in model.state_dict().items()
    }


def names_of_weights(model: nn.Module) -> dict[str, list[str]]:
    """Each distinct parameter and buffer by its first name, with all names that it goes by."""
    names: dict[int, list[str]] = {}
    for name, value in model.state_dict(keep_vars=True).items():
        names.setdefault(id(value), []).append(name)
    return {each[0]: each for each in names.values()}


def fingerprint(model: nn.Module) -> str:
    """A hash of a model's layers and weights."""
    digest = hashlib.sha256(repr(model).encode())
    for value in model.state_dict().values():
        digest.update(value.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def weights_in(tensors: Mapping[str, Tensor]) -> Tensors:
    """The tensors that lie in no section."""
    return {name: value for name, value in tensors.items() if "/" not in name}


def sections_in(tensors: Mapping[str, Tensor]) -> Tensors:
    """The tensors that lie in some section."""
    return {name: value for name, value in tensors.items() if "/" in name}


def split_off(tensors: Tensors, prefixes: tuple[str, ...]) -> tuple[Tensors, Tensors]:
    """Those whose names begin with one of the prefixes, and the rest."""
    chosen = {name: value for name, value in tensors.items() if name.startswith(prefixes)}
    return chosen, {name: value for name, value in tensors.items() if name not in chosen}


def section(tensors: Mapping[str, Tensor], prefix: str) -> Tensors:
    """The tensors whose names start with `prefix`, with the prefix taken off.

    Examples:
        >>> section({"head.bias": torch.ones(1), "stats/count": torch.tensor(3)}, "stats/")
        {'count': tensor(3)}
    """
    return {name[len(prefix) :]: v for name, v in tensors.items() if name.startswith(prefix)}


def prefixed(tensors: Mapping[str, Tensor], prefix: str) -> Tensors:
    """The same tensors with `prefix` before each name, which is the reverse of `section`.

    Examples:
        >>> prefixed({"count": torch.tensor(3)}, "stats/")
        {'stats/count': tensor(3)}
    """
    return {prefix + name: value for name, value in tensors.items()}


def copied(tensors: Mapping[str, Tensor]) -> Tensors:
    return {name: value.clone() for name, value in tensors.items()}


def weighted_mean(members: Sequence[Mapping[str, Tensor]], counts: Sequence[int]) -> Tensors:
    """`sum_k (n_k / N) w_k` for each name. It is rounded once, as a secure sum is."""
    means = {}
    for name, first in members[0].items():
        total = torch.zeros_like(first, dtype=torch.float64)
        for member, count in zip(members, counts, strict=True):
            total.add_(member[name], alpha=count)
        mean = total.div_(sum(counts))
        means[name] = (mean if first.is_floating_point() else mean.round()).to(first.dtype)
    return means


def all_finite(tensors: Mapping[str, Tensor]) -> bool:
    # A sum is finite only if every term is, and is much quicker than a mask.
    return all(bool(value.sum().isfinite()) for value in tensors.values())


def size_in_bytes(tensors: Mapping[str, Tensor]) -> int:
    return sum(value.nbytes for value in tensors.values())


def to_numpy(values: Any, where: str) -> NDArray[Any]:
    if hasattr(values, "detach"):  # a torch tensor, wherever it lies
        values = values.detach().cpu()
        return np.asarray((values.float() if values.is_floating_point() else values).numpy())
    if any(map(np.ma.is_masked, values if isinstance(values, list | tuple) else [values])):
        raise InputError(f"{where} holds masked values. Fill them in, or drop those rows.")
    try:
        return np.asarray(values)
    except ValueError:
        raise InputError(f"{where} has rows of different lengths. Give them one shape.") from None
