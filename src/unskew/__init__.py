"""Federated learning for sites whose data looks different."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from unskew import progress as progress  # now, since it notes the time
from unskew.errors import InputError, UnskewError, UnskewWarning

if TYPE_CHECKING:
    from unskew import deploy as deploy
    from unskew.analysis.inspection import inspect as inspect
    from unskew.heads import Head as Head
    from unskew.inputs import Input as Input
    from unskew.methods.contract import Method as Method
    from unskew.methods.contract import ModelSpec as ModelSpec
    from unskew.methods.exchange import Exchange as Exchange
    from unskew.methods.exchange import Exchanges as Exchanges
    from unskew.methods.exchange import LocalResult as LocalResult
    from unskew.methods.exchange import Part as Part
    from unskew.methods.exchange import Update as Update
    from unskew.methods.phase import Batch as Batch
    from unskew.methods.phase import Phase as Phase
    from unskew.research.comparison import compare as compare
    from unskew.research.reproduction import reproduce as reproduce
    from unskew.research.tables import table as table
    from unskew.tasks import Task as Task
    from unskew.tensors import prefixed as prefixed
    from unskew.tensors import section as section
    from unskew.tensors import weights_in as weights_in
    from unskew.workflows.adaptation import adapt as adapt
    from unskew.workflows.assess import assess as assess
    from unskew.workflows.export import export as export
    from unskew.workflows.forgetting import forget as forget
    from unskew.workflows.prediction import evaluate as evaluate
    from unskew.workflows.prediction import predict as predict
    from unskew.workflows.regress import regress as regress
    from unskew.workflows.report import report as report
    from unskew.workflows.run import Run as Run
    from unskew.workflows.run import load as load
    from unskew.workflows.train import resume as resume
    from unskew.workflows.train import train as train


# The libraries read these as they are imported.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    ORT_DISABLE_TELEMETRY="1",
    WANDB_ERROR_REPORTING="false",
)

# Imported on first use, because PyTorch takes seconds and `unskew --help` must not wait for it.
_HOMES = {
    "Batch": "methods.phase",
    "Exchange": "methods.exchange",
    "Exchanges": "methods.exchange",
    "Head": "heads",
    "Input": "inputs",
    "LocalResult": "methods.exchange",
    "Method": "methods.contract",
    "ModelSpec": "methods.contract",
    "Part": "methods.exchange",
    "Phase": "methods.phase",
    "Run": "workflows.run",
    "Task": "tasks",
    "Update": "methods.exchange",
    "adapt": "workflows.adaptation",
    "assess": "workflows.assess",
    "compare": "research.comparison",
    "evaluate": "workflows.prediction",
    "export": "workflows.export",
    "forget": "workflows.forgetting",
    "inspect": "analysis.inspection",
    "load": "workflows.run",
    "predict": "workflows.prediction",
    "prefixed": "tensors",
    "regress": "workflows.regress",
    "report": "workflows.report",
    "reproduce": "research.reproduction",
    "resume": "workflows.train",
    "section": "tensors",
    "table": "research.tables",
    "train": "workflows.train",
    "weights_in": "tensors",
}

__all__ = ["InputError", "UnskewError", "UnskewWarning"]
__all__ += _HOMES


def __getattr__(name: str) -> Any:
    if name == "deploy":
        return import_module("unskew.deploy")
    if name not in _HOMES:
        raise AttributeError(f"module 'unskew' has no attribute {name!r}")
    return getattr(import_module(f"unskew.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
