"""Changes to training inputs of any kind: a user's transform, and other sites' styles."""

import torch
from torch import Tensor

from unskew.data import Examples
from unskew.engine.client.inputs import Hardware, chunks
from unskew.errors import InputError
from unskew.inputs import Input
from unskew.methods.styles import STYLE_FLOOR
from unskew.tensors import Tensors, Transform


def transformed(kind: Input, inputs: Tensor, transform: Transform) -> Tensor:
    """A user's function gets one input at a time, on the CPU, as the network would get it."""
    given = kind.network_input(inputs.to("cpu", copy=True).float())
    try:
        changed = [transform(each) for each in given]
    except Exception as error:
        raise InputError(
            f"The transform fails on a tensor of shape {tuple(given.shape[1:])}: {error!r}"
        ) from error
    for each in changed:
        if not (
            isinstance(each, Tensor) and each.shape == given.shape[1:] and each.is_floating_point()
        ):
            found = (
                f"{each.dtype} {tuple(each.shape)}"
                if isinstance(each, Tensor)
                else type(each).__name__
            )
            raise InputError(
                f"The transform must give floats of shape {tuple(given.shape[1:])}, not {found}."
            )
    return kind.stored(torch.stack(changed).detach()).to(inputs)


def measure_style(examples: Examples, hardware: Hardware) -> Tensors:
    """The mean and deviation of each colour channel, or of each column of vectors."""
    moments = [
        (len(x), *torch.var_mean(x.transpose(0, 1).flatten(1).double(), dim=1, correction=0))
        for x in chunks(examples, hardware)
    ]
    mean = sum(n * m for n, _, m in moments) / len(examples)
    variance = sum(n * (v + (m - mean) ** 2) for n, v, m in moments) / len(examples)
    style = {"mean": torch.as_tensor(mean), "deviation": torch.as_tensor(variance).sqrt()}
    return {name: value.float().cpu() for name, value in style.items()}


def style_changes(own: Tensors, others: Tensors) -> tuple[Tensor, Tensor]:
    """A scale and a shift per style, which give inputs that style's mean and deviation."""
    scale = (others["deviation"] + STYLE_FLOOR) / (own["deviation"] + STYLE_FLOOR)
    return scale, others["mean"] - own["mean"] * scale
