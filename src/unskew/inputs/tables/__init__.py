"""Rows of raw cells, which become vectors by an encoding that the sites agree on."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unskew.config.dictionary import parsed
from unskew.inputs.spec import InputSpec
from unskew.inputs.tables.encoding import Recipe, fields_of
from unskew.inputs.tables.graph import input_name, with_columns
from unskew.inputs.tables.ranks import Knots
from unskew.inputs.vectors import Vectors
from unskew.metrics import Array


class Tables(Vectors):
    name = "tables"

    def preprocessing(self, spec: InputSpec) -> Iterator[str]:
        told = parsed(spec.dictionary) if spec.dictionary else None
        for field in (fields := fields_of(spec.table)):
            kind = "float32 in raw units, with NaN for a gap"
            if told and (entry := told.entries.get(field.key[0])):
                limits, codes = entry.constraints, sorted(told.unknowns(entry) - {""})
                gaps = ["NaN", *codes]
                gaps += [f"a value below {limits.minimum:g}"] if limits.minimum is not None else []
                gaps += [f"a value above {limits.maximum:g}"] if limits.maximum is not None else []
                kind = f"float32 in {entry.unit or 'raw units'}, with {' or '.join(gaps)} for a gap"
            if field.levels is not None:
                kind = f"text without padding, with '' for a gap: {', '.join(field.levels)}"
            yield f"The input '{input_name(field, fields)}' has the shape (batch,), and is {kind}."

    def metadata(self, spec: InputSpec) -> dict[str, str]:
        categories = {field.column: field.levels for field in fields_of(spec.table) if field.levels}
        values = {"columns": spec.table_columns, "categories": categories}
        texts = {key: json.dumps(value) for key, value in values.items() if value}
        return texts | ({"dictionary": spec.dictionary} if spec.dictionary else {})

    def sample(self, spec: InputSpec, count: int, rng: np.random.Generator) -> Array:
        usual = {
            f.column: (f.centre, f.deviation) for f in spec.table if not (f.is_text or f.marks_gap)
        }
        columns = [
            rng.integers(len(f.levels), size=count)
            if f.levels
            else rng.normal(*usual.get(f.column, (0, 1)), count)
            for f in fields_of(spec.table)
        ]
        cells = np.stack(columns, 1).astype(np.float32)
        cells[1::3] = np.nan
        return cells

    def preparation(self, spec: InputSpec) -> Callable[[Tensor], Tensor]:
        recipe = Recipe.of(fields_of(spec.table), spec.table)
        sources, codes, marks_gap, centres, scales = map(torch.from_numpy, recipe[:-1])
        starts, widths, slopes, firsts = _ramps(recipe.knots, len(spec.table))

        unknowns, lows, highs = _limits(spec)

        def encoded(cells: Tensor) -> Tensor:  # as in `Encoded`
            is_unknown = (cells[..., None] == unknowns).any(-1) | (cells < lows) | (cells > highs)
            x = cells.masked_fill(is_unknown, np.nan).index_select(1, sources)
            gaps = x.isnan()
            x = torch.where(codes.isnan(), x, (x == codes).float())
            ramps = (x.nan_to_num()[..., None] - starts).clamp(min=0).minimum(widths) * slopes
            x = (torch.where(marks_gap, gaps.float(), x) - centres) * scales
            x = torch.where(widths[:, 0] > 0, firsts + ramps.sum(-1), x)
            return torch.where(gaps & ~marks_gap, 0.0, x)

        return encoded

    def with_inputs(self, model: Any, spec: InputSpec) -> Any:
        return with_columns(
            model, fields_of(spec.table), parsed(spec.dictionary) if spec.dictionary else None
        )

    def feed(self, sample: Array, spec: InputSpec) -> dict[str, Array]:
        fields, inputs = fields_of(spec.table), {}
        for field, cells in zip(fields, sample.T.copy(), strict=True):
            if field.levels is not None:
                texts = np.array([*field.levels, ""], object)
                cells = texts[np.nan_to_num(cells, nan=-1).astype(int)]
            inputs[input_name(field, fields)] = cells
        return inputs


def _ramps(knots: dict[int, Knots], features: int) -> list[Tensor]:
    """Interpolation as a sum of clamps, which ONNX has."""
    most = max((len(values) - 1 for values, _ in knots.values()), default=1)
    (starts, widths, slopes), firsts = np.zeros((3, features, most)), np.zeros(features)
    for place, (values, scores) in knots.items():
        used = place, slice(len(values) - 1)
        starts[used], widths[used], firsts[place] = values[:-1], np.diff(values), scores[0]
        slopes[used] = np.diff(scores) / np.diff(values)
    return [torch.from_numpy(each).float() for each in (starts, widths, slopes, firsts)]


def _limits(spec: InputSpec) -> list[Tensor]:
    """For each field, the dictionary's codes for unknown, and its least and its greatest value."""
    fields, dictionary = fields_of(spec.table), spec.dictionary and parsed(spec.dictionary)
    codes: list[list[float]] = [[] for _ in fields]
    lows, highs = np.full(len(fields), -np.inf), np.full(len(fields), np.inf)
    for place, field in enumerate(fields):
        if dictionary and field.levels is None and (entry := dictionary.entries.get(field.key[0])):
            unknowns = sorted(dictionary.unknowns(entry))
            codes[place] = [float(each) for each in unknowns if re.fullmatch(r"-?\d+\.?\d*", each)]
            low, high = entry.constraints.minimum, entry.constraints.maximum
            lows[place], highs[place] = (
                -np.inf if low is None else low,
                np.inf if high is None else high,
            )
    width = 1 + max(map(len, codes))
    padded = np.array([each + [np.nan] * (width - len(each)) for each in codes])
    return [torch.from_numpy(each).float() for each in (padded, lows, highs)]
