"""The end of a client's run: its model is calibrated, tested, and leaves its records."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from unskew.answers.familiarity import Familiarity
from unskew.answers.performance import performance
from unskew.answers.rule import HeldOut, Rule
from unskew.config.training import Settings
from unskew.data import Client, Examples, Federation, appearance, concatenate, group_numbers
from unskew.engine.client.inputs import Hardware
from unskew.engine.client.scoring import raw_outputs
from unskew.objectives import Array
from unskew.randomness import generator
from unskew.runs.answers_file import write_answers, write_familiarity
from unskew.runs.records import write_client_records
from unskew.tensors import Tensors

MOST_DESCRIBED = 900
WHOLE = 0.95
"""Cross-validated outputs show the site's prevalence only if they cover this share of training."""


def answer_for(
    name: str,
    model: nn.Module,
    cross_validated: Tensors,
    federation: Federation,
    settings: Settings,
    hardware: Hardware,
    folder: Path,
) -> dict[str, Any]:
    """Returns the test scores. A method may have `outputs` for some training `rows`."""
    client, classes = federation.clients[name], federation.classes

    def outputs(examples: Examples) -> Array:
        return raw_outputs(model, examples, len(classes), hardware)

    rule = Rule.plain(settings.task, federation.spec.target)
    if settings.edition > 1:
        rule = _fitted(rule, client, outputs, cross_validated, classes, settings)
    tested = outputs(client.test)
    answer = rule.answer(tested)
    write_client_records(folder, client, classes, rule, answer, settings.metric)
    groups, truth = group_numbers(client.test), client.test.truth
    found = performance(rule, answer, truth, groups, client.train.truth, classes)
    write_answers(folder, classes, rule, found)
    return rule.scores(tested, truth)


def remember_appearance(folder: Path, train: Examples) -> None:
    sample = generator(0, "familiar").permutation(len(train))[:MOST_DESCRIBED]
    if familiarity := Familiarity.of(appearance(train.take(sample))):
        write_familiarity(folder, familiarity)


def _fitted(
    rule: Rule,
    client: Client,
    outputs: Callable[[Examples], Array],
    cross_validated: Tensors,
    classes: tuple[str, ...],
    settings: Settings,
) -> Rule:
    validation = client.validation
    typical = every = HeldOut(outputs(validation), validation.truth, group_numbers(validation))
    if cross_validated:
        trained = client.train.take(cross_validated["rows"].numpy())
        groups = group_numbers(concatenate([validation, trained]))[len(validation) :]
        every += HeldOut(cross_validated["outputs"].double().numpy(), trained.truth, groups)
        typical = every if len(trained) >= WHOLE * len(client.train) else typical
    weights = np.ones(len(classes))
    if settings.class_weights == "balanced":
        weights = 1 / (np.bincount(client.train.labels, minlength=len(classes)) + 0.5)
    elif isinstance(settings.class_weights, dict):
        weights = np.array([settings.class_weights.get(name, 1.0) for name in classes])
    asked = {classes.index(name): share for name, share in (settings.sensitivity or {}).items()}
    return rule.calibrated(typical, weights).operating_at(asked, every)
