"""What passes between the server and a client: named tensors and JSON values, nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from unskew.tensors import Tensors

POOL = "\0pooled"
"""The client that holds everybody's data, under a name that no source can give."""


@dataclass(frozen=True)
class Request:
    client: str
    task: Literal["greet", "train", "validate", "personalise", "finish"]
    round: int = 0
    version: int = 0
    """The snapshot of private state to start from."""
    keep: tuple[int, ...] = ()
    """The snapshots that the server may still name; the client drops the others."""
    validate: bool = False
    """Before training, validate the model of the round before, so a round is one exchange."""
    candidate: int = 0
    """For "finish": the variant that validation chose."""
    tensors: Tensors = field(default_factory=dict)


@dataclass(frozen=True)
class Reply:
    client: str
    examples: int
    """The size of the client's training set."""
    version: int = 0
    """The snapshot that now holds the client's private state."""
    values: dict[str, Any] = field(default_factory=dict)
    tensors: Tensors = field(default_factory=dict)


class Executor(Protocol):
    def exchange(self, requests: Sequence[Request]) -> list[Reply]:
        """Replies in any order. Over a network, some clients' may be missing."""
