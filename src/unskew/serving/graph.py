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
        self.line = [torch.tensor(v).float() for v in (rule.scale, rule.shift, rule.prevalence)]
        thresholds = [rule.thresholds.get(place, np.nan) for place in range(outputs)]
        self.thresholds = torch.tensor(thresholds, dtype=torch.double)
        self.output_names = list(self._named(torch.zeros(1, outputs)))

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(self._named(self.model(self.prepared(x))).values())

    def sample(self, batch: int) -> Tensor:
        return torch.from_numpy(self.spec.input.sample(self.spec, batch, generator(0, "export")))

    def _named(self, outputs: Tensor) -> Tensors:
        scale, shift, prevalence = self.line
        return self.task.exported(outputs * scale + shift, prevalence, self.thresholds)


def convert(served: Served) -> Any:
    try:
        with _quietly():
            program = torch.onnx.export(
                served,
                (served.sample(2),),
                input_names=["input"],
                output_names=served.output_names,
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UnskewError(f"PyTorch cannot express this backbone in ONNX: {reason}") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    return served.spec.input.with_inputs(program.model_proto, served.spec)


@torch.no_grad()
def verify(content: bytes, served: Served) -> None:
    """At batch sizes other than the one traced, which a backbone may have baked in."""
    import onnxruntime

    place = min(1, len(served.output_names) - 1)
    for batch in (1, 5):
        x = served.sample(batch)
        expected, inputs = served(x)[place].numpy(), served.spec.input.feed(x.numpy(), served.spec)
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
