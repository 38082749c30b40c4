"""The server's progress, and its checkpoint. Clients' states are snapshots that it names."""

import json
from dataclasses import dataclass, field
from typing import Any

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
    """For each client that has private state, the round that made it."""
    scores: dict[str, dict[str, float | None]] = field(default_factory=dict)
    """Of the best round: each client's validation `metric` and `loss`."""


@dataclass(frozen=True)
class Checkpoint:
    now: ServerState
    best: ServerState | None = None
    history: tuple[Record, ...] = ()

    def stages(self) -> list[ServerState]:
        return [self.now] if self.best is None else [self.now, self.best]


def save_checkpoint(folder: RunFolder, progress: Checkpoint) -> None:
    """Writes only the stages that are new. Replacing progress.json is what commits them."""
    files = {folder.checkpoint / f"server-{s.round}.safetensors": s for s in progress.stages()}
    committed = _committed_rounds(folder)
    for path, stage in files.items():
        if stage.round not in committed:
            write_tensors(path, stage.server)
    write_history(folder, progress.history)
    stages = [
        {"round": s.round, "versions": s.versions, "scores": s.scores} for s in progress.stages()
    ]
    write_json(folder.checkpoint / "progress.json", stages)
    for path in set(folder.checkpoint.glob("server-*")) - set(files):
        path.unlink()


def load_checkpoint(folder: RunFolder) -> Checkpoint | None:
    stages = [
        ServerState(
            server=read_tensors(folder.checkpoint / f"server-{s['round']}.safetensors"), **s
        )
        for s in _committed(folder)
    ]
    if not stages:
        return None
    now, *best = stages
    history = folder.read_history(at_least=now.round)[: now.round]
    return Checkpoint(now, best[0] if best else None, tuple(history))


def write_history(folder: RunFolder, history: tuple[Record, ...]) -> None:
    write_text(folder.metrics, "".join(json.dumps(record) + "\n" for record in history))


def _committed(folder: RunFolder) -> list[dict[str, Any]]:
    path = folder.checkpoint / "progress.json"
    if not path.exists():
        return []
    match stages := read_json(path):
        case [{"round": int(), "versions": dict()}, *_]:
            return list(stages)
    raise damaged(path, "it names no round")


def _committed_rounds(folder: RunFolder) -> set[int]:
    return {stage["round"] for stage in _committed(folder)}
