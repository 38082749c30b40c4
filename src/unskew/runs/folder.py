"""Where each thing lies in a run folder. docs/run-folder.md describes the format."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from unskew.config.files import Values
from unskew.errors import InputError
from unskew.runs.config_file import read_config
from unskew.runs.files import damaged, read_json
from unskew.runs.lock import locked
from unskew.runs.results_file import read_results

FORMAT = 2
"""What this release writes. It also reads every earlier format."""

# What marks a folder as holding each kind of work. Each can have a report.
MANIFEST, COMPARISON, REPRODUCTION = "run.json", "comparison.json", "reproduction.json"
ASSESSMENT = "assessment.json"
REPORT, REPORT_NUMBERS = "report.html", "report.json"

_RESERVED_ON_WINDOWS = re.compile(r"con|prn|aux|nul|(com|lpt)[0-9]")


def safe_name(name: str) -> str:
    """One path component for any name, distinct even where the file system ignores case."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,59}", name) and not _RESERVED_ON_WINDOWS.fullmatch(name):
        return name
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:10]
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:40]}+{digest}"


def folder_for(name: str, parent: Path) -> Path:
    """The first release used a name that Windows reserves as it was."""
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
        return manifest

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

    def locked(self) -> AbstractContextManager[None]:
        return locked(self.path)

    def how_to_go_on(self) -> str:
        command = command_behind(self.read_manifest()) or f"unskew resume {self.path}"
        return f"Continue it with `{command}`."

    def check_vacant(self, overwrite: bool) -> None:
        """Refuse to start a run where it would destroy something."""
        if self.started and not overwrite:
            state = "a finished run" if self.finished else "an unfinished run"
            advice = "" if self.finished else f"{self.how_to_go_on()} "
            raise InputError(
                f"{self.path} holds {state}. {advice}"
                "To start anew, choose another --out or pass --overwrite."
            )
        # A start that was killed before it wrote run.json leaves this mark.
        ours = self.started or self.checkpoint.joinpath(".starting").exists()
        if not ours and self.path.is_dir() and any(self._visible_entries()):
            raise InputError(f"{self.path} is not empty and holds no run. Choose another --out.")

    @contextmanager
    def replaced(self) -> Iterator["RunFolder"]:
        """A folder to write a new run's first files in. Any old run stays until all are there."""
        draft = RunFolder(self.path / ".draft")
        shutil.rmtree(draft.path, ignore_errors=True)
        try:
            yield draft
            self.clear()
            # run.json comes last, since it marks the run as started.
            for entry in sorted(draft.path.iterdir(), key=lambda each: each == draft.manifest):
                entry.replace(self.path / entry.name)
        finally:
            shutil.rmtree(draft.path, ignore_errors=True)

    def clear(self) -> None:
        """Remove the files of a run, and leave any that the user put beside them."""
        self.checkpoint.mkdir(exist_ok=True)
        mark = self.checkpoint / ".starting"
        mark.touch()
        files = [self.manifest, self.results, self.config, self.initial, self.trunk, self.metrics]
        files += [self.shared, self.diverged, self.diagnostics, self.report, self.report_numbers]
        for file in [*files, self.pooled, *set(self.checkpoint.iterdir()) - {mark}]:
            file.unlink(missing_ok=True)
        shutil.rmtree(self.clients, ignore_errors=True)
        for file in self.events.glob("events.out.tfevents.*"):
            file.unlink()

    def drop_checkpoints(self) -> None:
        """A finished run needs none."""
        shutil.rmtree(self.checkpoint, ignore_errors=True)
        for file in [*self.clients.glob("*/state-*"), *self.path.rglob(".*.partial")]:
            file.unlink()

    def _visible_entries(self) -> Iterator[Path]:
        return (entry for entry in self.path.iterdir() if not entry.name.startswith("."))
