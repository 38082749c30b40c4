"""Should a site join? Its score alone against its score in the federation, with an interval."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

import numpy as np
from typing_extensions import TypedDict

from unskew.config.data import MOST_SPLITS
from unskew.config.layers import Config, Values, gather
from unskew.config.settings import Settings
from unskew.data import Federation, Source, concatenate
from unskew.data.floors import patients_by_class
from unskew.data.masks import or_segmentation
from unskew.engine.client.features import embed
from unskew.engine.client.folds import has_company
from unskew.engine.client.inputs import Hardware
from unskew.errors import InputError, explaining_failures
from unskew.metrics import mean_of_defined, metric_key
from unskew.metrics.uncertainty import (
    Tested,
    gain_interval,
    verdict_of,
)
from unskew.privacy.floor import FEWEST_PATIENTS
from unskew.reporting.disclosure import shown_counts
from unskew.runs.folder import ASSESSMENT, COMPARISON, REPORT, REPORT_NUMBERS
from unskew.runs.migrate import FORMAT
from unskew.runs.storage import delete, read_json, write_json
from unskew.tasks import TASKS, Task
from unskew.workflows.assess_masks import outline_splits
from unskew.workflows.assess_splits import (
    ALONE,
    JOINED,
    STRANGER,
    Model,
    Predictions,
    predict_splits,
)
from unskew.workflows.choose_settings import choose_settings
from unskew.workflows.preparation import check_out, check_tables_vacant, load_data, prepare
from unskew.workflows.report import report


class CurvePoint(TypedDict):
    """The site's scores with only some of its training examples."""

    examples: int
    alone: float | None
    joined: float | None


class SiteAssessment(TypedDict):
    """In the units of the metric. A score is None where the site has too little data for one."""

    alone: float | None
    joined: float | None
    gain: float | None
    interval: list[float] | None
    """The low and the high end of the gain's 95% interval."""
    verdict: Literal["helps", "hurts", "unclear"]
    as_stranger: float | None
    """The site's score under the shared model of the other sites."""
    value_to_others: float | None
    """What the other sites would lose without this one, on average."""
    test_counts: list[int | None]
    """For each class, the site's examples that were tested, or None for under 5 patients."""
    curve: list[CurvePoint]


@dataclass(frozen=True)
class Assessment:
    """What `assess` returns.

    Attributes:
        path: The folder of assessment.json and the report.
        metric: What the scores measure.
        splits: The number of splits.
        clients: Each site's scores and verdict, as in assessment.json.
    """

    path: Path
    metric: str
    splits: int
    clients: dict[str, SiteAssessment]


@explaining_failures()
@or_segmentation
def assess(
    source: Source,
    *,
    out: str | os.PathLike[str],
    splits: int = 5,
    config: Config = None,
    **settings: Any,
) -> Assessment:
    """Say for each site whether joining the others helps it, with `dfl-linear`.

    Each split tests another fifth of every site's groups, and trains on the rest. The interval
    counts how few examples of each class there are to test on. Masks have no closed form, so
    each split trains twice, and there is no learning curve and no score as a stranger.

    Args:
        source: The data, as for `train`. Any splits of its own are set aside.
        out: The folder for assessment.json and the report. An earlier assessment is replaced.
        splits: The number of splits, up to 100. Five test every example once.
        config: A TOML file of settings, which `settings` override.
        **settings: As for `train`. The preset is `quick` unless you give another.

    Returns:
        Each site's scores and verdict.

    Raises:
        InputError: The data or a setting is wrong, there is only one site, or `out` holds other
            work.
    """
    _check_splits(splits)
    root = Path(out)
    check_out(root, source, None)
    check_replaceable(root)
    run_config = choose_settings(_checked({"preset": "quick"} | gather(config, settings)))
    federation = load_data(source, run_config.settings)
    if len(federation.clients) < 2:
        raise InputError(f"There is only the site {min(federation.clients)}, so none to join.")
    run_config = prepare(run_config, federation)
    resolved = run_config.settings
    model = run_config.build(federation.spec, len(federation.classes), load_weights=True)
    if not (model.method.final_head or federation.spec.has_masks):
        raise _needs_training()
    as_read = federation
    if model.embedder is not None:
        federation = embed(federation, model.embedder, Hardware.for_trunk(resolved))

    if federation.spec.has_masks:
        predicted = outline_splits(run_config, federation, as_read, splits)
    else:
        predicted = predict_splits(model, federation, splits)
    clients = judge(predicted, federation, resolved.metric)
    return store(Assessment(root, resolved.metric, splits, clients), federation.classes, resolved)


def check_replaceable(root: Path) -> None:
    """Only an earlier assessment is replaced, and not another file of that name."""
    try:
        ours = {"format", "splits", "clients"} <= {*read_json(root / ASSESSMENT)}
    except (InputError, TypeError):
        ours = False
    check_tables_vacant(root, [COMPARISON], ours, "assessment")


def store(assessment: Assessment, classes: Sequence[str], settings: Settings) -> Assessment:
    stored = {key: value for key, value in vars(assessment).items() if key != "path"}
    about = {
        "task": settings.task,
        "classes": classes,
        "backbone": settings.backbone if settings.freeze else None,
    }
    delete(assessment.path, [REPORT, REPORT_NUMBERS])  # of an earlier one
    write_json(assessment.path / ASSESSMENT, {"format": FORMAT, **stored, **about})
    if settings.diagnostics:
        report(assessment.path)
    return assessment


def _checked(values: Values) -> Values:
    if values.get("method", "dfl-linear") != "dfl-linear":
        raise _needs_training()
    for key in values.keys() & {"hold_out", "init"}:
        raise InputError(f"An assessment takes no {key}: each site is a stranger in turn.")
    if values.get("epsilon"):
        raise InputError("An assessment takes no epsilon. Use `unskew compare --vary-split`.")
    if values.get("metric") == "average-precision":
        raise InputError("An assessment has no interval for average precision. Use --metric auroc.")
    if values.get("test_share") == 0:
        raise InputError("An assessment needs test data. Raise test_share.")
    return values


def _needs_training() -> InputError:
    return InputError(
        "An assessment solves dfl-linear many times. That takes a frozen backbone or vectors, and "
        "a task with a closed form. To set a trained model against training alone, use "
        "`unskew compare --vary-split` with `local`."
    )


class _Scored(NamedTuple):
    score: float | None
    tested: Tested | None


def judge(
    found: dict[str, Predictions], federation: Federation, metric: str, fewest: int = 2
) -> dict[str, SiteAssessment]:
    """A class of fewer patients than `fewest` is not scored."""
    task = TASKS[federation.spec.task]
    scores = {
        name: _scores(predictions, task, metric, fewest) for name, predictions in found.items()
    }

    def of(site: str, model: Model) -> float | None:
        return scores[site][model].score if model in scores[site] else None

    def minus(first: float | None, second: float | None) -> float | None:
        return None if first is None or second is None else first - second

    judged = {}
    for site, predictions in found.items():
        gain, interval = minus(of(site, JOINED), of(site, ALONE)), None
        joined, alone = (scores[site].get(m, _Scored(None, None)).tested for m in (JOINED, ALONE))
        if gain is not None and joined and alone:
            interval = gain_interval(metric, gain, joined, alone)
        every = concatenate(list(federation.clients[site].splits().values()))
        held, patients = every.truth, patients_by_class(every, task, len(federation.classes))
        tested = np.concatenate(predictions.truth or [held[:0]])
        counts = (task.marked(each, len(federation.classes)).sum(0) for each in (held, tested))
        judged[site] = {
            "alone": of(site, ALONE),
            "joined": of(site, JOINED),
            "gain": gain,
            "interval": interval,
            "verdict": verdict_of(*interval or (0, 0)),
            "as_stranger": of(site, STRANGER),
            "value_to_others": mean_of_defined(
                minus(of(other, JOINED), of(other, ("without", site))) for other in found
            ),
            "test_counts": shown_counts(
                (np.minimum(*counts) * (patients >= FEWEST_PATIENTS)).tolist()
            ),
            "curve": [
                {"examples": round(float(np.mean(sizes)))}
                | {kind: of(site, (kind, tenths)) for kind in ("alone", "joined")}
                for tenths, sizes in predictions.trained_on.items()
            ],
        }
    return cast(dict[str, SiteAssessment], judged)


def _scores(predictions: Predictions, task: Task, metric: str, fewest: int) -> dict[Model, _Scored]:
    """All splits are scored as one, since a single split may lack a rare class."""
    if not predictions.truth:
        return {}
    truth, groups = np.concatenate(predictions.truth), np.concatenate(predictions.groups)
    kept = has_company(truth, groups, fewest) if task.is_single_label else np.full(len(truth), True)
    truth, groups, scores = truth[kept], groups[kept], {}
    for model, parts in predictions.outputs.items():
        # With fewer parts, some split had no other site to learn from.
        if len(parts) == len(predictions.truth) and kept.any():
            outputs = np.concatenate(parts, dtype=float)[kept]
            answer = task.predicted(outputs), task.decided(outputs)
            score = task.scores(*answer, truth, metric_key(metric))[metric_key(metric)]
            scores[model] = _Scored(score, task.tested(metric, *answer, truth, groups))
    return scores


def _check_splits(splits: int) -> None:
    if not (isinstance(splits, int) and 1 <= splits <= MOST_SPLITS):
        raise InputError(f"The number of splits must be from 1 to {MOST_SPLITS}, not {splits!r}.")
