"""What `predict` can promise of new inputs, and when it should doubt them."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from unskew.config.layers import validate
from unskew.config.settings import Settings
from unskew.data import Examples, appearance
from unskew.errors import InputError
from unskew.evaluation.conformal import needed_for_coverage, reach_for
from unskew.evaluation.rule import Rule
from unskew.names import warn
from unskew.runs.answers_file import named_points, read_familiarity, unmet_sensitivities
from unskew.runs.trained import StoredRun
from unskew.text import some

BLOCK = 4096


def operating_rule(
    stored: StoredRun, client: str | None, sensitivity: Mapping[str, float] | None
) -> Rule:
    """The rule of a model whose labels will be acted on, so it must reach what was asked for."""
    rule = stored.rule(client, sensitivity)
    if client is None and stored.is_constant:
        raise InputError(
            f"The shared model of {stored.folder.path} gives one answer to everything, since too "
            f"few patients' data could leave the sites. Name a site with --site "
            f"({some(stored.clients)})."
        )
    asked = stored.run_config.settings.sensitivity
    if asked and sensitivity is None and not rule.operating_points:
        whose = "the shared model" if client is None else f"the model of {client}"
        raise InputError(
            f"{stored.folder.path} was trained to a sensitivity for {some(list(asked))}, which "
            f"{whose} does not reach, since a threshold needs a site's labelled cases. Name a site "
            f"with --site ({some(stored.clients)}), add yours with `unskew adapt`, or take "
            "ordinary labels with --sensitivity none."
        )
    points = named_points(rule, stored.classes)
    for message in unmet_sensitivities(str(client), {"operating_points": points}):
        warn(message)
    return rule


def at_times(rule: Rule, client: str | None, times: Sequence[float] | None) -> Rule:
    if not (asked := validate(Settings, {"times": times}).times):
        return rule
    if not rule.baseline:
        raise InputError(
            "--times takes a survival model of a site that has had events. Name one with --site."
        )
    for time in rule.beyond_reach(asked):
        raise InputError(
            f"{client} followed too few patients until {time:g}. It can give probabilities up to "
            f"{rule.baseline['end'][0]:g}."
        )
    return rule.at_times(sorted({*asked}))


def reach_of(rule: Rule, client: str | None, coverage: float) -> float:
    """How strange an answer may be and still count among the possible ones."""
    if not 0 < coverage < 1:
        raise InputError(f"--coverage is a share between 0 and 1, such as 0.9, and not {coverage}.")
    if client is None:
        raise InputError("Coverage is promised from one site's examples. Name it with --site.")
    if rule.strangeness is None:
        raise InputError(
            f"The model of {client} was never calibrated on labelled examples, so it cannot "
            "promise a coverage. Train again, or adapt with enough labels to set some aside."
        )
    if math.isinf(reach := reach_for(coverage, np.array(rule.strangeness))):
        warn(
            f"{client} cannot rule out any answer at a coverage of {coverage:g}. That takes "
            f"{needed_for_coverage(coverage)} held-out patients or examples, and it has "
            f"{len(rule.strangeness)}."
        )
    return reach


def warn_if_unfamiliar(folder: Path, client: str, examples: Examples) -> None:
    if (familiarity := read_familiarity(folder)) is None:
        return
    blocks = (examples.take(slice(at, at + BLOCK)) for at in range(0, len(examples), BLOCK))
    distances = np.concatenate([familiarity.distances(appearance(block)) for block in blocks])
    if (strange := np.flatnonzero(familiarity.strange(distances))).size:
        furthest = examples.names[strange[np.argsort(-distances[strange])[:3]]]
        warn(
            f"{len(strange)} of {len(examples)} inputs look unlike the training data of {client}, "
            f"such as {some(list(map(str, furthest)))}. Its probabilities and promises may not "
            "hold for them."
        )
