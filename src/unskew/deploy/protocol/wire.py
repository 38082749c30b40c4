"""What crosses the network: a JSON header, then all the tensors as one safetensors blob."""

import json
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

import numpy as np
import safetensors.torch
import torch
from pydantic import BaseModel, ConfigDict, ValidationError
from safetensors import SafetensorError
from torch import Tensor

from unskew.tensors import Tensors

LENGTH_BYTES = 8
LONGEST_QUOTE = 500


class ProtocolError(Exception):
    """Why one side will not accept a packet. The other side may read it, so it names no path."""


class Schema(BaseModel):
    """The form of a packet's body. Keys that it does not declare are dropped."""

    model_config = ConfigDict(allow_inf_nan=False, frozen=True)

    @classmethod
    def of(cls, body: Any) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"])) or "the body"
            raise ProtocolError(f"{quoted(place)} is malformed: {problem['msg']}") from None


@dataclass(frozen=True)
class Packet:
    kind: str
    body: dict[str, Any] = field(default_factory=dict)
    tensors: Tensors = field(default_factory=dict)

    def encode(self) -> bytes:
        header = json.dumps({"kind": self.kind, "body": self.body}, allow_nan=False).encode()
        # Copies, because safetensors refuses tensors that share memory.
        blob = safetensors.torch.save({n: v.contiguous().clone() for n, v in self.tensors.items()})
        return len(header).to_bytes(LENGTH_BYTES) + header + blob

    @classmethod
    def decode(cls, content: bytes) -> Self:
        end = LENGTH_BYTES + int.from_bytes(content[:LENGTH_BYTES])
        try:
            header = _Header.of(json.loads(content[LENGTH_BYTES:end], parse_constant=_refuse))
            return cls(header.kind, header.body, safetensors.torch.load(content[end:]))
        except (ValueError, KeyError, RuntimeError, SafetensorError):
            raise ProtocolError("the message is unreadable") from None


def as_tensor(content: bytes) -> Tensor:
    return torch.tensor(np.frombuffer(content, np.uint8))


def as_bytes(tensor: Tensor) -> bytes:
    if tensor.dtype != torch.uint8:
        raise ProtocolError("the message is unreadable")
    return tensor.numpy().tobytes()


def quoted(text: object) -> str:
    """The other side's words, made harmless to a terminal."""
    return "".join(c if c.isprintable() else "?" for c in str(text)[:LONGEST_QUOTE])


class _Header(Schema):
    kind: str
    body: dict[str, Any]


def _refuse(constant: str) -> NoReturn:
    raise ProtocolError("a value is not finite")
