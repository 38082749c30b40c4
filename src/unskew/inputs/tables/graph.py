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
    joined = [f"unskew/field {place}" for place in range(len(fields))]
    for place, field in enumerate(fields):
        name = codes = input_name(field, fields)
        kind = TensorProto.FLOAT if field.levels is None else TensorProto.STRING
        graph.input.append(helper.make_tensor_value_info(name, kind, ["batch"]))
        if field.levels is not None:
            codes = f"unskew/codes {place}"
            nodes.append(helper.make_node("LabelEncoder", [name], [codes], **_coding(field.levels)))
        nodes.append(helper.make_node("Unsqueeze", [codes, "unskew/axis"], [joined[place]]))
    nodes += [helper.make_node("Concat", joined, ["input"], axis=1), *graph.node]
    del graph.node[:]
    graph.node.extend(nodes)
    model.graph.CopyFrom(graph)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
    return model


def _coding(levels: tuple[str, ...]) -> dict[str, Any]:
    """A graph cannot fold letter case, so it is given the usual spellings."""
    codes = dict.fromkeys(GAPS, np.nan) | {level: float(code) for code, level in enumerate(levels)}
    spelt = {s: c for v, c in codes.items() for s in (v, v.upper(), v.title(), v.capitalize())}
    keys = sorted(spelt)
    table = {"keys_strings": keys, "values_floats": [spelt[key] for key in keys]}
    return {**table, "domain": "ai.onnx.ml", "default_float": UNKNOWN}
