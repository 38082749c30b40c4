"""Where each thing lies in a run folder. docs/files.md describes the format."""

import hashlib
import json
import os
import re
import shutil
import time
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from unskew.config.layers import Values
from unskew.errors import InputError
from unskew.runs import migrate
from unskew.runs.config_file import read_config
from unskew.runs.lock import locked
from unskew.runs.migrate import FORMAT
from unskew.runs.results_file import read_results
from unskew.runs.storage import PARTIAL, damaged, delete, link, read_json, write_json

# What marks a folder as holding each kind of work. Each can have a report.
MANIFEST, COMPARISON, REPRODUCTION = "run.json", "comparison.json", "reproduction.json"
ASSESSMENT = "assessment.json"
REGRESSION = "regression.json"
REPORT, REPORT_NUMBERS = "report.html", "report.json"

SUCCESSOR = "unfinished-successor"
"""Where a run trains while the finished one that it will replace goes on answering."""

# All that a run makes, which is all that replacing it may delete. A new kind of file belongs here.
_FOR_CLIENTS = (
    *("model.safetensors", "splits.csv", "predictions.csv", "calibration.json", "answers.csv"),
    *("answers.json", "familiarity.safetensors", "confusion.json", "tested.safetensors"),
    *("features.f32", "features.json", "others.safetensors", "trained.json", "class-counts.json"),
    *("examples.safetensors", "cases.safetensors", "tested-shared.safetensors"),
    *("ledger/ledger.json", "ledger/.*lock", "ledger/*/*.safetensors"),
)
_WHILE_TRAINING = (
    *("checkpoint/progress.json", "checkpoint/scores.json", "checkpoint/server-*.safetensors"),
    f"**/{PARTIAL}",
)
_STATES = "state-*.safetensors"
_FILES = (
    *("results.json", MANIFEST, "config.toml", "metrics.jsonl", "diagnostics.json", "diverged.txt"),
    *(f"{name}.safetensors" for name in ("initial", "trunk", "shared", "pooled")),
    *(REPORT, REPORT_NUMBERS, "incidents.jsonl", ".farewell.json"),
    *("tensorboard/events.out.tfevents.*", *_WHILE_TRAINING),
)
_STARTING = "checkpoint/.starting"
"""Marks a folder as a run's while it has no run.json, and lists the sites' folders meanwhile."""

_RESERVED_ON_WINDOWS = re.compile(r"con|prn|aux|nul|(com|lpt)[0-9]")


def safe_name(name: str) -> str:
    """One path component for any name, distinct even where the file system ignores case."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,59}", name) and not _RESERVED_ON_WINDOWS.fullmatch(name):
        return name
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:10]
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:40]}+{digest}"


def folder_for(name: str, parent: Path) -> Path:
    """A name that Windows reserves stays as it is, where such a folder exists."""
    is_older = _RESERVED_ON_WINDOWS.fullmatch(name) and (parent / name).is_dir()
    return parent / (name if is_older else safe_name(name))


def check_format(stored: dict[str, Any], where: Path) -> None:
    if stored.get("format") not in range(1, FORMAT + 1):
        raise InputError(
            f"{where} has format {stored.get('format')}, and this version of unskew reads "
            f"formats up to {FORMAT}. Upgrade unskew."
        )


def command_behind(manifest: dict[str, Any]) -> str | None:
    """The command that made a run which `resume` cannot continue."""
    commands = {"deployment": "unskew deploy", "adapted": "unskew adapt --overwrite"}
    return next((command for key, command in commands.items() if key in manifest["data"]), None)


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.manifest = self.path / MANIFEST
        self.config = self.path / "config.toml"
        self.initial = self.path / "initial.safetensors"
        self.trunk = self.path / "trunk.safetensors"
        self.checkpoint = self.path / "checkpoint"
        self.metrics = self.path / "metrics.jsonl"
        self.shared = self.path / "shared.safetensors"
        self.pooled = self.path / "pooled.safetensors"
        self.results = self.path / "results.json"
        self.diverged = self.path / "diverged.txt"
        self.diagnostics = self.path / "diagnostics.json"
        self.report = self.path / REPORT
        self.report_numbers = self.path / REPORT_NUMBERS
        self.events = self.path / "tensorboard"
        self.clients = self.path / "clients"

    def client(self, name: str) -> Path:
        return folder_for(name, self.clients)

    def client_model(self, name: str) -> Path:
        return self.client(name) / "model.safetensors"

    @property
    def started(self) -> bool:
        return self.manifest.exists()

    @property
    def finished(self) -> bool:
        return self.results.exists()

    def read_manifest(self) -> dict[str, Any]:
        if not self.started:
            raise InputError(f"{self.path} is not a run folder: it has no run.json.")
        manifest = read_json(self.manifest)
        if not isinstance(manifest, dict) or "format" not in manifest:
            raise damaged(self.manifest, "it names no format")
        check_format(manifest, self.path)
        if missing := {"classes", "clients", "input", "data", "code"} - manifest.keys():
            raise damaged(self.manifest, f"it lacks `{min(missing)}`")
        return migrate.manifest(manifest)

    def read_config(self) -> Values:
        return read_config(self.config, self.read_manifest())

    def read_results(self) -> dict[str, Any]:
        return read_results(self)

    def read_history(self, at_least: int = 0) -> list[dict[str, Any]]:
        """`at_least` is the number of rounds that a checkpoint knows to be done."""
        rounds = read_json(self.results).get("rounds", 0) if self.finished else at_least
        lines = self.metrics.read_bytes().splitlines() if self.metrics.exists() else []
        try:
            history = [json.loads(line) for line in lines]
        except ValueError as error:
            raise damaged(self.metrics, error) from None
        if len(history) < rounds:
            raise damaged(self.metrics, f"it holds {len(history)} of {rounds} rounds")
        return history

    @property
    def home(self) -> "RunFolder":
        """The folder that the user named."""
        return RunFolder(self.path.parent) if self.path.name == SUCCESSOR else self

    def latest(self) -> "RunFolder":
        """The run to go on with."""
        return self._successor if self._successor.started else self

    def current(self) -> "RunFolder":
        """The run that answers. While a successor moves in, only its own folder is whole."""
        return self._successor if self._is_succeeded and not self.finished else self

    def for_new_run(self) -> "RunFolder":
        """Where a new run trains. The caller holds the lock, and calls `take_over` at its end."""
        self._drop_successor()
        return self._successor if self.finished else self

    def take_over(self) -> None:
        """Put a finished successor in this run's place. If this is cut short, it can be redone."""
        if not self._is_succeeded:
            return
        new = self._successor
        self.clear()
        marks = [new.manifest, new.results]  # last, since they say that the run is there
        for entry in [*sorted(set(new.path.rglob("*")) - {*marks}), *marks]:
            target = self.path / entry.relative_to(new.path)
            if entry.is_dir():
                target.mkdir(entry.stat().st_mode, exist_ok=True)
            elif entry.name != ".lock":
                link(entry, target)
        self.drop_checkpoints()
        self._drop_successor()

    @contextmanager
    def locked(self) -> Iterator[None]:
        with locked(self.path):
            self.take_over()  # if the last holder was killed before it could
            yield

    def how_to_go_on(self) -> str:
        command = command_behind(self.read_manifest()) or f"unskew resume {self.home.path}"
        return f"Continue it with `{command}`."

    def check_vacant(self, overwrite: bool) -> None:
        """Refuse to start a run where it would destroy something."""
        run, latest = self.current(), self.latest()
        # Other programs write a run.json too.
        ours = (run.started and run.initial.exists()) or (self.path / _STARTING).exists()
        if not ours and self.path.is_dir() and any(self._visible_entries()):
            raise InputError(f"{self.path} is not empty and holds no run. Choose another --out.")
        if run.started and not overwrite:
            state = "a finished run" if run.finished else "an unfinished run"
            state += " and its unfinished successor" * (run.finished and not latest.finished)
            advice = "" if latest.finished else f"{latest.how_to_go_on()} "
            raise InputError(
                f"{self.path} holds {state}. {advice}"
                "To start anew, choose another --out or pass --overwrite."
            )

    @contextmanager
    def replaced(self) -> Iterator["RunFolder"]:
        """A folder for a whole run that cannot be resumed, so that a failure leaves no trace."""
        draft = RunFolder(self.path / ".unskew-draft")
        shutil.rmtree(draft.path, ignore_errors=True)
        try:
            yield draft
            self._drop_successor()
            draft.path.rename(self._successor.path)
            self.take_over()
        finally:
            shutil.rmtree(draft.path, ignore_errors=True)

    def clear(self) -> None:
        """Remove the files of a run, and leave any that the user put among them."""
        self.checkpoint.mkdir(parents=True, exist_ok=True)
        (self.path / _STARTING).touch()
        own = self._client_folders()
        write_json(self.path / _STARTING, own)
        private = (f"clients/{each}/{name}" for each in own for name in (*_FOR_CLIENTS, _STATES))
        delete(self.path, [*_FILES, *private])

    def drop_checkpoints(self) -> None:
        """A finished run needs none."""
        states = (f"clients/{each}/{_STATES}" for each in self._client_folders())
        delete(self.path, [*_WHILE_TRAINING, *states, _STARTING])

    def _client_folders(self) -> list[str]:
        """Those that the run recorded, as far as its records can be read. A copy is the user's."""
        unreadable = (InputError, OSError, ValueError, LookupError, TypeError)
        names: set[str] = set()
        with suppress(*unreadable):
            names.update(read_json(self.path / _STARTING))
        with suppress(*unreadable):
            names.update(self.client(name).name for name in read_json(self.manifest)["clients"])
        with suppress(*unreadable):
            held_out = tomllib.loads(self.config.read_text("utf-8"))["hold_out"]
            names.update(self.client(name).name for name in held_out)
        folders = [folder for folder in self.clients.glob("*") if folder.is_dir()]
        for folder in folders:
            with suppress(*unreadable):  # a site of the run that this one started from
                names.add(self.client(read_json(folder / "trained.json")["client"]).name)
            if all(file.match(_STATES) or file.match(PARTIAL) for file in folder.glob("*")):
                names.add(folder.name)  # of a start that was cut short before run.json
        return sorted(folder.name for folder in folders if folder.name in names)

    @property
    def _successor(self) -> "RunFolder":
        return RunFolder(self.path / SUCCESSOR)

    @property
    def _is_succeeded(self) -> bool:
        return self._successor.started and self._successor.finished

    def _drop_successor(self) -> None:
        self._successor.manifest.unlink(missing_ok=True)  # first, so that the rest is no run
        shutil.rmtree(self._successor.path, ignore_errors=True)

    def _visible_entries(self) -> Iterator[Path]:
        return (entry for entry in self.path.iterdir() if not entry.name.startswith("."))


def new_folder(parent: Path, name: str) -> Path:
    """One that does not exist yet, with the time after its name."""
    name = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    places = (parent / (f"{name}-{number}" if number > 1 else name) for number in count(1))
    return next(place for place in places if not place.exists())
