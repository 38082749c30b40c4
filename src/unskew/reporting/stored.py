"""The runs that a folder holds, finished or not. Whatever a run lacks is empty."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from unskew.analysis.diagnostics import CLASS_COUNTS_FILE, EXAMPLES_FILE
from unskew.analysis.pairing import Pairing
from unskew.analysis.summary import Draw, MethodScores, figures_of, summarise
from unskew.config.settings import MACHINE_SETTINGS
from unskew.errors import InputError
from unskew.metrics import Cells, metric_key
from unskew.runs import migrate
from unskew.runs.answers_file import read_answers
from unskew.runs.folder import COMPARISON, RunFolder, command_behind, safe_name
from unskew.runs.results_file import read_confusions, read_scores
from unskew.runs.storage import read_json, read_tensors
from unskew.tasks import TASKS, Task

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

    def tested_patients(self) -> Counter[int]:
        """By class, over the sites whose folders are there."""
        patients: Counter[int] = Counter()
        for site in self.results["clients"]:
            for name, found in (
                (read_answers(self.folder.client(site)) or {}).get("classes", {}).items()
            ):
                if share := found["sensitivity"]:
                    patients[self.manifest["classes"].index(name)] += share.get(
                        "patients", share["of"]
                    )
        return patients

    def class_counts(self) -> dict[str, list[int]]:
        """Of the sites whose folders are there."""
        sites = self.diagnostics.get("data", {}).get("clients", [])
        paths = {site: self.folder.client(site) / CLASS_COUNTS_FILE for site in sites}
        stored = {site: read_json(path) for site, path in paths.items() if path.exists()}
        return stored or migrate.class_counts(self.diagnostics)

    @cached_property
    def diagnostics(self) -> Json:
        path = self.folder.diagnostics
        return migrate.diagnostics(read_json(path)) if path.exists() else {}

    def why_not_probed(self) -> str | None:
        """Of a finished simulation that was to be probed."""
        is_due = (
            self.results and self.config.get("diagnostics") and not command_behind(self.manifest)
        )
        if "sample" in self.diagnostics or "not_probed" in self.diagnostics or not is_due:
            return self.diagnostics.get("not_probed")
        if not self.task.is_single_label:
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

    @property
    def task(self) -> Task:
        return TASKS[self.config["task"]]

    def row(self, metric: str) -> Json:
        """Of a finished run, for `summarise`."""
        seed, hold_out = self.draw
        figures = figures_of(self.results, metric)
        return {"method": self.label, "seed": seed, "hold_out": hold_out} | figures


Methods = dict[str, list[ReportedRun]]


class StoredComparison:
    """What comparison.json lists. Until that is written, only the diverged runs are known."""

    def __init__(self, root: Path) -> None:
        if (root / COMPARISON).exists():
            self.summary = migrate.comparison(read_json(root / COMPARISON))
        else:
            marks = sorted(root.glob("runs/*/*/diverged.txt"))
            diverged = [mark.parent.relative_to(root).as_posix() for mark in marks]
            self.summary = {"planned": [], "methods": {}, "diverged": diverged, "runs": []}
        self.planned: list[Draw] = [(seed, hold_out) for seed, hold_out in self.summary["planned"]]
        self.runs = [
            ReportedRun(run["method"], RunFolder(_inside(root, run["run"])))
            for run in self.summary["runs"]
        ]
        self.methods = _by_label(self.runs)

    def scores(self, metric: str) -> dict[str, MethodScores]:
        rows = [run.row(metric) for run in self.runs]
        # The records are of the comparison's own metric.
        methods = self.methods if metric == self.summary.get("metric") else {}
        pairing = Pairing(metric, {m: {r.draw: r.folder for r in methods[m]} for m in methods})
        return summarise(rows, (), self.planned, self.summary["methods"], pairing.error)["methods"]


def read_methods(root: Path) -> Methods:
    """The runs of each method, in a run folder or a comparison."""
    if (folder := RunFolder(root)).started:
        return _by_label([ReportedRun(folder.read_config()["method"], folder)])
    return StoredComparison(root).methods or _by_label(_runs_so_far(root))


def site_scores(runs: Iterable[ReportedRun], metric: str) -> dict[str, dict[Draw, float]]:
    """Empty for a site that has none."""
    scores: dict[str, dict[Draw, float]] = defaultdict(dict)
    for run in runs:
        for site, own in run.results.get("clients", {}).items():
            if (value := own[metric_key(metric)]) is not None:
                scores[site][run.draw] = value
    return scores


def _by_label(runs: Iterable[ReportedRun]) -> Methods:
    methods: Methods = {}
    for run in runs:
        methods.setdefault(run.label, []).append(run)
    return methods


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
        method, parent = folder.read_config()["method"], folder.path.parent.name
        run = ReportedRun(method if safe_name(method) == parent else parent, folder)
        decisive = {k: v for k, v in run.config.items() if k not in {"seed", *MACHINE_SETTINGS}}
        setting = json.dumps([decisive, run.manifest["data"], run.manifest["code"]], sort_keys=True)
        tried[run.label, run.draw[1]].setdefault(setting, []).append(run)

    def standing(runs: list[ReportedRun]) -> tuple[int, float]:
        return len(runs), runs[0].results.get("validation") or 0.0

    return [run for settings in tried.values() for run in max(settings.values(), key=standing)]
