"""What a method declares: its exchanges, and the parts that the replies of each consist of."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal
from urllib.parse import quote

import numpy as np
import torch
from torch import Tensor

from unskew.errors import InputError
from unskew.methods.method_checks import check_arguments, check_type
from unskew.methods.phase import Batch
from unskew.privacy.floor import Floor
from unskew.privacy.gaussian import Budget
from unskew.tensors import Tensors, weighted_mean

CLASS_COUNTS = "labels/counts"
"""Besides the shared weights, the one tensor that may leave a site without consent."""
POOLED = "pooled/"
"""The section of the server's state that a finished run keeps, for sites that join later."""
HELD_OUT = "held-out/"
"""The section of a site's private state with cross-validated `outputs` for some training `rows`.
Its probabilities and thresholds are then fitted on those, besides the validation examples."""


@dataclass(frozen=True)
class Part:
    """Some tensors of a site's reply: how the server gets them, and what a site must allow.

    Attributes:
        reduce: With `"mean"` the server gets the mean over sites, weighted by their numbers of
            training examples. With `"sum"` it gets the sum, and with `"each"` every site's own.
        consent: A real site sends the part only under `--share CONSENT`. Only the shared weights
            and `labels/counts` may do without.
        optional: A site that has not consented leaves an optional part out. Otherwise it refuses
            to join. A mean or a sum is formed only if every reply holds the part.
        counts: Each tensor sorts the site's training examples into counts. A real site sends
            those that may be of fewer patients than its `--min-count` as 0.
    """

    reduce: Literal["mean", "sum", "each"]
    consent: str | None = None
    optional: bool = False
    counts: bool = False

    def __post_init__(self) -> None:
        if self.reduce not in ("mean", "sum", "each"):
            raise InputError(f"A part is reduced by mean, sum or each, not by {self.reduce!r}.")


@dataclass(frozen=True)
class TrainingData:
    """A site's training examples, for a method that fits something to them without a round.

    Attributes:
        model: The site's model, in evaluation mode.
        inputs: From the numbers of some examples to their inputs, in batches and in that order.
        labels: The number of each example's class.
        groups: A number for each example, which it shares with its copies and its group.
        class_weights: The weight of each class in the loss.
        targets: As in `Batch`.
        units: Equal for the examples that differential privacy protects as one.
        budget: Under `epsilon`, what the reply may spend.
    """

    model: Any
    inputs: Callable[[Tensor], Iterator[Tensor]]
    labels: Tensor
    groups: Tensor
    class_weights: Tensor
    targets: Tensor | None = None
    units: Tensor | None = None
    budget: Budget | None = None


def _no_data() -> TrainingData:
    raise InputError("Only the reply to an opening or closing exchange has `data`.")


@dataclass(frozen=True)
class LocalResult:
    """All that a site has in hand when it writes its reply.

    Attributes:
        weights: The site's weights. In a round, they are those after training.
        private: Its private state as it was before the exchange, which at first is empty.
        message: What the server sent.
        measured: What the exchange's `measure` gave, summed over the training examples.
        class_counts: The number of training examples of each class.
        style: A function that gives the `mean` and `deviation` of each colour channel or column
            of the training inputs.
        rate: The learning rate of this round, or 0 outside a round.
        steps: The optimiser steps that each phase took, or 0 outside a round.
        data: In an opening or closing exchange, a function that gives the `TrainingData`. If the
            exchange has parts, it holds just what `measure` saw.
        losses: The mean of each loss term in this round, as `phase/term`.
        floor: The fewest `patients` that the site wants behind whatever it sends.
    """

    weights: Tensors
    private: Tensors
    message: Tensors
    measured: Tensors
    class_counts: Tensor
    style: Callable[[], Tensors]
    rate: float = 0.0
    steps: int = 0
    data: Callable[[], TrainingData] = _no_data
    losses: Mapping[str, float] = field(default_factory=dict)
    floor: Floor = field(default_factory=Floor)

    @property
    def examples(self) -> int:
        """The number of training examples."""
        return int(self.class_counts.sum())


@dataclass(frozen=True)
class Update:
    """What the server gets of one site.

    Attributes:
        client: The site's name.
        examples: The number of its training examples.
        tensors: What it sent.
    """

    client: str
    examples: int
    tensors: Tensors


Send = Callable[[Tensors, str, np.random.Generator], Tensors]
Measure = Callable[[Any, Batch], Tensors]
Reply = Callable[[LocalResult], tuple[Tensors, Tensors]]
ServerUpdate = Callable[[Tensors, Tensors, Sequence[Update], np.random.Generator], Tensors]


def nothing(server: Tensors, client: str, rng: np.random.Generator) -> Tensors:
    """The `send` of an exchange in which a site only tells of its data."""
    return {}


def take_total(
    server: Tensors, total: Tensors, each: Sequence[Update], rng: np.random.Generator
) -> Tensors:
    return server | total


@dataclass(frozen=True)
class Exchange:
    """One trip from the server to the sites and back.

    Attributes:
        name: What errors, a site's audit log and `--dry-run` call it.
        parts: The parts of a reply, by the prefix of their tensors' names. The longest prefix
            wins, and `""` stands for the shared weights. Any other tensor is an error.
        send: At the server, `(server, client, rng)` to the message. By default it is
            `Method.send` in a round, and the server's weights otherwise.
        measure: At a site, `(model, batch)` to tensors, which are summed over the batches. It
            sees each training example once, without augmentation or gradients, in evaluation
            mode, and in a round after training.
        reply: At a site, a `LocalResult` to the next private state and the tensors to send. By
            default a site sends what it measured, and in a round what `Method.reply` gives too.
        update: At the server, `(server, total, each, rng)` to its whole next state. `total` holds
            the means and sums, and `each` an `Update` per site, in name order, with the other
            parts. By default it is `server | total`.

    Examples:
        >>> exchange = Exchange("train", {"": Part("mean"), "stats/": Part("sum", "stats")})
        >>> exchange.part_of("stats/squares").consent
        'stats'
        >>> exchange.part_of("notes/x") is None
        True
    """

    name: str
    parts: Mapping[str, Part]
    send: Send | None = None
    measure: Measure | None = None
    reply: Reply | None = None
    update: ServerUpdate = take_total

    def __post_init__(self) -> None:
        where = f"of the exchange {self.name!r}"
        check_arguments(f"`send` {where}", self.send, "server", "client", "rng")
        check_arguments(f"`measure` {where}", self.measure, "model", "batch")
        check_arguments(f"`reply` {where}", self.reply, "result")
        check_arguments(f"`update` {where}", self.update, "server", "total", "each", "rng")
        for prefix, part in self.parts.items():
            check_type(f"The part {prefix!r} {where}", part, Part)
            if part.consent is None and prefix != (CLASS_COUNTS if part.counts else ""):
                name = re.sub(r"\W.*", "", prefix) or "NAME"
                raise InputError(
                    f"The part {prefix!r} {where} needs the name of a "
                    f"consent, as in Part({part.reduce!r}, {name!r}). Only the shared weights do "
                    f"without, and {CLASS_COUNTS} with counts=True."
                )

    def part_of(self, name: str) -> Part | None:
        """The part that a tensor of this name belongs to, if any."""
        whole_names = {"": "/" not in name, CLASS_COUNTS: name == CLASS_COUNTS}
        prefixes = [p for p in self.parts if whole_names.get(p, name.startswith(p))]
        return self.parts[max(prefixes, key=len)] if prefixes else None


@dataclass(frozen=True)
class Exchanges:
    """Every exchange of a method, in the order in which they take place.

    Attributes:
        opening: These reach every site once, before the first round.
        round: This is repeated with each round's sites, which train `Method.phases` before they
            measure and reply. Without it there are no rounds.
        closing: These reach every site once, in the state of the round that validation
            selected. The models are then personalised, validated and tested.
        aside: Prefixes of the weights and sections that the round has nothing to do with. What
            the opening exchanges left under them is still there when it is over.

    What a round keeps replaces the site's private state, and what the others keep is added to
    it. A site that joins a finished run repeats the opening and closing exchanges that have no
    parts, with the shared weights and the section `pooled/` as the server's state.
    """

    opening: Sequence[Exchange] = ()
    round: Exchange | None = None
    closing: Sequence[Exchange] = ()
    aside: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_type("`opening`", self.opening, Exchange, many=True)
        check_type("`closing`", self.closing, Exchange, many=True)
        if self.round is not None:
            check_type("`round`", self.round, Exchange)
        for exchange in (*self.opening, *self.closing):
            if "" in exchange.parts and exchange.parts[""].consent is None:
                raise InputError(
                    f"The part '' of the exchange {exchange.name!r} needs the name of a consent. "
                    "The shared weights do without one only in the round, which trains them."
                )


def section_name(client: str) -> str:
    """A site's name without any `/`, for a section of the server's state."""
    return quote(client, safe="", errors="backslashreplace")


def reduce(
    updates: Sequence[Update], part_of: Callable[[str], Part]
) -> tuple[Tensors, list[Update]]:
    """The means and sums of what sites sent, and each site's other tensors."""
    names: dict[str, list[str]] = defaultdict(list)
    for name in dict.fromkeys(name for update in updates for name in update.tensors):
        part = part_of(name)
        lacking = [update.client for update in updates if name not in update.tensors]
        if part.reduce == "each" or not lacking:
            names[part.reduce].append(name)
        elif not part.optional:
            raise InputError(
                f"The {part.reduce} of {name!r} needs it from every site, but {lacking[0]!r} "
                "sent none. Send it always, or reduce its part by each."
            )

    def only(kind: str, update: Update) -> Tensors:
        return {name: update.tensors[name] for name in names[kind] if name in update.tensors}

    means = weighted_mean([only("mean", u) for u in updates], [u.examples for u in updates])
    sums = {name: _sum([update.tensors[name] for update in updates]) for name in names["sum"]}
    return means | sums, [replace(update, tensors=only("each", update)) for update in updates]


def _sum(values: Sequence[Tensor]) -> Tensor:
    """One after another, so that the bits do not depend on the machine's threads."""
    start = torch.zeros_like(values[0], dtype=values[0].sum().dtype)  # booleans add up to counts
    return sum(values, start)
