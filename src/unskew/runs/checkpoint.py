"""The server's progress, and its checkpoint. Sites' states are snapshots that it names."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from unskew.runs import migrate
from unskew.runs.folder import RunFolder
from unskew.runs.storage import (
    damaged,
    read_json,
    read_tensors,
    write_json,
    write_tensors,
    write_text,
)
from unskew.tensors import Tensors

Record = dict[str, Any]
"""One line of metrics.jsonl."""


@dataclass(frozen=True)
class ServerState:
    """The whole federation after a round."""

    round: int
    server: Tensors
    versions: dict[str, int]
    """For each site that has private state, the round that made it."""
    scores: dict[str, dict[str, float | None]] = field(default_factory=dict)
    """Of the best round: each site's validation `metric` and `loss`."""


@dataclass(frozen=True)
class Checkpoint:
    now: ServerState
    best: ServerState | None = None
    history: tuple[Record, ...] = ()

    def states(self) -> list[ServerState]:
        return [self.now] if self.best is None else [self.now, self.best]


def save_checkpoint(folder: RunFolder, progress: Checkpoint) -> None:
    """Writes only the states that are new. Replacing progress.json is what commits them."""
    files = {folder.checkpoint / f"server-{s.round}.safetensors": s for s in progress.states()}
    committed = _committed_rounds(folder)
    for path, state in files.items():
        if state.round not in committed:
            write_tensors(path, state.server)
    write_history(folder, progress.history)
    states = [
        {"round": s.round, "versions": s.versions, "scores": s.scores} for s in progress.states()
    ]
    write_json(folder.checkpoint / "progress.json", states)
    for path in set(folder.checkpoint.glob("server-*")) - set(files):
        path.unlink()


def load_checkpoint(folder: RunFolder) -> Checkpoint | None:
    states = [
        ServerState(
            server=read_tensors(folder.checkpoint / f"server-{s['round']}.safetensors"), **s
        )
        for s in _committed(folder)
    ]
    if not states:
        return None
    now, *best = states
    history = folder.read_history(at_least=now.round)[: now.round]
    if best and not best[0].scores and history[best[0].round - 1]["validation_loss"] is not None:
        scores = migrate.best_scores(history[best[0].round - 1], folder.read_manifest()["clients"])
        best = [replace(best[0], scores=scores)]
    return Checkpoint(now, best[0] if best else None, tuple(history))


def write_history(folder: RunFolder, history: tuple[Record, ...]) -> None:
    write_text(folder.metrics, "".join(json.dumps(record) + "\n" for record in history))


def _committed(folder: RunFolder) -> list[dict[str, Any]]:
    path = folder.checkpoint / "progress.json"
    if not path.exists():
        return []
    match states := read_json(path):
        case [{"round": int(), "versions": dict()}, *_]:
            return list(states)
    raise damaged(path, "it names no round")


def _committed_rounds(folder: RunFolder) -> set[int]:
    return {state["round"] for state in _committed(folder)}
