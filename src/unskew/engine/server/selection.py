"""Choosing each client's candidate model on validation data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from unskew.metrics import mean_of_defined

FEWEST_EXAMPLES = 10
"""A client with less validation data than this borrows the federation's choice."""
FEDERATION_WEIGHT = 200
"""Otherwise the federation's scores count as this many examples beside the client's own."""
LOSS_WEIGHT = 0.05
"""The metric moves in coarse steps on a small set, so the loss breaks near ties."""


@dataclass(frozen=True)
class Choice:
    federation: int
    clients: dict[str, int]
    metric: float | None
    """The mean over clients of the chosen candidates' metric; likewise `loss`."""
    loss: float | None

    def of(self, client: str) -> int:
        return self.clients.get(client, self.federation)


def choose(scores: Mapping[str, Mapping[str, Any]]) -> Choice:
    """From each client's `count` of examples, and its `metric` and `loss` per candidate."""
    if not scores:
        return Choice(-1, {}, None, None)
    merits = {
        client: np.array([value or 0.0 for value in s["metric"]])
        - LOSS_WEIGHT * np.array(s["loss"])
        for client, s in scores.items()
    }
    pooled = np.average(list(merits.values()), 0, [s["count"] for s in scores.values()])
    picks = {}
    for client, s in scores.items():
        trusted = s["count"] >= FEWEST_EXAMPLES and None not in s["metric"]
        own = s["count"] * merits[client] * trusted
        picks[client] = int(np.argmax(own + FEDERATION_WEIGHT * pooled))
    metric, loss = (
        mean_of_defined(scores[client][key][pick] for client, pick in picks.items())
        for key in ("metric", "loss")
    )
    return Choice(int(np.argmax(pooled)), picks, metric, loss)
