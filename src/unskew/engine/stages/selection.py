"""Choosing on validation data: each site's candidate model, and the round to keep."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from unskew.engine.messages import Reply, merits
from unskew.metrics import mean_of_defined
from unskew.runs.checkpoint import Record, ServerState

FEWEST_EXAMPLES = 10
"""A site with less validation data than this borrows the federation's choice."""
FEDERATION_WEIGHT = 200
"""Otherwise the federation's scores count as this many examples beside the site's own."""

Scores = dict[str, dict[str, float | None]]
"""Per site, a `metric` and a `loss`."""


@dataclass(frozen=True)
class Choice:
    federation: int
    clients: dict[str, int]
    by_client: Scores
    """Of each site's chosen candidate."""
    candidates: int
    first: Record | None = None
    """The mean scores of the first of several candidates, such as DFL's shared model."""
    merits: tuple[float, ...] = ()
    """Of each candidate, over all sites."""

    @property
    def metric(self) -> float | None:
        return _mean(self.by_client, "metric", self.by_client)

    @property
    def loss(self) -> float | None:
        return _mean(self.by_client, "loss", self.by_client)

    def scores(self) -> Record:
        return {"validation": self.metric, "validation_loss": self.loss}

    def of(self, client: str | None) -> int:
        return self.federation if client is None else self.clients.get(client, self.federation)

    def unpack(self, client: str | None, personal_rounds: int) -> dict[str, int]:
        """For candidates that were validated anew after each of some personal rounds."""
        if not self.candidates:  # with no validation data anywhere: the last, not personalised
            return {"personal_rounds": 0, "candidate": -1}
        rounds, candidate = divmod(self.of(client), self.candidates // (personal_rounds + 1))
        return {"personal_rounds": rounds, "candidate": candidate}


def validations_in(replies: Iterable[Reply]) -> dict[str, Any]:
    return {r.client: r.values["validation"] for r in replies if "validation" in r.values}


def choose(scores: Mapping[str, Mapping[str, Any]], doubts: Sequence[float] = ()) -> Choice:
    """From each site's `count` of examples, and its `metric` and `loss` per candidate.

    `doubts` are as `Method.doubts` gives them.
    """
    if not scores:
        return Choice(-1, {}, {}, 0)
    merit = {client: merits(each) for client, each in scores.items()}
    pooled = np.average(list(merit.values()), 0, [s["count"] for s in scores.values()])
    doubt = np.resize(doubts or [0], len(pooled))  # again after each personal round
    pooled -= doubt / sum(s["count"] for s in scores.values()) ** 0.5
    picks = {}
    for client, s in scores.items():
        trusted = s["count"] >= FEWEST_EXAMPLES and None not in s["metric"]
        own = s["count"] * (merit[client] - doubt / s["count"] ** 0.5) * trusted
        picks[client] = int(np.argmax(own + FEDERATION_WEIGHT * pooled))
    first = _means(_of_picks(scores, dict.fromkeys(picks, 0)), picks) if len(pooled) > 1 else None
    best, chosen = int(np.argmax(pooled)), _of_picks(scores, picks)
    return Choice(best, picks, chosen, len(pooled), first, tuple(pooled.tolist()))


def better_round(
    best: ServerState | None, latest: ServerState, history: Sequence[Record]
) -> ServerState:
    """Ties go to the lower loss, and then to the later round.

    Rounds are compared on the sites that validated both, since a mean over other sites says
    nothing. A round that a site missed cannot win, unless the validation before it was
    incomplete too: a site that stays away must not freeze the choice.
    """
    if best is None or not best.scores:
        return latest
    validated = [record for record in history if record["validation_loss"] is not None]
    absent = [record.get("absent") for record in validated[-2:]]
    if not latest.scores or (absent[-1] and not absent[0]):
        return best
    if latest.scores.keys() <= best.scores.keys():
        now, then = (_means(state.scores, latest.scores) for state in (latest, best))
        if _merit(now) < _merit(then):
            return best
    # An absent site's last score stands in for it, so that its return does not reset the choice.
    return replace(latest, scores=best.scores | latest.scores)


def has_stalled(history: Sequence[Record], patience: int | None) -> bool:
    """Whether neither the metric nor the loss has reached a new best for `patience` rounds.

    The first candidate's count too: a private branch stalls long before the shared one does.
    """
    validated = [record for record in history if record["validation_loss"] is not None]
    if not (patience and validated):
        return False
    firsts = [record | record.get("first_candidate", {}) for record in validated]
    bests = (
        max(records, key=lambda record: _merit(record)[k])
        for records in (validated, firsts)
        for k in (0, 1)
    )
    return bool(validated[-1]["round"] - max(best["round"] for best in bests) >= patience)


def _of_picks(scores: Mapping[str, Mapping[str, Any]], picks: Mapping[str, int]) -> Scores:
    return {
        client: {key: scores[client][key][pick] for key in ("metric", "loss")}
        for client, pick in picks.items()
    }


def _merit(record: Record) -> tuple[float, float]:
    return record["validation"] or 0.0, -(record["validation_loss"] or 0.0)


def _means(scores: Scores, clients: Collection[str]) -> Record:
    return {
        "validation": _mean(scores, "metric", clients),
        "validation_loss": _mean(scores, "loss", clients),
    }


def _mean(scores: Scores, key: str, clients: Collection[str]) -> float | None:
    return mean_of_defined(scores[client][key] for client in clients)
