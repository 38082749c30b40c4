"""The single runs of a comparison, and the folder in which each is kept for reuse."""

import hashlib
import json
import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from unskew.analysis.summary import Draw
from unskew.config.data import DataSettings
from unskew.config.layers import Values, validate
from unskew.config.plugins import plugin_name
from unskew.config.settings import MACHINE_SETTINGS, Settings
from unskew.data import Federation, Source
from unskew.encoders.architecture import hub_model
from unskew.errors import InputError
from unskew.research.integrity import checksums, damage, file_hash
from unskew.runs.folder import RunFolder, safe_name
from unskew.runs.results_file import read_scores
from unskew.runs.run_config import RunConfig
from unskew.workflows.choose_settings import TUNED_PRESET, choose_settings
from unskew.workflows.preparation import load_data, prepare

SHARED_SETTINGS = {*DataSettings.model_fields, "seed", "metric", "hold_out"} - {"image_size"}
"""These decide what is scored and how, so every run of a comparison must share them."""


@dataclass(eq=False)
class Trial:
    label: str
    point: Values
    """Its place in the grid."""
    run_config: RunConfig
    federation: Federation
    folder: RunFolder
    _verified: bool = field(default=False, init=False)

    def __str__(self) -> str:
        settings = self.run_config.settings
        details = [f"{key}={value}" for key, value in self.point.items()]
        details += [f"without {client}" for client in settings.hold_out]
        return ", ".join([self.label, *details, f"seed {settings.seed}"])

    @property
    def setting(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.point.items())

    @property
    def draw(self) -> Draw:
        return self.run_config.settings.seed, ";".join(self.run_config.settings.hold_out)

    @property
    def finished(self) -> bool:
        """With its files intact. Reading them all is slow, so a yes is remembered."""
        self._verified = self._verified or (self.folder.finished and not damage(self.folder))
        return self._verified

    @property
    def over(self) -> bool:
        return self.finished or self.folder.diverged.exists()

    @cached_property
    def results(self) -> dict[str, Any]:
        return read_scores(self.folder)

    def validation_score(self) -> tuple[float, float]:
        if not self.finished:
            return -math.inf, 0.0
        return self.results["validation"] or 0.0, -(self.results["validation_loss"] or 0.0)


class TrialMaker:
    """Makes the trials of one comparison, which share their data and its general settings."""

    def __init__(self, source: Source, root: Path, values: Values) -> None:
        is_solved = values.get("preset") not in (None, TUNED_PRESET) and "init" not in values
        if is_solved:  # the trained rivals need all of it
            values = {"validation_share": DataSettings().validation_share} | values
        self.source, self.root, self.values = source, root, values
        general = {key: value for key, value in values.items() if key != "methods"}
        tables = validate(Settings, {"methods": values.get("methods", {})}).methods
        common = choose_settings(general | {"method": "fedavg"})
        self.common = common.with_settings(methods=tables).settings
        self._data: dict[str, Federation] = {}
        self._weights: dict[tuple[str | None, ...], list[Any]] = {}

    def data(self, settings: Settings) -> Federation:
        key = settings.model_dump_json(include={*DataSettings.model_fields, "backbone"})
        if key not in self._data:
            self._data[key] = load_data(self.source, settings, joins_columns=False)
        return self._data[key]

    def make(self, method: Any, table: Values, hold_out: tuple[str, ...], point: Values) -> Trial:
        """The first seed's trial. `table` holds the method's own settings, `point` among them."""
        label = plugin_name(method)
        tables = self.values.get("methods", {}) | {label: table}
        own = {"method": method, "methods": tables, "hold_out": hold_out}
        run_config = choose_settings(self.values | own)
        if run_config.settings.method != label and "method" not in table:
            raise InputError(
                f"These options of {label} belong to {run_config.settings.method}. Compare that "
                "method, or leave them out."
            )
        self._check_comparable(run_config.settings, label, hold_out)
        federation = self.data(run_config.settings)
        return self._filed(label, point, prepare(run_config, federation), federation)

    def reseeded(self, first: Trial, offset: int, vary_split: bool) -> Trial:
        settings, federation = first.run_config.settings, first.federation
        run_config = first.run_config.with_settings(seed=settings.seed + offset)
        if vary_split:
            run_config = run_config.with_settings(split_seed=settings.split_seed + offset)
            federation = self.data(run_config.settings)
        return self._filed(first.label, first.point, run_config, federation)

    def _filed(
        self, label: str, point: Values, run_config: RunConfig, federation: Federation
    ) -> Trial:
        """Its folder is named by all that decides the result, so it is reused only if it can be."""
        values, settings = run_config.values(), run_config.settings
        decisive = {key: values[key] for key in values.keys() - MACHINE_SETTINGS - {"threads"}}
        identity = [decisive, federation.fingerprint, run_config.code_hash(federation.spec.input)]
        identity += self._starting_weights(settings)
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:10]
        folder = RunFolder(self.root / "runs" / safe_name(label) / f"seed{settings.seed}-{digest}")
        return Trial(label, point, run_config, federation, folder)

    def _starting_weights(self, settings: Settings) -> list[Any]:
        key = settings.init, settings.weights, settings.backbone
        if key not in self._weights:
            self._weights[key] = []
            if settings.init:
                earlier = RunFolder(settings.init)
                classes = earlier.read_manifest()["classes"]
                self._weights[key] = [classes, checksums(earlier, "*.safetensors")]
            elif settings.weights:
                self._weights[key] = [file_hash(Path(settings.weights))]
            elif settings.pretrained and (hub := hub_model(settings)):
                self._weights[key] = [file_hash(file) for file in hub.weight_files()]
        return self._weights[key]

    def _check_comparable(self, settings: Settings, label: str, hold_out: tuple[str, ...]) -> None:
        common = self.common.model_copy(update={"hold_out": hold_out})
        for key in sorted(SHARED_SETTINGS):
            if getattr(settings, key) != getattr(common, key):
                raise InputError(
                    f"{key} is set for {label} alone, so its scores could not be compared. "
                    "Set it for all methods."
                )
