"""The tensors that a method's replies hold. Both sides work this out for themselves."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from unskew.config.training import Settings
from unskew.data import InputSpec
from unskew.deploy.wire import ProtocolError, quoted
from unskew.engine.client.inputs import Hardware
from unskew.runs.run_config import InitialModel
from unskew.runs.snapshots import START
from unskew.tensors import Tensors, all_finite, weights_of

CLASS_COUNTS = "labels/counts"
OFFER = "offer/"


@dataclass(frozen=True)
class ReplySchema:
    initial: Tensors
    """The network's first weights, in the precision of training."""
    replies: dict[str, Tensors]
    """For each task, an example of everything that a reply may hold."""
    keeps_state: bool
    candidates: int
    classes: int
    personal_rounds: int

    @classmethod
    @torch.no_grad()
    def of(
        cls, initial_model: InitialModel, settings: Settings, spec: InputSpec, classes: int
    ) -> Self:
        method, dtype = (
            initial_model.method,
            Hardware(torch.device("cpu"), settings.precision).dtype,
        )
        network = copy.deepcopy(initial_model.network).to(dtype).eval()
        x = torch.zeros(2, spec.shape[-1], *spec.shape[:-1])
        x = x if initial_model.trunk is None else initial_model.trunk(x)
        initial = weights_of(network)
        kept, sent = method.reply(initial, {}, torch.zeros(classes, dtype=torch.int64))
        style = dict.fromkeys(["style/mean", "style/deviation"], torch.zeros(x.shape[1]))
        replies = {
            "greet": style if settings.restyle else {},
            "train": sent,
            "validate": {},
            "personalise": method.disclose(initial),
            "finish": {},
        }
        candidates = len(method.candidates(network, x.to(dtype)))
        return cls(initial, replies, bool(kept), candidates, classes, method.personal_rounds)

    def required(self, task: str) -> Tensors:
        """What is left of a reply if the site opts in to nothing."""
        tensors = self.replies[task] if task == "train" else {}
        return {name: value for name, value in tensors.items() if not name.startswith(OFFER)}

    def version_after(self, task: str, round: int) -> int:
        return round if task == "train" and self.keeps_state else START

    def check(self, task: str, tensors: Tensors) -> None:
        """The optional part of a reply must be whole or absent."""
        required = self.required(task)
        has_more = not tensors.keys() <= required.keys()
        check_tensors(tensors, self.replies[task] if has_more else required)


def check_tensors(tensors: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    for name in sorted(tensors.keys() ^ expected.keys()):
        problem = "missing" if name in expected else "not declared"
        raise ProtocolError(f"the tensor {quoted(name)} is {problem}")
    for name, value in tensors.items():
        if _form(value) != _form(expected[name]):
            raise ProtocolError(f"the tensor {name} is {_form(value)}, not {_form(expected[name])}")
        if not all_finite({name: value}):
            raise ProtocolError(f"the tensor {name} is not finite")
        if name.endswith((".running_var", "/deviation", CLASS_COUNTS)) and (value < 0).any():
            raise ProtocolError(f"the tensor {name} is negative")


def _form(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
