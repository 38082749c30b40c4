"""Our recipe for DFL, which is the method `dfl`. The paper's is in dfl.py."""

from collections.abc import Sequence

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat
from torch import nn

from unskew.encoders.networks import Classifier, TwoBranch
from unskew.encoders.normalisation import is_statistic, keep_statistics, standardise_images
from unskew.methods import styles
from unskew.methods.contract import Method, ModelSpec
from unskew.methods.exchange import Exchange, Exchanges, LocalResult, Part, Update
from unskew.methods.information import whitened_cka
from unskew.methods.momentum import accelerated, last_mean
from unskew.methods.phase import Batch, Phase
from unskew.methods.two_branches import TwoBranchMethod
from unskew.methods.warm_start import shared_start
from unskew.tasks import TASKS
from unskew.tensors import Tensors, sections_in, weights_in

BLEND = "specific.blend"
"""How far a site's specific branch moves to the mean of all, before its next round."""
LITTLE_IN_COMMON = 0.2
"""Where the invariant branch explains less than this, even a slight blend does harm."""
MOST_PERSONAL_ROUNDS = 30


class JointDFL(TwoBranchMethod):
    """Both branches train in one pass, each as a whole model, and predict as an ensemble.

    The invariant branch is the same function at every site. It sees the inputs in other sites'
    styles, and its features are made independent of the style that was drawn. The specific branch
    sees the inputs as they are. It follows its peers as far as the sites have things in common.
    At the end, each site fine-tunes its copy of both. Erasing the sites' directions, aligning
    class means and distilling between the branches each lowered the accuracy, so none is done.
    """

    segments = True  # as `MaskDFL`

    class Options(Method.Options):
        standardise: bool = Field(
            True, description="Hide each image's mean and contrast from the invariant branch."
        )
        separation: float = Field(
            0.5,
            ge=0,
            description="Weight of the dependence between the invariant features and the style.",
        )
        transfer: float = Field(
            1.0, ge=0, description="Share of the invariant branch's inputs in another site's style."
        )
        blend: float = Field(
            1.0,
            ge=0,
            le=1,
            description="The most that a specific branch moves to its peers'; 0 keeps it home.",
        )
        server_momentum: float = Field(
            0.7,
            ge=0,
            lt=1,
            description="Nesterov momentum on the server's change; at most 1 - 3 / rounds.",
        )
        specific_lr: float = Field(1.0, gt=0, description="Factor on `lr` for the specific branch.")
        specific_weights: tuple[NonNegativeFloat, ...] = Field(
            (0.0, 0.25, 0.5, 1.0, 4.0, 16.0, 2.0),
            min_length=1,
            description="Weights on the specific logits. Validation chooses, or else the last.",
        )
        personal_rounds: int | None = Field(
            None, ge=0, description="Most rounds of fine-tuning; half of `rounds`, and at most 30."
        )
        personal_lr: float = Field(1.0, gt=0, description="Factor on `lr` while fine-tuning.")

    options: Options

    def __init__(self, options: Options, task: ModelSpec) -> None:
        super().__init__(options, task)
        usual = min(MOST_PERSONAL_ROUNDS, task.settings.rounds // 2)
        self.personal_rounds = usual if options.personal_rounds is None else options.personal_rounds
        most = 1 - 3 / max(3, task.settings.rounds)  # a short run cannot undo an overshoot
        self.momentum = min(options.server_momentum, most)

    def network(self) -> TwoBranch:
        task = self.task
        invariant = keep_statistics(self._invariant_extractor())
        specific = Classifier(nn.Sequential(task.extractor()), task.features, task.classes)
        specific.blend = nn.Buffer(torch.tensor(0.0))
        return TwoBranch(invariant, specific, nn.ModuleDict(), is_ensemble=True)

    def shared_network(self) -> nn.Module:
        return Classifier(self._invariant_extractor(), self.task.features, self.task.classes)

    def _invariant_extractor(self) -> nn.Module:
        extractor = self.task.extractor()
        if self.options.standardise and self.task.input.has_pixels:
            extractor.register_forward_pre_hook(standardise_images, prepend=True)
        return extractor

    def is_private(self, name: str) -> bool:
        return not name.startswith(("extractor.", "head."))

    def exchanges(self) -> Exchanges:
        opening = [styles.exchange()] if self.options.transfer else []
        parts = {"": Part("mean")}
        if self.options.blend:
            parts["specific."] = Part("mean", "extractor", optional=True)
        return Exchanges(opening, Exchange("train", parts, reply=self._reply, update=self._update))

    def send(self, server: Tensors, client: str, rng: np.random.Generator) -> Tensors:
        return weights_in(server) | styles.some_styles(server, rng)

    def assemble(self, private: Tensors, message: Tensors) -> Tensors:
        """A site that has not trained yet has no specific branch, and takes its peers'."""
        weights = super().assemble(private, message)
        if BLEND in private and message.get(BLEND, 0) > 0:
            for name in filter(_is_blended, weights_in(message)):
                weights[name] = private[name].lerp(message[name], private[BLEND])
        return weights

    def phases(self, round: int, message: Tensors) -> Sequence[Phase]:
        trains = {"extractor": 1.0, "head": 1.0, "specific": self.options.specific_lr}
        return [Phase("train", self.loss, trains, noise=styles.NOISE)]

    def loss(self, model: TwoBranch, batch: Batch) -> Tensors:
        x, style = styles.restyled(batch, self.options.transfer)
        features = model.extractor(x)
        terms = {"invariant": shared_start(model, batch, x).loss(model.head(features))}
        if style is not None and self.options.separation:
            terms["separation"] = self.options.separation * whitened_cka(features, style, batch.y)
        return terms | {"specific": batch.loss(model.specific(batch.x))}

    def _reply(self, result: LocalResult) -> tuple[Tensors, Tensors]:
        kept, sent = self.reply(result.weights, result.private, result.class_counts)
        loss = result.losses.get("train/invariant", 0.0)
        # A model that knows only how common each class is has learned nothing from its peers.
        guessing = TASKS[self.task.settings.task].loss_of_guessing(result.class_counts)
        explained = 0 if guessing is None else 1 - loss / max(guessing, 1e-6)
        share = max(0, min(explained, 2 * (explained - LITTLE_IN_COMMON)))
        kept[BLEND] = kept[BLEND].new_tensor(self.options.blend * share)
        if self.options.blend:
            sent |= {name: kept[name] for name in kept if name == BLEND or _is_blended(name)}
        return kept | sections_in(result.private), sent

    def _update(
        self, server: Tensors, total: Tensors, each: Sequence[Update], rng: np.random.Generator
    ) -> Tensors:
        """Where a site withholds its specific branch there is no mean, and no old one may pull."""
        stale = {BLEND: torch.zeros_like(server[BLEND])} if BLEND in server else {}
        moved = {name: total[name] for name in total if name in server and name != BLEND}
        return server | stale | total | accelerated(server, moved, self.momentum)

    def final_shared(self, server: Tensors, merits: Sequence[float]) -> Tensors:
        mean = last_mean(server, self.momentum)
        return {name: mean[name] for name in mean if not self.is_private(name)}

    def personal_phases(self) -> Sequence[Phase]:
        rate = self.options.personal_lr
        trains = {"extractor": rate, "head": rate, "specific": rate * self.options.specific_lr}
        return [Phase("personal", self.personal_loss, trains, restyled=False)]

    def personal_loss(self, model: TwoBranch, batch: Batch) -> Tensors:
        invariant, specific = model.branches(batch.x)
        return {"invariant": batch.loss(invariant), "specific": batch.loss(specific)}


def _is_blended(name: str) -> bool:
    return name.startswith(("specific.extractor.", "specific.head.")) and not is_statistic(name)
