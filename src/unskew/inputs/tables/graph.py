"""A table's columns as the inputs of an ONNX graph."""

from typing import Any

import numpy as np

from unskew.inputs.tables.encoding import UNKNOWN, Field
from unskew.names import GAPS


def input_name(field: Field, fields: list[Field]) -> str:
    """A column of both numbers and categories is fed in twice."""
    is_mixed = field.levels is not None and Field(field.column, None) in fields
    is_taken = field.column in ("input", "probabilities", "logits", "label", "value")
    return field.column + " (text)" * is_mixed + " (column)" * is_taken


def with_columns(model: Any, fields: list[Field]) -> Any:
    """Replaces the one input by an input per column, of numbers or of text."""
    from onnx import TensorProto, compose, helper

    inner: dict[str, Any] = {"rename_inputs": False, "rename_outputs": False}
    graph = compose.add_prefix_graph(model.graph, "unskew/", **inner)  # no column's name may clash
    del graph.input[:]
    nodes = [helper.make_node("Constant", [], ["unskew/axis"], value_ints=[1])]
    for place, field in enumerate(fields):
        name = codes = input_name(field, fields)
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
    joined = [f"unskew/field {place}" for place in range(len(fields))]
    nodes += [helper.make_node("Concat", joined, ["input"], axis=1), *graph.node]
    del graph.node[:]
    graph.node.extend(nodes)
    model.graph.CopyFrom(graph)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
    return model
