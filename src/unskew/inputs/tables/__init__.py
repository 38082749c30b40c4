"""Rows of raw cells, which become vectors by an encoding that the sites agree on."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unskew.inputs.spec import InputSpec
from unskew.inputs.tables.encoding import Recipe, fields_of
from unskew.inputs.tables.graph import input_name, with_columns
from unskew.inputs.vectors import Vectors
from unskew.metrics import Array


class Tables(Vectors):
    name = "tables"

    def preprocessing(self, spec: InputSpec) -> Iterator[str]:
        for field in (fields := fields_of(spec.table)):
            kind = "float32 in raw units, with NaN for a gap"
            if field.levels is not None:
                kind = f"text without padding, with '' for a gap: {', '.join(field.levels)}"
            yield f"The input '{input_name(field, fields)}' has the shape (batch,), and is {kind}."

    def metadata(self, spec: InputSpec) -> dict[str, str]:
        categories = {field.column: field.levels for field in fields_of(spec.table) if field.levels}
        values = {"columns": spec.table_columns, "categories": categories}
        return {key: json.dumps(value) for key, value in values.items() if value}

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
        sources, codes, marks_gap, centres, scales = map(torch.from_numpy, recipe)

        def encoded(cells: Tensor) -> Tensor:  # as in `Encoded`
            x = cells.index_select(1, sources)
            gaps = x.isnan()
            x = torch.where(codes.isnan(), x, (x == codes).float())
            x = (torch.where(marks_gap, gaps.float(), x) - centres) * scales
            return torch.where(gaps & ~marks_gap, 0.0, x)

        return encoded

    def with_inputs(self, model: Any, spec: InputSpec) -> Any:
        return with_columns(model, fields_of(spec.table))

    def feed(self, sample: Array, spec: InputSpec) -> dict[str, Array]:
        fields, inputs = fields_of(spec.table), {}
        for field, cells in zip(fields, sample.T.copy(), strict=True):
            if field.levels is not None:
                texts = np.array([*field.levels, ""], object)
                cells = texts[np.nan_to_num(cells, nan=-1).astype(int)]
            inputs[input_name(field, fields)] = cells
        return inputs
