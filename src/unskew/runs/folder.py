"""Where each thing lies in a run folder. docs/run-folder.md describes the format."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from unskew.config.files import Values, read_toml
from unskew.errors import InputError
from unskew.runs.files import read_json
from unskew.runs.lock import locked
from unskew.runs.results_file import read_results

FORMAT = 2
"""What this release writes. It also reads every earlier format."""

# What marks a folder as a run's, a comparison's or a reproduction's. Each can have a report.
MANIFEST, COMPARISON, REPRODUCTION = "run.json", "comparison.json", "reproduction.json"
REPORT, REPORT_NUMBERS = "report.html", "report.json"


def safe_name(name: str) -> str:
    """One path component for any name, distinct even where the file system ignores case."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,59}", name):
        return name
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:10]
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:40]}+{digest}"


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
        self.results = self.path / "results.json"
        self.diverged = self.path / "diverged.txt"
        self.diagnostics = self.path / "diagnostics.json"
        self.report = self.path / REPORT
        self.report_numbers = self.path / REPORT_NUMBERS
        self.clients = self.path / "clients"

    def client(self, name: str) -> Path:
        return self.clients / safe_name(name)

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
        manifest: dict[str, Any] = read_json(self.manifest)
        check_format(manifest, self.path)
        return manifest

    def read_config(self) -> Values:
        """Format 1 names no edition, since there was only one."""
        first_edition = {"edition": 1} if self.read_manifest()["format"] == 1 else {}
        return first_edition | read_toml(self.config)

    def read_results(self) -> dict[str, Any]:
        return read_results(self)

    def read_history(self) -> list[dict[str, Any]]:
        lines = self.metrics.read_bytes().splitlines() if self.metrics.exists() else []
        try:
            return [json.loads(line) for line in lines]
        except ValueError as error:
            raise InputError(f"{self.metrics} is damaged: {error}") from None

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

    def clear(self) -> None:
        """Remove the files of a run, and leave any that the user put beside them."""
        self.checkpoint.mkdir(exist_ok=True)
        mark = self.checkpoint / ".starting"
        mark.touch()
        files = [self.manifest, self.results, self.config, self.initial, self.trunk, self.metrics]
        files += [self.shared, self.diverged, self.diagnostics, self.report, self.report_numbers]
        for file in [*files, *set(self.checkpoint.iterdir()) - {mark}]:
            file.unlink(missing_ok=True)
        shutil.rmtree(self.clients, ignore_errors=True)

    def drop_checkpoints(self) -> None:
        """A finished run needs none."""
        shutil.rmtree(self.checkpoint, ignore_errors=True)
        for file in [*self.clients.glob("*/state-*"), *self.path.rglob(".*.partial")]:
            file.unlink()

    def _visible_entries(self) -> Iterator[Path]:
        return (entry for entry in self.path.iterdir() if not entry.name.startswith("."))
