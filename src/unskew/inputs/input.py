"""What a kind of input must say: how it is read, given to a network, changed and exported."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from unskew.config.plugins import NATIVE
from unskew.inputs.example import ExampleInfo, digest
from unskew.metrics import Array
from unskew.registry import Registry

if TYPE_CHECKING:
    from unskew.inputs.spec import InputSpec

Augmenter = Callable[[Tensor, int], Tensor]
"""From the stored inputs of a batch and the number of its step to the changed inputs."""


class Input:
    """The base of every kind of input. A subclass with a `name` reads files with its `suffixes`.

    As it stands, an example is one file that holds an array of floats, so such a kind needs only
    `decode` and `network`. Its files are then found in folders and manifests as images are.
    """

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]] = ()
    """Of its files, in lower case."""
    is_features: ClassVar[bool] = False
    """Whether an example is a vector that a linear head can take, and that chance may repeat."""
    is_in_tables: ClassVar[bool] = False
    """Whether an example is a cell of a table, and neither a file nor a row of an array."""
    has_pixels: ClassVar[bool] = False
    """Whether it is an RGB picture, as pretrained backbones take."""
    has_slices: ClassVar[bool] = False
    """Whether an example is many such pictures."""
    stack_dim: ClassVar[int] = 0
    """Where the sites lie in memory, when their batches are stacked."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            INPUTS.add(cls.name, cls())

    # Reading

    def decode(self, path: str, spec: "InputSpec") -> Array:
        """One file's values. Every file must give the same shape."""
        raise NotImplementedError

    def read_files(
        self, paths: Sequence[str], spec: "InputSpec", owner: str | None = None
    ) -> tuple[Array, list[ExampleInfo]]:
        """A row for each file, also for one that cannot be read. `owner` names a site's files."""
        rows: dict[int, Array] = {}
        infos = []
        for row, path in enumerate(paths):
            try:
                values = np.asarray(self.decode(path, spec), np.float32)
                if not np.isfinite(values).all():
                    raise ValueError("some of its values are not finite")
                if rows and values.shape != (shape := next(iter(rows.values())).shape):
                    raise ValueError(f"it has the shape {values.shape}, and others have {shape}")
            except Exception as error:  # on damaged files, parsers raise almost anything
                infos.append(ExampleInfo(problem=f"{path} cannot be read ({error})."))
            else:
                rows[row] = values
                infos.append(ExampleInfo(digest(values.tobytes()), str(values.shape), self.name))
        blank = np.zeros_like(next(iter(rows.values()), np.zeros(1, np.float32)))
        return np.stack([rows.get(row, blank) for row in range(len(paths))]), infos

    def kind_of(self, infos: Sequence[ExampleInfo]) -> "Input":
        """What the files have turned out to be."""
        return self

    def describe(self, shape: tuple[int, ...]) -> str:
        """Several examples, in a few words."""
        return f"{self.name} of shape {shape}"

    def appearance(self, stored: Array) -> Array:
        """A short vector for each example, by which unfamiliar ones are told."""
        return stored.reshape(len(stored), -1)

    def traits(self, stored: Array) -> Array:
        """Some values of each example, in which those of one patient would be alike."""
        return stored.reshape(len(stored), -1)

    # Learning

    @property
    def backbone(self) -> str:
        """The usual one. `native` stands for `network`."""
        return NATIVE

    def takes(self, backbone: str) -> bool:
        """Of a built-in or published backbone."""
        return backbone == self.backbone

    def network(self, shape: tuple[int, ...], width: float) -> nn.Module:
        """A new backbone, from a batch to a vector for each example."""
        raise NotImplementedError

    def network_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape

    def network_input(self, stored: Tensor) -> Tensor:
        """From the stored values as floats, with any leading dimensions."""
        return stored

    def stored(self, x: Tensor) -> Tensor:
        """The reverse of `network_input`."""
        return x

    def augmenter(
        self,
        kinds: Collection[str],
        shape: tuple[int, ...],
        rng: np.random.Generator,
        device: torch.device,
    ) -> Augmenter:
        """The random changes of one round. `shape` is (steps, batch, *an example's shape)."""
        return lambda stored, step: stored

    # Exporting

    def preprocessing(self, spec: "InputSpec") -> Iterator[str]:
        """What the user of an exported file must do, in sentences."""
        if self.suffixes:
            yield f"Read each file with {type(self).__name__}.decode, which the graph lacks."
        shape = ", ".join(map(str, spec.shape))
        yield f"The input is float32 of shape (batch, {shape}), in the units of training."

    def metadata(self, spec: "InputSpec") -> dict[str, str]:
        return {"columns": json.dumps(spec.columns)} if spec.columns else {}

    def sample(self, spec: "InputSpec", count: int, rng: np.random.Generator) -> Array:
        """Made-up examples, as an exported graph takes them."""
        return rng.standard_normal((count, *spec.shape), np.float32)

    def preparation(self, spec: "InputSpec") -> Callable[[Tensor], Tensor]:
        """From those to the input of the network."""
        return lambda x: self.network_input(x.float())

    def with_inputs(self, model: Any, spec: "InputSpec") -> Any:
        """The ONNX model, with any other inputs in place of its one `input`."""
        return model

    def feed(self, sample: Array, spec: "InputSpec") -> dict[str, Array]:
        """A `sample`, by the names of those inputs."""
        return {"input": sample}


INPUTS: Registry[Input] = Registry("kind of input", "unskew.inputs")
