"""What results.json holds: the sites' scores, and the four figures that sum up each metric."""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict

from unskew.config.settings import Settings
from unskew.evaluation.estimate import Estimate
from unskew.metrics import mean_of_defined
from unskew.runs.checkpoint import Record
from unskew.runs.migrate import FORMAT
from unskew.tasks import TASKS, Task


class Scores(TypedDict):
    """One model on one site's examples, in fractions. An undefined score is None."""

    accuracy: float | None
    balanced_accuracy: float | None
    macro_f1: float | None
    auroc: float | None
    calibration_error: float | None
    average_precision: NotRequired[float | None]
    """Of a multi-label task."""
    r2: NotRequired[float | None]
    """Of a regression; likewise `rmse`, which is in the target's units."""
    rmse: NotRequired[float | None]
    dice: NotRequired[float | None]
    """Of segmentation; likewise `hd95`, which is in pixels, or for volumes in mm."""
    hd95: NotRequired[float | None]


class ClientScores(Scores):
    """A site's own model on its test data."""

    confusion: list[list[int]] | None
    """A row per true class and a column per predicted one. None without the site's folder, and
    if a real site withheld any count."""
    train: int
    """The number of examples in this split; likewise `validation` and `test`."""
    validation: int
    test: int
    shared: Scores | None
    """The shared model on the same data, if the method makes one."""
    estimate: NotRequired[Estimate | None]
    """The headline. None where a real site keeps it, and absent from an earlier release's run."""
    personal_rounds: NotRequired[int]
    """What validation chose for this site; likewise `candidate`."""
    candidate: NotRequired[int]
    kept_shared: NotRequired[bool]
    """True if the few labels of a site that joined showed that the shared model suits it."""
    unlabelled: NotRequired[int]
    """The number of examples that a site without labels adapted to."""
    centred: NotRequired[bool]
    """True if that site's offset was taken out of a closed form, and False if it showed none."""


class HeldOutScores(Scores):
    """The shared model on all the data of a site that never trained."""

    confusion: list[list[int]] | None
    examples: int


class Figures(TypedDict):
    """One metric over the sites. `Results.left_out` names any that a figure lacks."""

    own: float | None
    """The mean over sites of their own models' scores."""
    worst: float | None
    """The worst of those scores."""
    shared: float | None
    """The mean over sites of the shared model's scores."""
    unseen: float | None
    """The mean over held-out sites of the shared model's scores."""


class Results(TypedDict):
    """The content of results.json, as a plain dictionary."""

    format: int
    task: str
    method: str
    seed: int
    metric: str
    reestimate: bool
    restyle: bool
    rounds: int
    selected_round: int
    choice: dict[str, int]
    """The `personal_rounds` and the `candidate` that suit the federation as a whole."""
    validation: float | None
    """The metric of the kept models on validation data."""
    validation_loss: float | None
    steps: int
    seconds: float
    megabytes: float
    """Sent and received in the rounds, over all sites."""
    adapted: NotRequired[bool]
    pooled: NotRequired[bool]
    """Whether the run keeps the sites' summed moments, in pooled.safetensors."""
    privacy: NotRequired[dict[str, Any]]
    """Of a private run: its `epsilon`, its `delta`, and the `unit`, an example or a group."""
    accuracy: Figures
    balanced_accuracy: Figures
    macro_f1: Figures
    auroc: Figures
    calibration_error: Figures
    average_precision: NotRequired[Figures]
    r2: NotRequired[Figures]
    rmse: NotRequired[Figures]
    dice: NotRequired[Figures]
    hd95: NotRequired[Figures]
    clients: dict[str, ClientScores]
    held_out: dict[str, HeldOutScores]
    left_out: dict[str, dict[str, list[str]]]
    """By metric and figure, the sites that gave it no score. Empty when none is lacking."""
    rare_test_classes: list[str]
    """The sites at which a tenth or more of the classes have only one or two test examples."""
    withheld_test_classes: NotRequired[list[str]]
    """The real sites at which that may be so, since they withheld every count of some class."""


def assemble_results(
    settings: Settings,
    clients: Mapping[str, Mapping[str, Any]],
    held_out: Mapping[str, Mapping[str, Any]],
    history: Sequence[Record],
    **facts: Any,
) -> dict[str, Any]:
    """All of `Results` but its last three keys, which `write_results` adds."""
    return {
        "format": FORMAT,
        **settings.model_dump(
            include={"task", "method", "seed", "metric", "reestimate", "restyle"}
        ),
        **facts,
        **{
            metric: _figures(metric, TASKS[settings.task], clients, held_out)
            for metric in TASKS[settings.task].stored
        },
        "clients": clients,
        "held_out": held_out,
        "rounds": len(history),
    }


def _figures(
    metric: str,
    task: Task,
    clients: Mapping[str, Mapping[str, Any]],
    held_out: Mapping[str, Mapping[str, Any]],
) -> Figures:
    own = [scores[metric] for scores in clients.values() if scores[metric] is not None]
    worst = max if metric in (*task.errors, "calibration_error") else min
    return {
        "own": mean_of_defined(own),
        "worst": worst(own, default=None),
        "shared": mean_of_defined((s["shared"] or {}).get(metric) for s in clients.values()),
        "unseen": mean_of_defined(scores[metric] for scores in held_out.values()),
    }
