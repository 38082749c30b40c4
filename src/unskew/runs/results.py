"""results.json: the clients' scores, and the four figures that sum up each metric."""

from collections.abc import Mapping, Sequence
from typing import Any

from unskew.config.training import Settings
from unskew.metrics import LOWER_IS_BETTER, METRICS, mean_of_defined
from unskew.runs.checkpoint import Record
from unskew.runs.folder import FORMAT

Scores = Mapping[str, Any]


def assemble_results(
    settings: Settings,
    clients: Mapping[str, Scores],
    held_out: Mapping[str, Scores],
    history: Sequence[Record],
    **facts: Any,
) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "task": "classification",
        **settings.model_dump(include={"method", "seed", "metric", "reestimate", "restyle"}),
        **facts,
        **{metric: _summary(metric, clients, held_out) for metric in METRICS},
        "clients": clients,
        "held_out": held_out,
        "rounds": len(history),
    }


def _summary(
    metric: str, clients: Mapping[str, Scores], held_out: Mapping[str, Scores]
) -> dict[str, float | None]:
    own = [scores[metric] for scores in clients.values() if scores[metric] is not None]
    worst = max if metric in LOWER_IS_BETTER else min
    return {
        "own": mean_of_defined(own),
        "worst": worst(own, default=None),
        "shared": mean_of_defined((s["shared"] or {}).get(metric) for s in clients.values()),
        "unseen": mean_of_defined(scores[metric] for scores in held_out.values()),
    }
