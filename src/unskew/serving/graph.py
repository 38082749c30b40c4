"""The whole way from raw inputs to a decision, as an ONNX graph."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from unskew.data import InputSpec
from unskew.errors import UnskewError
from unskew.evaluation.rule import Rule
from unskew.inputs.tables.encoding import UNKNOWN, Field, Recipe, fields_of
from unskew.names import GAPS
from unskew.randomness import generator

# Without this, onnxruntime reports to Microsoft from the moment that it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

TOLERANCE = 1e-3
"""How far onnxruntime's outputs may lie from PyTorch's, as a share of the largest."""


class Served(nn.Module):
    """Takes inputs as they are stored, so that a caller has no scaling to get wrong."""

    def __init__(self, model: nn.Module, spec: InputSpec, rule: Rule, outputs: int) -> None:
        super().__init__()
        self.model, self.spec, self.task = model, spec, rule.task
        self.fields = fields_of(spec.table)
        self.recipe = (
            [torch.from_numpy(v) for v in Recipe.of(self.fields, spec.table)] if spec.table else []
        )
        self.line = [
            torch.tensor(each).float() for each in (rule.scale, rule.shift, rule.prevalence)
        ]
        self.has_threshold = torch.tensor([place in rule.thresholds for place in range(outputs)])
        # As logarithms, since onnxruntime's small probabilities are too rough to keep a tie.
        least = torch.tensor(
            [rule.thresholds.get(c, 0.0) for c in range(outputs)], dtype=torch.double
        )
        self.least = (least.log() if rule.task == "classification" else least.logit()).float()
        self.output_names = ["probabilities", "logits", "label"]
        self.output_names = ["value"] if rule.task == "regression" else self.output_names

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        scale, shift, prevalence = self.line
        outputs = self.model(self._prepared(x)) * scale + shift
        if self.task == "regression":
            return (outputs,)
        is_single = self.task == "classification"
        probabilities = (outputs + prevalence).softmax(1) if is_single else outputs.sigmoid()
        evidence = (outputs + prevalence).log_softmax(1) if is_single else outputs
        overruled = torch.where(evidence >= self.least, 1e30, -1e30)
        votes = torch.where(self.has_threshold, overruled, outputs)
        label = votes.argmax(1) if is_single else votes > 0
        return probabilities, outputs, label

    def _prepared(self, x: Tensor) -> Tensor:
        if not self.recipe:
            return x.float().permute(0, 3, 1, 2) / 255 if x.dtype == torch.uint8 else x
        sources, codes, marks_gap, centres, scales = self.recipe  # as in `Encoded`
        x = x.index_select(1, sources)
        gaps = x.isnan()
        x = torch.where(codes.isnan(), x, (x == codes).float())
        x = (torch.where(marks_gap, gaps.float(), x) - centres) * scales
        return torch.where(gaps & ~marks_gap, 0.0, x)


def input_name(field: Field, fields: list[Field]) -> str:
    """A column of both numbers and categories is fed in twice."""
    is_mixed = field.levels is not None and Field(field.column, None) in fields
    is_taken = field.column in ("input", "probabilities", "logits", "label", "value")
    return field.column + " (text)" * is_mixed + " (column)" * is_taken


def convert(served: Served) -> Any:
    try:
        with _quietly():
            program = torch.onnx.export(
                served,
                (_sample(served, 2),),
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
    return _with_columns(program.model_proto, served) if served.fields else program.model_proto


@torch.no_grad()
def verify(content: bytes, served: Served) -> None:
    """At batch sizes other than the one traced, which a backbone may have baked in."""
    import onnxruntime

    place = min(1, len(served.output_names) - 1)
    for batch in (1, 5):
        x = _sample(served, batch)
        expected = served(x)[place].numpy()
        try:
            session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
            (found,) = session.run([served.output_names[place]], _feed(x.numpy(), served.fields))
        except Exception as error:  # onnxruntime's errors share no other base
            raise UnskewError(f"onnxruntime cannot run the exported model: {error}") from error
        allowed = TOLERANCE * max(1, np.abs(expected).max())
        if found.shape != expected.shape or not np.abs(found - expected).max() <= allowed:
            raise UnskewError(
                "The exported model disagrees with PyTorch, so no file was written. "
                "The backbone must be deterministic in evaluation mode."
            )


def _with_columns(model: Any, served: Served) -> Any:
    """Replaces the one input by an input per column, of numbers or of text."""
    from onnx import TensorProto, compose, helper

    inner: dict[str, Any] = {"rename_inputs": False, "rename_outputs": False}
    graph = compose.add_prefix_graph(model.graph, "unskew/", **inner)  # no column's name may clash
    del graph.input[:]
    nodes = [helper.make_node("Constant", [], ["unskew/axis"], value_ints=[1])]
    for place, field in enumerate(served.fields):
        name = codes = input_name(field, served.fields)
        kind = TensorProto.FLOAT if field.levels is None else TensorProto.STRING
        graph.input.append(helper.make_tensor_value_info(name, kind, ["batch"]))
        if field.levels is not None:
            known = dict.fromkeys(GAPS, np.nan) | {v: float(c) for c, v in enumerate(field.levels)}
            known = {
                s: c for v, c in known.items() for s in (v, v.upper(), v.title(), v.capitalize())
            }
            known = dict(sorted(known.items()))
            table: dict[str, Any] = {"keys_strings": [*known], "values_floats": [*known.values()]}
            table |= {"domain": "ai.onnx.ml", "default_float": UNKNOWN}
            nodes.append(
                helper.make_node(
                    "LabelEncoder", [name], [codes := f"unskew/codes {place}"], **table
                )
            )
        nodes.append(
            helper.make_node("Unsqueeze", [codes, "unskew/axis"], [f"unskew/field {place}"])
        )
    fields = [f"unskew/field {place}" for place in range(len(served.fields))]
    nodes += [helper.make_node("Concat", fields, ["input"], axis=1), *graph.node]
    del graph.node[:]
    graph.node.extend(nodes)
    model.graph.CopyFrom(graph)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
    return model


def _sample(served: Served, batch: int) -> Tensor:
    rng, spec = generator(0, "export"), served.spec
    if spec.is_image:
        return torch.from_numpy(rng.integers(256, size=(batch, *spec.shape), dtype=np.uint8))
    if not spec.table:
        return torch.from_numpy(rng.standard_normal((batch, *spec.shape), np.float32))
    usual = {
        f.column: (f.centre, f.deviation) for f in spec.table if not (f.is_text or f.marks_gap)
    }
    columns = [
        rng.integers(len(f.levels), size=batch)
        if f.levels
        else rng.normal(*usual.get(f.column, (0, 1)), batch)
        for f in served.fields
    ]
    cells = np.stack(columns, 1).astype(np.float32)
    cells[1::3] = np.nan
    return torch.from_numpy(cells)


def _feed(x: NDArray[Any], fields: list[Field]) -> dict[str, NDArray[Any]]:
    def texts(codes: NDArray[Any], levels: tuple[str, ...]) -> NDArray[Any]:
        return np.array(["" if np.isnan(code) else levels[int(code)] for code in codes], object)

    return {
        input_name(field, fields): x[:, place].copy()
        if field.levels is None
        else texts(x[:, place], field.levels)
        for place, field in enumerate(fields)
    } or {"input": x}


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
