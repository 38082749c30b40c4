"""The closed form as exchanges: sites send their moments, and each then solves for its own head."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from unskew.encoders.bfloat16 import tunes_in_bfloat16
from unskew.encoders.curves import Curves
from unskew.encoders.networks import Classifier
from unskew.errors import InputError
from unskew.heads.blurring import curved_contribution, discreet_contribution
from unskew.heads.head import HEADS, Beside, Head
from unskew.heads.moments import CURVED, Moments, Totals
from unskew.heads.noisy_moments import as_contribution, is_release, noisy_release
from unskew.heads.stacking import LocalData
from unskew.methods.contract import Method, ModelSpec
from unskew.methods.exchange import (
    HELD_OUT,
    POOLED,
    Exchange,
    LocalResult,
    Part,
    TrainingData,
    Update,
    nothing,
)
from unskew.methods.phase import Batch
from unskew.names import warn
from unskew.privacy.frame import Sample
from unskew.tasks import TASKS
from unskew.tensors import Tensors, prefixed, section, split_off, weights_in

MOST_FEATURES = 8192
"""Time grows with the cube of the features, and memory with their square."""
MOMENTS = "moments"
"""The consent for a site's class sums and second moments."""


def gathers_moments(exchange: Exchange) -> bool:
    return {part.consent for part in exchange.parts.values()} == {MOMENTS}


def zero_head(features: int, classes: int) -> Classifier:
    """A linear head that is solved for. Its weights are buffers, so nothing trains them."""
    branch = Classifier(nn.Identity(), features, classes)
    for name, weight in list(branch.head.named_parameters()):
        delattr(branch.head, name)
        branch.head.register_buffer(name, torch.zeros_like(weight))
    return branch


@dataclass(frozen=True)
class ClosedForm:
    """Where a network takes the solution. A site's own head is the sum of the two."""

    task: ModelSpec
    head: Head
    features: Callable[[Any, Tensor], Tensor]
    """From the model and some inputs."""
    width: int
    """The number of features that a head takes."""
    invariant: str
    """The name of the linear layer that the server solves for."""
    specific: str
    """The name of the one that each site solves for, and keeps."""
    name: str = ""
    """Tells the exchanges from those of another closed form in the same method."""
    optional: bool = False
    """Whether a site may withhold its moments. The shared head then stays zero."""
    is_final: bool = False
    """Whether nothing else learns from the site's examples, so that folds hold them out."""

    def exchanges(self) -> list[Exchange]:
        return [self.gathering(), self.solving()]

    def gathering(self) -> Exchange:
        parts = {"moments/": Part("sum", MOMENTS, self.optional)}
        moments = Exchange(
            f"{self.name}moments", parts, None, self._measure, self._contribute, self._pool
        )
        if self.task.settings.epsilon:
            return replace(moments, send=nothing, measure=None, reply=self._contribute_with_noise)
        return moments

    def solving(self) -> Exchange:
        return Exchange(f"{self.name}solve", {}, self.send_totals, reply=self.solve)

    @property
    def names(self) -> tuple[str, ...]:
        """The prefixes of all that it keeps, at a site or at the server."""
        sections = (f"{self.name}{each}/" for each in ("sent", "member", "features"))
        return f"{self.invariant}.", f"{self.specific}.", self.pooled, *sections

    @property
    def pooled(self) -> str:
        return f"{POOLED}{self.name}totals/"

    def _measure(self, model: Any, batch: Batch) -> Tensors:
        columns = self.head.columns(self.features(model, batch.x), batch.targets)
        moments = Moments.of(columns, batch.y, self.head.classes)
        return {"counts": moments.counts, "sums": moments.sums, "squares": moments.squares}

    @torch.no_grad()
    def _contribute(self, result: LocalResult) -> tuple[Tensors, Tensors]:
        moments, floor = Moments(**result.measured), result.floor
        plain = self.head.plain.of(moments)
        side = len(plain.squares) - self.head.outputs * (not self.head.task.is_single_label)
        if self.task.settings.has_trunk:
            plain = plain.without_dead(side)
        if floor.patients <= 1 and not self.head.curves:
            return self._kept_and_sent(plain.contribution())
        data = result.data()
        sent = discreet_contribution(plain, self._sample(self.head.plain, data), side, floor)
        if self.head.curves:
            second = self.head.second
            curved = curved_contribution(second.of(moments), self._sample(second, data), floor)
            sent |= prefixed(curved, CURVED)
        return self._kept_and_sent(sent)

    def _contribute_with_noise(self, result: LocalResult) -> tuple[Tensors, Tensors]:
        """Noise that sites share is taken out of their total, and a site's own out of its part."""
        data, sharers = result.data(), self.task.settings.trusted_sites or 1
        assert data.units is not None and data.budget is not None
        sample = replace(self._sample(self.head, data), units=data.units)
        release = noisy_release(sample, self.head.classes, data.budget, sharers)
        return self._kept_and_sent(
            release if sharers > 1 else as_contribution(release, self._reference)
        )

    def _sample(self, head: Head, data: TrainingData) -> Sample:
        def batches() -> Iterator[Tensor]:
            targets = data.targets
            for x in data.inputs(torch.arange(len(data.labels))):
                x = self.features(data.model, x).cpu()
                yield head.columns(x, None if targets is None else targets[: len(x)])
                targets = None if targets is None else targets[len(x) :]

        return Sample(batches, data.labels, data.groups)

    def _readable(self, total: Tensors) -> Tensors:
        is_noisy = is_release(total) and (total["counts"] > 0.5).any()
        return as_contribution(total, self._reference) if is_noisy else total

    def _reference(self) -> Tensor | None:
        return self.task.reference() if self.head.task.is_single_label else None

    def _pool(
        self, server: Tensors, total: Tensors, each: Sequence[Update], rng: np.random.Generator
    ) -> Tensors:
        member = f"{self.name}member/"
        _, state = split_off(server, (member,))
        head = torch.zeros(self.task.classes, self.width + 1)
        if not (totals := section(total, "moments/")):
            return state | as_layer(head, self.invariant, server)
        if readable := Totals.of_others(self._readable(totals)):
            head = self.head.shared(readable)
            if self.head.classes > 1 == readable.known.sum():
                warn(
                    "Only one class has enough patients to leave its sites, so the shared model "
                    "always names it. Each site's own model also knows the site's other classes."
                )
        elif self.task.settings.epsilon:
            raise InputError(
                "No site has enough examples to show through the noise. Raise --epsilon."
            )
        state |= {member + update.client: torch.tensor(True) for update in each}
        return state | prefixed(totals, self.pooled) | as_layer(head, self.invariant, server)

    def send_totals(self, server: Tensors, client: str, rng: np.random.Generator) -> Tensors:
        message = weights_in(server) | prefixed(section(server, self.pooled), self.pooled)
        member = f"{self.name}member/"
        return message | {member: torch.tensor(member + client in server)}

    def solve(self, result: LocalResult) -> tuple[Tensors, Tensors]:
        totals, data = section(result.message, self.pooled), result.data()
        is_member = result.message[f"{self.name}member/"]
        sent = section(result.private, f"{self.name}sent/") if is_member else {}
        rest = {name: value.double() - sent.get(name, 0) for name, value in totals.items()}
        local = LocalData(
            lambda rows: (self.features(data.model, x).cpu() for x in data.inputs(rows)),
            data.labels,
            data.targets,
            data.groups,
            data.class_weights,
        )
        fit, others = self.head.personalise(local), Totals.of_others(self._readable(rest))
        mixture = fit.cross_validate(others)
        own, shared = fit.head(others, mixture), as_head(result.weights, self.invariant)
        kept = as_layer(own - shared, self.specific, result.weights)
        if self.is_final:
            kept |= prefixed(others.tensors() if others else {}, "others/")
            kept["solved/"] = torch.tensor(True)
            kept |= prefixed(mixture.held_out(), HELD_OUT)
        return kept, {}

    def _kept_and_sent(self, contribution: Tensors) -> tuple[Tensors, Tensors]:
        """The site keeps what it sends, to take that out of the totals again."""
        return prefixed(contribution, f"{self.name}sent/"), prefixed(contribution, "moments/")


@dataclass(frozen=True)
class BackboneClosedForm(ClosedForm):
    """On features that take a pass through a backbone, so a site makes them once and keeps them."""

    def gathering(self) -> Exchange:
        return replace(super().gathering(), measure=None)

    def _contribute(self, result: LocalResult) -> tuple[Tensors, Tensors]:
        result, features = self._on_features(result, {})
        data = result.data()
        moments = Moments.of(
            self.head.columns(features, data.targets), data.labels, self.head.classes
        )
        kept, sent = self._plain._contribute(replace(result, measured=asdict(moments)))
        is_whole = len(features) == result.examples
        return kept | ({f"{self.name}features/": features} if is_whole else {}), sent

    def solve(self, result: LocalResult) -> tuple[Tensors, Tensors]:
        return self.solution(result)[0], {}

    def solution(self, result: LocalResult) -> tuple[Tensors, Tensor]:
        """What the site keeps, and the features of its training examples."""
        result, features = self._on_features(result, result.private)
        return self._plain.solve(result)[0], features

    @property
    def _plain(self) -> ClosedForm:
        fields: dict[str, Any] = vars(self) | {"features": inputs_themselves}
        return ClosedForm(**fields)

    @torch.no_grad()
    def _on_features(self, result: LocalResult, kept: Tensors) -> tuple[LocalResult, Tensor]:
        data = result.data()
        if (features := kept.get(f"{self.name}features/")) is None:
            batches = data.inputs(torch.arange(len(data.labels)))
            found = (self._quickly(data.model, x).float().cpu() for x in batches)
            features = torch.cat([torch.zeros(0, self.width), *found])
        data = replace(data, inputs=lambda rows: (features[each] for each in rows.split(1024)))
        return replace(result, data=lambda: data), features

    def _quickly(self, model: Any, x: Tensor) -> Tensor:
        is_halved = tunes_in_bfloat16(self.task.settings, x.device)
        with torch.autocast(x.device.type, torch.bfloat16, is_halved):
            return self.features(model, x)


@dataclass(frozen=True)
class Company:
    """What a site needs to solve again for itself, with the other sites' help or without it."""

    head: Head
    others: Totals | None

    @classmethod
    def of(cls, method: Method, private: Tensors) -> Self | None:
        """None unless the site's model is the closed form, which is cheap to make again."""
        if method.final_head is None or "solved/" not in private:
            return None
        return cls(method.final_head, Totals.of_others(section(private, "others/")))


def head_for(
    spec: ModelSpec, name: str | None = None, curves: Curves | Beside | None = None
) -> Head:
    task = TASKS[spec.settings.task]
    if not (name := name or task.head):
        raise InputError(f"The task {task.name} has no closed form. Use a method such as dfl.")
    return HEADS[name](task, spec.classes, spec.settings.class_weights == "balanced", curves)


def check_features(count: int) -> None:
    if count > MOST_FEATURES:
        raise InputError(
            f"The closed form takes at most {MOST_FEATURES:,} features, and here there are "
            f"{count:,}. Use fewer `layers` or columns, or a trained method such as dfl."
        )


def inputs_themselves(model: Any, x: Tensor) -> Tensor:
    return x


def extracted(model: Any, x: Tensor) -> Tensor:
    features: Tensor = model.extractor(x)
    return features


def as_head(weights: Tensors, name: str) -> Tensor:
    return torch.cat([weights[f"{name}.weight"], weights[f"{name}.bias"][:, None]], 1)


def as_layer(head: Tensor, name: str, like: Tensors) -> Tensors:
    kinds = (value.dtype for value in weights_in(like).values() if value.is_floating_point())
    head = head.to(next(kinds, torch.float32))
    return {f"{name}.weight": head[:, :-1].contiguous(), f"{name}.bias": head[:, -1].contiguous()}
