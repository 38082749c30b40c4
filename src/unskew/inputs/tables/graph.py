"""A table's columns as the inputs of an ONNX graph."""

import math
import re
from itertools import product
from typing import Any

import numpy as np

from unskew.config.dictionary import Dictionary
from unskew.inputs.tables.encoding import UNKNOWN, Field
from unskew.names import GAPS, code_of

MOST_LETTERS, MOST_SPELLINGS = 6, 512
CELLS = "unskew/cells"
"""The input for the columns beside an image, until it is replaced."""


def input_name(field: Field, fields: list[Field]) -> str:
    """A column of both numbers and categories is fed in twice."""
    is_mixed = field.levels is not None and Field(field.column, None) in fields
    is_taken = field.column in ("input", "probabilities", "logits", "label", "value")
    return field.column + " (text)" * is_mixed + " (column)" * is_taken


def with_columns(model: Any, fields: list[Field], dictionary: Dictionary | None) -> Any:
    """Replaces the last input by an input per column, of numbers or of text."""
    from onnx import TensorProto, compose, helper

    inner: dict[str, Any] = {"rename_inputs": False, "rename_outputs": False}
    graph = compose.add_prefix_graph(model.graph, "unskew/", **inner)  # no column's name may clash
    cells = graph.input.pop()
    rows = cells.type.tensor_type.shape.dim[0].dim_value or "batch"
    nodes = [helper.make_node("Constant", [], ["unskew/axis"], value_ints=[1])]
    joined = [f"unskew/field {place}" for place in range(len(fields))]
    for place, field in enumerate(fields):
        name = codes = input_name(field, fields)
        kind = TensorProto.FLOAT if field.levels is None else TensorProto.STRING
        graph.input.append(helper.make_tensor_value_info(name, kind, [rows]))
        if field.levels is not None:
            codes = f"unskew/codes {place}"
            nodes.append(
                helper.make_node("LabelEncoder", [name], [codes], **_coding(field, dictionary))
            )
        nodes.append(helper.make_node("Unsqueeze", [codes, "unskew/axis"], [joined[place]]))
    nodes += [helper.make_node("Concat", joined, [cells.name], axis=1), *graph.node]
    del graph.node[:]
    graph.node.extend(nodes)
    model.graph.CopyFrom(graph)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
    return model


def _coding(field: Field, dictionary: Dictionary | None) -> dict[str, Any]:
    levels = {level: float(code) for code, level in enumerate(field.levels or ())}
    codes = dict.fromkeys(GAPS, np.nan) | levels
    if dictionary and (entry := dictionary.entries.get(field.key[0])):
        codes |= {
            text: levels.get(code_of(meant), UNKNOWN) for text, meant in entry.meanings.items()
        }
        codes |= dict.fromkeys(dictionary.unknowns(entry), np.nan)
    codes = {f"{v}.0": code for v, code in codes.items() if v.lstrip("-").isdigit()} | codes
    spelt = {text: code for key, code in codes.items() for text in _in_any_case(key)}
    keys = sorted(spelt)
    table = {"keys_strings": keys, "values_floats": [spelt[key] for key in keys]}
    return {**table, "domain": "ai.onnx.ml", "default_float": UNKNOWN}


def _in_any_case(text: str) -> set[str]:
    """A graph cannot fold letter case, so it is given every way to write a short word."""

    def ways(word: str, most_letters: int) -> set[str]:
        each = product(*({c, c.upper()} for c in word)) if len(word) <= most_letters else ()
        return {word, word.upper(), word.title(), *map("".join, each)}

    found = {text, text.upper(), text.title(), text.capitalize()}
    for most_letters in (MOST_LETTERS, 3, 0):
        words = [ways(word, most_letters) for word in re.findall(r"[^\W\d_]+|[\W\d_]+", text)]
        if math.prod(map(len, words)) <= MOST_SPELLINGS:
            return found | set(map("".join, product(*words)))
    return found
