"""The end of a site's run: its model is calibrated, scored, and leaves its records."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unskew.config.settings import Settings
from unskew.data import Client, Examples, Federation, appearance, concatenate, group_numbers
from unskew.engine.client.appraisal import appraisal
from unskew.engine.client.folds import FOLDS, fit_to, head_outputs, scorable
from unskew.engine.client.inputs import Hardware
from unskew.engine.client.scoring import raw_outputs
from unskew.evaluation.estimate import CROSS_VALIDATION, TEST, Estimate, estimate
from unskew.evaluation.out_of_distribution import TrainingDistribution
from unskew.evaluation.performance import performance
from unskew.evaluation.rule import Answer, HeldOut, Rule
from unskew.evaluation.thresholds import Cases
from unskew.methods.closed_form import Company
from unskew.metrics import Array, metric_key
from unskew.names import warn
from unskew.randomness import generator
from unskew.runs.answers_file import write_answers, write_cases, write_familiarity
from unskew.runs.records import write_client_records
from unskew.tensors import Tensors

MOST_DESCRIBED = 900
WHOLE = 0.95
"""Cross-validated outputs show the site's prevalence only if they cover this share of training."""

Outputs = Callable[[Examples], Array]


@dataclass(frozen=True)
class Answering:
    name: str
    federation: Federation
    settings: Settings
    folder: Path
    absent_lift: float | None
    """Where few labels lack some classes, the most that is added to their logits."""

    def finish(
        self, model: nn.Module, hardware: Hardware, held_out: Tensors, company: Company | None
    ) -> dict[str, Any]:
        """Returns the scores. A method may have held-out `outputs` for some training `rows`."""
        classes, test = self.federation.classes, self._client.test
        outputs = partial(raw_outputs, model, count=len(classes), hardware=hardware)
        rule, cases = self._rule(*self._held_out(outputs, held_out))
        if self.absent_lift is not None and not held_out:
            train = self._client.train
            rule = rule.sparing(outputs(train), train.labels, self.absent_lift)
        for time in rule.beyond_reach(self.settings.times or ()):
            warn(
                f"{self.name} has too few events, or patients left at {time:g}, for a probability."
            )
        write_cases(self.folder, cases)
        tested = outputs(test)
        answer = rule.answer(tested)
        write_client_records(self.folder, self._client, classes, rule, answer, self.settings.metric)
        if company and (rows := scorable(self.federation, self.name)) is not None:
            judged, headline = self._cross_validated(company, rule, *rows)
            found = self._performance(rule, answer, test) | {"cross_validated": judged}
        else:
            found, headline = self._judged(TEST, rule, answer, self._alone(company), test)
        write_answers(self.folder, classes, rule, found)
        return rule.scores(tested, test.truth) | {"estimate": headline}

    def _cross_validated(
        self, company: Company, rule: Rule, examples: Examples, is_scored: Array
    ) -> tuple[dict[str, Any], Estimate]:
        """Each fold is answered by a model and a rule that were fitted on the other folds."""
        fit = fit_to(company, examples, self.federation, self.settings, FOLDS)
        scored, folds = examples.take(np.flatnonzero(is_scored)), fit.dealt.numpy()[is_scored]
        groups, answers = group_numbers(scored), []
        for heads in fit.fold_heads([company.others, None] if company.others else [None]):
            every = head_outputs(company.head, heads, scored)
            held = every[folds, np.arange(len(scored))]
            answer = rule.answer(held.copy())
            for fold in np.unique(folds):
                rest = folds != fold
                seen = HeldOut(held[rest], scored.truth[rest], groups[rest], every[fold, rest])
                own = self._rule(seen, seen, seen.truth)[0]
                own = replace(own, baseline=own.baseline or rule.baseline)
                own = own.at_times(rule.baseline.get("times", ()))
                answer.predicted[~rest], answer.decided[~rest] = own.answer(held[~rest])
            answers.append(answer)
        alone = answers[1] if company.others else None
        return self._judged(CROSS_VALIDATION, rule, answers[0], alone, scored)

    def _alone(self, company: Company | None) -> Answer | None:
        """The answers on the test split of the closed form without the other sites."""
        if not (company and company.others and len(self._client.test)):
            return None
        fit = fit_to(company, self._client.train, self.federation, self.settings)
        mixture = fit.cross_validate(None)
        outputs = partial(head_outputs, company.head, fit.head(None, mixture))
        rule, _ = self._rule(*self._held_out(outputs, mixture.held_out()))
        return rule.answer(outputs(self._client.test))

    def _judged(
        self, by: str, rule: Rule, answer: Answer, alone: Answer | None, examples: Examples
    ) -> tuple[dict[str, Any], Estimate]:
        found, metric = self._performance(rule, answer, examples), self.settings.metric
        if alone:
            found["alone"] = self._performance(self._plain, alone, examples)
        found |= appraisal(rule.kind, metric, answer, examples, self.federation.classes)
        constant, task = found["always"][metric_key(metric)], self._plain.kind
        truth, groups = examples.truth, group_numbers(examples)
        return found, estimate(by, task, metric, (answer, alone), truth, groups, constant)

    def _performance(self, rule: Rule, answer: Answer, examples: Examples) -> dict[str, Any]:
        truth, trained = examples.truth, self._client.train.truth
        classes, groups = self.federation.classes, group_numbers(examples)
        return performance(rule.kind, answer, truth, groups, trained, classes, self._asked)

    def _held_out(self, outputs: Outputs, cross_validated: Tensors) -> tuple[HeldOut, HeldOut]:
        """Examples that show the site's prevalence, and all that are held out."""
        train, validation = self._client.train, self._client.validation
        trained = train.take(cross_validated.get("rows", torch.zeros(0).long()).numpy())
        groups = np.split(group_numbers(concatenate([validation, trained])), [len(validation)])
        validated = outputs(validation)
        typical = every = HeldOut(validated, validation.truth, groups[0], validated)
        if len(trained):
            folded: Tensor = cross_validated["outputs"].double()
            every += HeldOut(folded.numpy(), trained.truth, groups[1], outputs(trained))
        return every if len(trained) >= WHOLE * len(train) else typical, every

    def _rule(
        self, typical: HeldOut, every: HeldOut, known: Array | None = None
    ) -> tuple[Rule, Cases]:
        classes, given = self.federation.classes, self.settings.class_weights
        weights = np.ones(len(classes))
        if given == "balanced":
            weights = 1 / (np.bincount(self._client.train.labels, minlength=len(classes)) + 0.5)
        elif isinstance(given, dict):
            weights = np.array([given.get(name, 1.0) for name in classes])
        known = self._client.train.truth if known is None else known
        rule, times = self._plain.calibrated(typical, weights, known), self.settings.times
        if self.absent_lift is not None and len(every.truth):
            rule = rule.sparing(every.outputs, every.truth, self.absent_lift)
        if times:
            rule = rule.at_times(sorted({*times} - {*rule.beyond_reach(times)}))
        cases = rule.cases(every)
        return rule.operating_at(self._asked, cases), cases

    @cached_property
    def _asked(self) -> dict[int, float]:
        asked = self.settings.sensitivity or {}
        return {self.federation.classes.index(name): share for name, share in asked.items()}

    @property
    def _client(self) -> Client:
        return self.federation.clients[self.name]

    @property
    def _plain(self) -> Rule:
        return Rule.plain(self.settings.task, self.federation.spec.target)


def remember_appearance(folder: Path, train: Examples) -> None:
    """From one example of each group, since new patients differ more than one patient's visits."""
    shuffled = train.take(generator(0, "familiar").permutation(len(train))[: 50 * MOST_DESCRIBED])
    firsts = np.sort(np.unique(group_numbers(shuffled), return_index=True)[1])
    if familiarity := TrainingDistribution.of(appearance(shuffled.take(firsts[:MOST_DESCRIBED]))):
        write_familiarity(folder, familiarity)
