"""Run a trained model on new data: label it, or score the model against the labels it has."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unskew.config.data import NAMING_SETTINGS, DataSettings
from unskew.config.layers import gather, merge, validate
from unskew.data import (
    BENCHMARKS,
    Examples,
    Federation,
    Source,
    concatenate,
    group_numbers,
    has_labels,
    load_federation,
    load_unlabelled,
)
from unskew.data.sources.raw import Naming
from unskew.engine.client.appraisal import appraisal
from unskew.engine.client.masks import outlines
from unskew.errors import InputError, UnskewWarning, explaining_failures
from unskew.evaluation.performance import class_rates
from unskew.evaluation.rule import Answer, Rule
from unskew.evaluation.structures import by_structure
from unskew.inputs import InputSpec
from unskew.metrics import mean_of_defined
from unskew.names import UnknownClient, warn
from unskew.progress import log
from unskew.runs.records import prediction_rows
from unskew.runs.trained import RunOrPath, StoredRun, open_run
from unskew.tasks import TASKS
from unskew.text import some
from unskew.workflows import leaks
from unskew.workflows.later_data import change_in_score, drift
from unskew.workflows.lifecycle import describe_source
from unskew.workflows.mask_files import write_masks
from unskew.workflows.model_outputs import outputs_of, placed_model
from unskew.workflows.prediction_checks import (
    at_times,
    operating_rule,
    reach_of,
    warn_if_unfamiliar,
)

UNNAMED = "(unnamed)"
"""The one site of a source that names none."""


@explaining_failures()
def predict(
    run: RunOrPath,
    inputs: Any,
    *,
    client: str | None = None,
    method: Any = None,
    backbone: Any = None,
    device: str = "auto",
    skip_unreadable: bool = False,
    coverage: float | None = None,
    sensitivity: Mapping[str, float] | None = None,
    column: Mapping[str, str] | None = None,
    times: Sequence[float] | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> Iterator[dict[str, Any]]:
    """Yield a row per input: `path`, `label`, `confidence`, then `p_CLASS` for each class.

    A multi-label row joins its labels by `|` and has no `confidence`. A regression's has `path`
    and `value`, and a survival model's `risk` and at a site `survival_TIME` for each time. It warns
    if the inputs look unlike the site's training data.

    Segmentation writes every mask before it returns. Its rows have `path`, the `mask`'s file, and
    the size of each class, as `pixels_CLASS` or `mm3_CLASS`.

    Every input is checked before this returns, and rows are computed as they are asked for.
    `Run.predict` gives arrays or a data frame instead.

    Args:
        run: A finished run, or its folder.
        inputs: An image file, a folder of them, a manifest, a table, an .npz file with `x`, or a
            list of those; or a data frame, or an array with an example per row.
        client: Whose model to use; by default the shared one.
        method: Your own method, if the run used one.
        backbone: Your own backbone, if the run used one.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        skip_unreadable: Leave out images that cannot be read, instead of stopping.
        coverage: Add the `set` of classes that cannot be ruled out, or a regression's `low` and
            `high`. These hold the truth for this share of the site's examples.
        sensitivity: By class, the share that the site's threshold must find, in place of what
            the run was trained with. An empty table gives ordinary labels.
        column: By role, what a manifest calls its columns, if that is not as in training.
        times: For survival, those at which to give probabilities, in place of the run's.
        out: For segmentation, the folder for the masks; by default a new one under `outlines/`.
        overwrite: Replace masks of the same names in `out`.
    """
    stored = open_run(run, method, backbone)
    rule = at_times(operating_rule(stored, client, sensitivity), client, times)
    if stored.spec.has_masks and coverage is None:
        found = new_outlines(stored, inputs, client, device, skip_unreadable, column)
        return iter(write_masks(*found, stored, out, overwrite))
    if stored.spec.has_masks:
        raise InputError("Masks have no sets of answers, so leave out --coverage.")
    if out is not None:
        raise InputError("--out is a folder for masks. To keep these rows, end with > FILE.csv.")
    reach = None if coverage is None else reach_of(rule, client, coverage)
    return (
        row
        for block, outputs in _new_outputs(stored, inputs, client, device, skip_unreadable, column)
        for row in prediction_rows(block.names, stored.classes, rule, rule.answer(outputs), reach)
    )


@explaining_failures()
def answer_all(
    stored: StoredRun,
    inputs: Any,
    client: str | None,
    *,
    device: str = "auto",
    skip_unreadable: bool = False,
    sensitivity: Mapping[str, float] | None = None,
    column: Mapping[str, str] | None = None,
) -> tuple[NDArray[Any], Answer]:
    """What `predict` would say, as arrays beside the inputs' names."""
    rule = operating_rule(stored, client, sensitivity)
    found = _new_outputs(stored, inputs, client, device, skip_unreadable, column)
    names, outputs = zip(*((block.names, each) for block, each in found), strict=True)
    return np.concatenate(names), rule.answer(np.concatenate(outputs))


@explaining_failures()
def new_outlines(
    stored: StoredRun,
    inputs: Any,
    client: str | None,
    device: str = "auto",
    skip_unreadable: bool = False,
    column: Mapping[str, str] | None = None,
) -> tuple[Examples, Iterator[NDArray[Any]]]:
    model, hardware = placed_model(stored, client, device)
    examples = _new_examples(stored, inputs, client, skip_unreadable, column)
    return examples, outlines(model, examples, stored.spec, hardware)


@explaining_failures()
def evaluate(
    run: RunOrPath,
    source: Source,
    *,
    client: str | None = None,
    method: Any = None,
    backbone: Any = None,
    device: str = "auto",
    data_dir: str | os.PathLike[str] | None = None,
    skip_unreadable: bool = False,
    column: Mapping[str, str] | None = None,
    ignore_column: Sequence[str] | None = None,
    class_map: Mapping[str, str] | None = None,
    sensitivity: Mapping[str, float] | None = None,
    subgroup: Sequence[str] | None = None,
) -> dict[str, Any]:
    """Score one model on the examples of `source` that the run did not train on.

    With `client`, that site's model is scored on that site's data. Without, the shared model
    is scored on each site in `source`. Either way `source` may be one site's data alone.

    Args:
        run: A finished run, or its folder.
        source: Labelled data, as `train` takes it.
        client: Whose model to score; by default the shared one.
        method: Your own method, if the run used one.
        backbone: Your own backbone, if the run used one.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        data_dir: The folder of the benchmarks' files.
        skip_unreadable: Leave out images that cannot be read, instead of stopping.
        column: By role, what the source calls its columns, if that is not as in training.
        ignore_column: Columns of a table that are no features.
        class_map: The run's name for each class that the source spells differently.
        sensitivity: As for `predict`.
        subgroup: The columns by which to break the score down, as in `sex` or `age=50,65`.

    Returns:
        Plain values, ready for JSON: `client` as given, `task`, `classes`, `clients`, the classes
        that have `thresholds`, and the unweighted `mean` of each metric. Each of the `clients` has
        the metrics, `confusion`, each class's `rates` with their intervals, the number of
        `examples` that were scored, and `trained_on`. That counts those left out because the run
        trained or validated on them, on their copies or on their groups. It is None where the
        run's records are not at hand. `left_out` names, by metric, the sites that a mean lacks.
        At a site of the run, `since_training` has the run's `metric` `then` and `now`, and the
        `change` with its `interval` if both had the `same_classes`.
        `drift` says whether the inputs have `drifted`, the share that
        is `unusual`, and by how many deviations any columns have `moved`. Either may be None.
        `subgroups` has the score in each, and `outcomes` each one's calibration `slope` and
        `intercept` and its curve of `decisions`. Masks have each class's scores in `structures`.
    """
    stored = open_run(run, method, backbone)
    model, hardware = placed_model(stored, client, device)
    naming = {"column": column, "ignore_column": ignore_column, "class_map": class_map}
    naming |= {"subgroup": subgroup}
    settings = _reading(
        stored, source, data_dir=data_dir, skip_unreadable=skip_unreadable, **naming
    )
    if not has_labels(source, Naming.of(settings).label):
        raise InputError(
            "The data has no labels to score against. Sort it into a folder per class, or use "
            "`unskew predict` to label it."
        )
    federation = _load_sites(stored, source, settings, client)
    trained = leaks.trained_on(stored.folder, federation)

    rule, metric = stored.rule(client, sensitivity), stored.results["metric"]
    scores = {}
    for name, site in federation.clients.items():
        examples = concatenate([part for part in site.splits().values() if len(part)])
        is_seen = trained.includes(examples)
        examples = examples.take(np.flatnonzero(~is_seen))
        blocks = outputs_of(stored, client, model, examples, hardware)
        outputs = np.concatenate([each for _, each in blocks])
        scores[name] = {
            "examples": len(examples),
            "trained_on": int(is_seen.sum()) if is_seen.any() or trained.complete else None,
            **rule.scores(outputs, examples.truth),
            "rates": _rates(rule, outputs, examples, stored.classes),
            "since_training": change_in_score(stored, client, name, rule, outputs, examples),
            "drift": drift(stored, name, examples),
            **_structures(stored, outputs, examples),
            **appraisal(rule.kind, metric, rule.answer(outputs), examples, stored.classes),
        }
    if rule.baseline and not any(each.get("outcomes") for each in scores.values()):
        warn(
            "Too few patients had an event by the run's times, or were followed "
            "that long, to judge the probabilities. Check that the times have the run's unit."
        )
    if subgroup and not any(each.get("subgroups") for each in scores.values()):
        warn("No subgroup is scored. The data lacks those columns, or has too few patients.")
    _check_leaks(stored, source, scores)
    metrics = TASKS[stored.spec.task].stored
    lacking = {m: [name for name in scores if scores[name][m] is None] for m in metrics}
    return {
        "client": client,
        "task": stored.spec.task,
        "classes": list(stored.classes),
        "clients": scores,
        "thresholds": {stored.classes[place]: value for place, value in rule.thresholds.items()},
        "mean": {metric: mean_of_defined(s[metric] for s in scores.values()) for metric in metrics},
        "left_out": {m: names for m, names in lacking.items() if 0 < len(names) < len(scores)},
    }


def reading_settings(stored: StoredRun, source: Source) -> dict[str, Any]:
    """The data settings to read `source` with. Only a run's own benchmark keeps all the run's."""
    settings = stored.run_config.settings
    if isinstance(source, str) and source in BENCHMARKS and _is_own_source(stored, source):
        return settings.model_dump(include=set(DataSettings.model_fields))
    kept = settings.model_dump(
        include={"image_size", "data_dir", "task", "per", "dictionary", "text_model"}
        | NAMING_SETTINGS
    )
    return DataSettings(**kept).model_dump()


def _reading(stored: StoredRun, source: Any, **given: Any) -> DataSettings:
    own = gather(None, given)
    checked = validate(DataSettings, own).model_dump(include=set(own))
    return validate(DataSettings, merge(reading_settings(stored, source), checked))


def load_labelled(
    stored: StoredRun,
    source: Source,
    settings: DataSettings,
    client: str | None,
    trains: bool = True,
    like: InputSpec | None = None,
) -> Federation:
    """A source in the form that a run's models take, with its classes numbered as theirs."""
    federation = load_federation(
        source,
        settings,
        interpolation=stored.spec.interpolation,
        classes=stored.classes,
        client=client,
        trains=trains,
        like=like or stored.spec,
    )
    given, wanted = federation.spec.columns, stored.spec.columns
    if given and wanted and given != wanted:  # a Federation, which was read before
        raise InputError(
            f"The data has the columns {some(given)}, but the models of {stored.folder.path} take "
            f"{some(wanted)}. Give it those, in that order."
        )
    if federation.spec.shape != stored.spec.shape:
        raise InputError(
            f"The data holds {federation.spec.input.describe(federation.spec.shape)}, but the "
            f"models of {stored.folder.path} take {stored.spec.input.describe(stored.spec.shape)}. "
            "Give it those."
        )
    return federation


def _load_sites(
    stored: StoredRun, source: Source, settings: DataSettings, client: str | None
) -> Federation:
    """Without `client`, a source is one unnamed site unless it turns out to name its own."""
    like = replace(stored.spec, beside=stored.spec_of(client).beside)
    if client is None and not (isinstance(source, str) and source in BENCHMARKS):
        with suppress(UnknownClient):
            return load_labelled(stored, source, settings, UNNAMED, False, like)
    return load_labelled(stored, source, settings, client, False, like)


def _new_outputs(
    stored: StoredRun,
    inputs: Any,
    client: str | None,
    device: str,
    skip_unreadable: bool,
    column: Mapping[str, str] | None,
) -> Iterator[tuple[Examples, NDArray[np.float64]]]:
    """Every input is checked before this returns."""
    model, hardware = placed_model(stored, client, device)
    examples = _new_examples(stored, inputs, client, skip_unreadable, column)
    return outputs_of(stored, client, model, examples, hardware)


def _new_examples(
    stored: StoredRun,
    inputs: Any,
    client: str | None,
    skip_unreadable: bool,
    column: Mapping[str, str] | None,
) -> Examples:
    settings = _reading(stored, None, column=column, skip_unreadable=skip_unreadable)
    examples = load_unlabelled(
        inputs,
        stored.spec_of(client),
        skip_unreadable=skip_unreadable,
        naming=Naming.of(settings, is_own=False),
    )
    if client is not None:
        warn_if_unfamiliar(stored.folder.client(client), client, examples)
    else:
        log.info("This is the shared model. For a site's own, calibrated one, pass --site.")
    return examples


def _structures(stored: StoredRun, outputs: NDArray[Any], examples: Examples) -> dict[str, Any]:
    if not stored.spec.has_masks:
        return {}
    return {"structures": by_structure(outputs, group_numbers(examples), stored.classes)}


def _rates(
    rule: Rule, outputs: NDArray[np.float64], examples: Examples, classes: Sequence[str]
) -> dict[str, Any]:
    if not rule.kind.has_classes or rule.kind.has_masks:
        return {}
    both = examples.truth, rule.answer(outputs).decided
    held, said = (rule.kind.marked(each, len(classes)) for each in both)
    return class_rates(held, said, group_numbers(examples), classes)


def _check_leaks(stored: StoredRun, source: Source, scores: dict[str, Any]) -> None:
    unknown = {name for name, each in scores.items() if each["trained_on"] is None}
    seen = sum(each["trained_on"] or 0 for each in scores.values())
    left = sum(each["examples"] for each in scores.values())
    cause = "the run trained on them, on copies of them or on members of their groups"
    if not left:
        raise InputError(
            f"None of these {seen} examples can be scored, because {cause}. Give new examples. If "
            "these are new patients under old IDs, give them IDs of their own."
        )
    if seen:
        message = f"The scores leave out {seen} of these {seen + left} examples, because {cause}."
    elif unknown and (_is_own_source(stored, source) or unknown & set(stored.manifest["clients"])):
        message = (
            "The run lacks the records of what it trained on. If any of these examples are among "
            "that, the scores are too high. Those on its test data alone are in results.json."
        )
    else:
        return
    warnings.warn(message, UnskewWarning, stacklevel=3)


def _is_own_source(stored: StoredRun, source: Source) -> bool:
    """True for a part of the run's source too, such as one site's folder."""
    place, origin = describe_source(source), stored.manifest["data"].get("source")
    return bool(place and origin and Path(place).is_relative_to(origin))
