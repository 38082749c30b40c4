"""The runs that a folder holds, finished or not. Whatever a run lacks is empty."""

import json
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from unskew.analysis.diagnostics import CLASS_COUNTS_FILE, EXAMPLES_FILE
from unskew.analysis.summary import Draw
from unskew.config.settings import MACHINE_SETTINGS
from unskew.errors import InputError
from unskew.metrics import Cells
from unskew.runs.folder import COMPARISON, RunFolder, command_behind, safe_name
from unskew.runs.results_file import read_confusions, read_scores
from unskew.runs.storage import read_json, read_tensors
from unskew.tasks import TASKS

Json = dict[str, Any]


@dataclass(frozen=True)
class ReportedRun:
    label: str
    """Its method's name, or that of the variant in a comparison."""
    folder: RunFolder

    @cached_property
    def manifest(self) -> Json:
        return self.folder.read_manifest()

    @cached_property
    def config(self) -> Json:
        return self.folder.read_config()

    @cached_property
    def history(self) -> list[Json]:
        return self.folder.read_history()

    @cached_property
    def results(self) -> Json:
        return read_scores(self.folder) if self.folder.finished else {}

    def confusions(self) -> dict[str, Cells]:
        return read_confusions(self.folder) if self.folder.finished else {}

    def class_counts(self) -> dict[str, list[int]]:
        """Of the sites whose folders are there. Format 1 held them in diagnostics.json."""
        data = self.diagnostics.get("data", {})
        paths = {n: self.folder.client(n) / CLASS_COUNTS_FILE for n in data.get("clients", [])}
        stored = {name: read_json(path) for name, path in paths.items() if path.exists()}
        return stored or data.get("class_counts", {})

    @cached_property
    def diagnostics(self) -> Json:
        return read_json(self.folder.diagnostics) if self.folder.diagnostics.exists() else {}

    def why_not_probed(self) -> str | None:
        """Of a finished simulation that was to be probed."""
        is_due = (
            self.results and self.config.get("diagnostics") and not command_behind(self.manifest)
        )
        if "sample" in self.diagnostics or "not_probed" in self.diagnostics or not is_due:
            return self.diagnostics.get("not_probed")
        if not TASKS[self.config["task"]].is_single_label:
            return "A probe looks within a class, and this task has no single class per example."
        return "Probing failed, as a warning said at the end of the run."

    @cached_property
    def examples(self) -> dict[str, dict[str, NDArray[Any]]]:
        """Per site, what belongs to single examples."""
        clients = self.diagnostics.get("sample", {}).get("clients", [])
        paths = {client: self.folder.client(client) / EXAMPLES_FILE for client in clients}
        return {
            client: {name: value.numpy() for name, value in read_tensors(path).items()}
            for client, path in paths.items()
            if path.exists()
        }

    @property
    def draw(self) -> Draw:
        return self.config["seed"], ";".join(self.config["hold_out"])


Methods = dict[str, list[ReportedRun]]


def read_methods(root: Path) -> Methods:
    """The runs of each method, in a run folder or a comparison."""
    folder, listing = RunFolder(root), root / COMPARISON
    if folder.started:
        runs = [ReportedRun(_method_of(folder), folder)]
    elif listing.exists() and (listed := read_json(listing)["runs"]):
        runs = [ReportedRun(run["method"], RunFolder(_inside(root, run["run"]))) for run in listed]
    else:
        runs = _runs_so_far(root)
    methods: Methods = defaultdict(list)
    for run in runs:
        methods[run.label].append(run)
    return dict(methods)


def planned_runs(root: Path) -> tuple[list[Draw], list[str]]:
    """The draws and the methods that a comparison should have, where it has recorded them."""
    listing = read_json(root / COMPARISON) if (root / COMPARISON).exists() else {}
    draws = [(seed, hold_out) for seed, hold_out in listing.get("planned", [])]
    return draws, list(listing.get("methods", []))


def diverged_runs(root: Path) -> list[str]:
    """The runs that a comparison left out."""
    if (listing := root / COMPARISON).exists():
        return list(read_json(listing).get("diverged", []))
    marks = sorted(root.glob("runs/*/*/diverged.txt"))
    return [mark.parent.relative_to(root).as_posix() for mark in marks]


def _inside(root: Path, relative: str) -> Path:
    """A folder is data, so it must not bring other folders into a report that gets mailed."""
    if Path(relative).is_absolute() or ".." in Path(relative).parts:
        raise InputError(f"{root} names {relative!r}, which lies outside it.")
    return root / relative


def _runs_so_far(root: Path) -> list[ReportedRun]:
    """Of each method's settings, those with the most seeds, and then the best validation."""
    tried: dict[tuple[str, str], dict[str, list[ReportedRun]]] = defaultdict(dict)
    for manifest in sorted(root.glob("runs/*/*/run.json")):
        folder = RunFolder(manifest.parent)
        method, parent = _method_of(folder), folder.path.parent.name
        run = ReportedRun(method if safe_name(method) == parent else parent, folder)
        decisive = {k: v for k, v in run.config.items() if k not in {"seed", *MACHINE_SETTINGS}}
        setting = json.dumps([decisive, run.manifest["data"], run.manifest["code"]], sort_keys=True)
        tried[run.label, run.draw[1]].setdefault(setting, []).append(run)

    def standing(runs: list[ReportedRun]) -> tuple[int, float]:
        return len(runs), runs[0].results.get("validation") or 0.0

    return [run for settings in tried.values() for run in max(settings.values(), key=standing)]


def _method_of(folder: RunFolder) -> str:
    return str(folder.read_config()["method"])
