"""Disentangled Federated Learning (Luo, Wang, Wang, Sun and Tan, ICML 2022).

This is `dfl-paper`. Our `dfl` is in dfl_tuned.py for a pretrained backbone, and in dfl_joint.py
for any other.
"""

from collections.abc import Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from unskew.encoders.networks import Classifier, TwoBranch, call_with
from unskew.methods.contract import ModelSpec
from unskew.methods.dfl_options import AlternatingOptions, PaperOptions
from unskew.methods.exchange import Exchange, Exchanges, Part, Update, section_name
from unskew.methods.information import ESTIMATORS, Estimator
from unskew.methods.momentum import accelerated
from unskew.methods.phase import Batch, FrozenFeatures, Phase
from unskew.methods.two_branches import TwoBranchMethod
from unskew.tensors import Tensors, prefixed, section, weighted_mean, weights_in

PEER_POOL = 8
"""The server keeps this many specific extractors, however many sites there are."""


class PaperDFL(TwoBranchMethod):
    """Each site has an invariant branch, which is averaged, and a specific one, which is not.

    A round alternates: the specific branch trains with the invariant one fixed, then the reverse.
    The loss adds `I_s(Es_k(x), Ec_k(x)) - I_c(Ec_k(x), Ec_G(x))`, and a cross-entropy in which
    a peer's frozen specific extractor `Es_j` stands in for the site's own.
    """

    Options = PaperOptions  # type: ignore[assignment]
    options: PaperOptions

    def __init__(self, options: PaperOptions, task: ModelSpec) -> None:
        super().__init__(options, task)
        self.personal_rounds = options.personal_rounds

    def network(self) -> TwoBranch:
        options, task = self.options, self.task
        invariant = task.extractor()
        extractor = nn.Sequential(task.extractor())
        if options.normalise_specific:
            extractor.append(nn.LayerNorm(task.features, elementwise_affine=False))
        specific = Classifier(extractor, task.features, task.classes)
        if options.share_head:  # so that a site starts as the shared model
            nn.init.zeros_(specific.head.weight)
            nn.init.zeros_(specific.head.bias)
        critics = {
            "separation": ESTIMATORS[options.separation_estimator](task.features),
            "alignment": ESTIMATORS[options.alignment_estimator](task.features),
        }
        return TwoBranch(invariant, specific, nn.ModuleDict(critics))

    def is_private(self, name: str) -> bool:
        if name.startswith("extractor."):
            return False
        if name.startswith("head."):
            return not self.options.share_head
        averaged_too = name.startswith("specific.extractor.")
        return self.options.invariant_aggregation or not averaged_too

    def exchanges(self) -> Exchanges:
        parts = {"": Part("mean")}
        if self.options.peers:
            parts["offer/"] = Part("each", "extractor", optional=True)
        if not self.options.invariant_aggregation:
            parts["specific.extractor."] = Part("mean", "extractor")
        return Exchanges(round=Exchange("train", parts, update=self._update))

    # The server half

    def send(self, server: Tensors, client: str, rng: np.random.Generator) -> Tensors:
        others = sorted(_owners(section(server, "pool/")) - {section_name(client)})
        message = weights_in(server)
        for index, peer in enumerate(rng.permutation(others)[: self.options.peers]):
            message |= prefixed(section(server, f"pool/{peer}/"), f"peer/{index}/")
        return message

    def _update(
        self, server: Tensors, total: Tensors, each: Sequence[Update], rng: np.random.Generator
    ) -> Tensors:
        state = weights_in(server | total)
        state |= accelerated(server, state, self.options.server_momentum)
        offers = [update for update in each if section(update.tensors, "offer/")]
        for index in rng.permutation(len(offers))[: max(PEER_POOL, self.options.peers + 1)]:
            owner = section_name(offers[index].client)
            state |= prefixed(section(offers[index].tensors, "offer/"), f"pool/{owner}/")
        return state

    # The site half

    def assemble(self, private: Tensors, message: Tensors) -> Tensors:
        weights, peers = super().assemble(private, message), _peers(message)
        if self.options.peer_blend and peers:
            weights |= _blended(weights, peers, self.options.peer_blend)
        return weights

    def phases(self, round: int, message: Tensors) -> Sequence[Phase]:
        frozen: dict[str, FrozenFeatures] = {"specific": _specific_features}
        if self.options.alignment:
            frozen["global"] = _global_features
        for peer in range(len(_peers(message)) if self.options.transfer else 0):
            frozen[f"peer/{peer}"] = partial(_peer_features, peer=peer)
        trains = {"extractor": 1.0, "head": 1.0, "critics.alignment": 1.0}
        return [
            self.specific_phase(),
            Phase("invariant", self.invariant_loss, trains, frozen),
        ]

    def specific_phase(self) -> Phase:
        trains = {"specific": self.options.specific_lr, "critics.separation": 1.0}
        # Until its own phase begins, the invariant extractor is the global one.
        frozen = {"global": _global_features}
        return Phase("specific", self.specific_loss, trains, frozen, restyled=False)

    def specific_loss(self, model: TwoBranch, batch: Batch) -> Tensors:
        invariant, specific = batch.frozen["global"], model.specific.extractor(batch.x)
        logits = model.specific.head(specific)
        terms = _mixed_loss(batch, logits, model.head(invariant), self.options.specific_alone)
        return terms | self._separation(model, specific, invariant, batch.y)

    def invariant_loss(self, model: TwoBranch, batch: Batch) -> Tensors:
        options = self.options
        invariant, specific = model.extractor(batch.x), batch.frozen["specific"]
        logits = model.head(invariant)
        terms = _mixed_loss(batch, logits, model.specific.head(specific), options.invariant_alone)
        terms |= self._separation(model, specific, invariant, batch.y)
        if options.alignment:
            terms["alignment"] = cast(Estimator, model.critics["alignment"]).penalty(
                invariant, batch.frozen["global"], batch.y, -options.alignment
            )
        if peers := section(batch.frozen, "peer/").values():
            losses = [batch.loss(logits + model.specific.head(peer)) for peer in peers]
            terms["transfer"] = options.transfer * torch.stack(losses).mean()
        return terms

    def _separation(
        self, model: TwoBranch, specific: Tensor, invariant: Tensor, labels: Tensor
    ) -> Tensors:
        if not self.options.separation:
            return {}
        estimator = cast(Estimator, model.critics["separation"])
        return {
            "separation": estimator.penalty(specific, invariant, labels, self.options.separation)
        }

    def reply(
        self, weights: Tensors, private: Tensors, class_counts: Tensor
    ) -> tuple[Tensors, Tensors]:
        kept, sent = super().reply(weights, private, class_counts)
        if self.options.peers:
            sent |= prefixed(section(weights, "specific.extractor."), "offer/")
            if self.options.peer_blend:
                sent |= prefixed(section(weights, "specific.head."), "offer/head/")
        return kept, sent

    # The finished models

    def personal_phases(self) -> Sequence[Phase]:
        rate = self.options.personal_lr
        trains = {"extractor": rate, "head": rate, "specific": rate * self.options.specific_lr}
        return [Phase("personal", self.personal_loss, trains, restyled=False)]

    def personal_loss(self, model: TwoBranch, batch: Batch) -> Tensors:
        invariant, specific = model.branches(batch.x)
        terms = _mixed_loss(batch, specific, invariant.detach(), self.options.specific_alone)
        return terms | {"invariant": batch.loss(invariant)}


class AlternatingDFL(PaperDFL):
    Options = AlternatingOptions


def _mixed_loss(batch: Batch, logits: Tensor, other_branch: Tensor, alone: float) -> Tensors:
    """The loss of both branches together, mixed with that of the training one alone."""
    terms = {batch.loss_name: (1 - alone) * batch.loss(logits + other_branch)}
    return terms | ({"alone": alone * batch.loss(logits)} if alone else {})


def _blended(weights: Tensors, peers: Sequence[Tensors], share: float) -> Tensors:
    """The specific branch, moved by `share` of the way to the mean of its peers'."""
    mean = weighted_mean(peers, [1] * len(peers))
    theirs = prefixed(weights_in(mean), "specific.extractor.")
    theirs |= prefixed(section(mean, "head/"), "specific.head.")
    # A site that has not trained yet has no branch of its own, and takes theirs.
    return {
        name: weights.get(name, value).lerp(value, share)
        for name, value in theirs.items()
        if value.is_floating_point()
    }


def _peers(message: Tensors) -> list[Tensors]:
    count = len(_owners(section(message, "peer/")))
    return [section(message, f"peer/{index}/") for index in range(count)]


def _owners(tensors: Tensors) -> set[str]:
    return {name.partition("/")[0] for name in tensors}


def _global_features(model: TwoBranch, message: Tensors, x: Tensor) -> Tensor:
    features: Tensor = call_with(model.extractor, section(message, "extractor."), x)
    return features


def _specific_features(model: TwoBranch, message: Tensors, x: Tensor) -> Tensor:
    features: Tensor = model.specific.extractor(x)
    return features


def _peer_features(model: TwoBranch, message: Tensors, x: Tensor, peer: int) -> Tensor:
    features: Tensor = call_with(model.specific.extractor, section(message, f"peer/{peer}/"), x)
    return features
