"""Which of a table's columns the shared model rests on, and how.

The rows are made up from the run's quantiles and shares, with independent columns. So it shows
what the model does, and tells nothing more of any patient.
"""

from typing import Any

import numpy as np
import torch

from unskew.inputs.spec import Feature
from unskew.inputs.tables.encoding import Cells, Encoded, Field, fields_of
from unskew.inputs.tables.ranks import SHARES, usual_values
from unskew.metrics import Array
from unskew.randomness import generator
from unskew.runs.trained import StoredRun

ROWS, MOST_WEIGHED, MOST_DRAWN, MOST_LEVELS = 400, 200, 6, 8


def column_effects(run: StoredRun) -> list[dict[str, Any]]:
    """The weightiest column comes first. Its `weight` counts its interactions too."""
    table, rng, model, rule = (
        run.spec.table,
        generator(0, "effects"),
        run.model(None),
        run.rule(None),
    )
    fields = fields_of(table)
    if len(fields) > MOST_WEIGHED:
        return []
    own = [
        [f for f in table if (f.column, f.is_text) == (d.column, d.levels is not None)]
        for d in fields
    ]
    rows = np.column_stack([_drawn(features, rng) for features in own]).astype(np.float32)

    def answers(place: int, values: Array | float) -> Array:
        changed = rows.copy()
        changed[:, place] = values
        x = torch.from_numpy(Encoded(Cells(changed, tuple(fields)), table)[np.arange(ROWS)])
        with torch.no_grad():
            return rule.answer(model(x).double().numpy()).predicted

    usual = answers(0, rows[:, 0])
    moves = [
        np.square(answers(i, rng.permutation(each)) - usual).mean() for i, each in enumerate(rows.T)
    ]
    effects = []
    for rank, place in enumerate(np.argsort(moves, kind="stable")[::-1].tolist()):
        effect = {"column": fields[place].column, "weight": float(moves[place] / (sum(moves) or 1))}
        if rank < MOST_DRAWN:
            values, shown = _points(fields[place], own[place])
            effect |= {
                "values": shown,
                "answers": [answers(place, v).mean(0).tolist() for v in values],
            }
        effects.append(effect)
    return effects


def _drawn(features: list[Feature], rng: np.random.Generator) -> Array:
    if shares := [feature.centre for feature in features if feature.level]:
        return rng.choice(len(shares), ROWS, p=np.divide(shares, sum(shares)))
    if features[0].marks_gap:
        return np.full(ROWS, np.nan)
    return np.interp(rng.random(ROWS), SHARES, usual_values(features[0]))


def _points(field: Field, features: list[Feature]) -> tuple[list[float], list[Any]]:
    if field.levels is None and not features[0].marks_gap:
        values = sorted(set(usual_values(features[0])))
        return values, values
    shares = [feature.centre for feature in features if feature.level]
    codes = sorted(np.argsort(shares, kind="stable")[::-1][:MOST_LEVELS].tolist())
    return codes, [(field.levels or ())[code] for code in codes]
