"""The whole way from raw inputs to a decision, as an ONNX graph."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unskew.errors import UnskewError
from unskew.evaluation.rule import Rule
from unskew.inputs import InputSpec
from unskew.inputs.tables.graph import CELLS
from unskew.randomness import generator
from unskew.tensors import Tensors

TOLERANCE = 1e-3
"""How far onnxruntime's outputs may lie from PyTorch's, as a share of the largest."""


class Served(nn.Module):
    """Takes inputs as they are stored, so that a caller has no scaling to get wrong."""

    def __init__(self, model: nn.Module, spec: InputSpec, rule: Rule, outputs: int) -> None:
        super().__init__()
        self.model, self.spec, self.task = model, spec, rule.kind
        self.prepared = spec.input.preparation(spec)
        self.table = spec.of_columns if spec.beside else None
        self.encoded = self.table and self.table.input.preparation(self.table)
        self.line = [torch.tensor(v).float() for v in (rule.scale, rule.shift, rule.prevalence)]
        thresholds = [rule.thresholds.get(place, np.nan) for place in range(outputs)]
        self.thresholds = torch.tensor(thresholds, dtype=torch.double)
        self.output_names = list(self._named(torch.zeros(1, outputs)))

    def forward(self, x: Tensor, cells: Tensor | None = None) -> tuple[Tensor, ...]:
        columns = [self.encoded(cells)] if self.encoded and cells is not None else []
        return tuple(self._named(self.model(self.prepared(x), *columns)).values())

    def sample(self, batch: int) -> tuple[Tensor, ...]:
        """Of the input, and of any columns beside it."""
        rng, rows = generator(0, "export"), 1 if self.spec.is_pooled else batch
        cells = [self.table.input.sample(self.table, rows, rng)] if self.table else []
        return tuple(map(torch.from_numpy, [self.spec.input.sample(self.spec, batch, rng), *cells]))

    def feed(self, sample: tuple[Tensor, ...]) -> dict[str, Any]:
        inputs = self.spec.input.feed(sample[0].numpy(), self.spec)
        return inputs | (self.table.input.feed(sample[1].numpy(), self.table) if self.table else {})

    def _named(self, outputs: Tensor) -> Tensors:
        scale, shift, prevalence = self.line
        return self.task.exported(outputs * scale + shift, prevalence, self.thresholds)


def convert(served: Served) -> Any:
    rows = None if served.spec.is_pooled else {0: "batch"}
    try:
        with _quietly():
            program = torch.onnx.export(
                served,
                served.sample(2),
                input_names=["input", *[CELLS] * bool(served.table)],
                output_names=served.output_names,
                dynamic_shapes=({0: "batch"}, *[rows] * bool(served.table)),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UnskewError(f"PyTorch cannot express this backbone in ONNX: {reason}") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    spec = served.table or served.spec
    return spec.input.with_inputs(program.model_proto, spec)


@torch.no_grad()
def verify(content: bytes, served: Served) -> None:
    """At batch sizes other than the one traced, which a backbone may have baked in."""
    import onnxruntime

    place = min(1, len(served.output_names) - 1)
    for batch in (1, 5):
        x = served.sample(batch)
        expected, inputs = served(*x)[place].numpy(), served.feed(x)
        try:
            session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
            (found,) = session.run([served.output_names[place]], inputs)
        except Exception as error:  # onnxruntime's errors share no other base
            raise UnskewError(f"onnxruntime cannot run the exported model: {error}") from error
        allowed = TOLERANCE * max(1, np.abs(expected).max())
        if found.shape != expected.shape or not np.abs(found - expected).max() <= allowed:
            raise UnskewError(
                "The exported model disagrees with PyTorch, so no file was written. "
                "The backbone must be deterministic in evaluation mode."
            )


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter logs and warns about its own internals, on which a user cannot act."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
