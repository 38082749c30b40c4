"""FedGen (Zhu, Hong and Zhou, 2021)."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn
from torch.func import functional_call

from unskew.encoders.networks import Classifier
from unskew.encoders.normalisation import is_statistic
from unskew.methods.contract import Method, ModelSpec
from unskew.methods.exchange import CLASS_COUNTS, Exchange, Exchanges, Part, Update
from unskew.methods.phase import Batch, Phase
from unskew.randomness import seeded_torch
from unskew.tensors import Tensors, prefixed, section, weighted_mean, weights_in, weights_of

NOISE = 32
HIDDEN = 256
GENERATOR_BATCH = 32
GENERATOR_WEIGHT_DECAY = 0.01
GENERATOR_LR_DECAY = 0.98


class Generator(nn.Module):
    """From noise and a label to a feature vector."""

    def __init__(self, task: ModelSpec) -> None:
        super().__init__()
        self.classes = task.classes
        self.layers = nn.Sequential(
            nn.Linear(NOISE + task.classes, HIDDEN),
            nn.BatchNorm1d(HIDDEN),
            nn.ReLU(),
            nn.Linear(HIDDEN, task.features),
        )

    def forward(self, noise: Tensor, labels: Tensor) -> Tensor:
        one_hot = labels[:, None] == torch.arange(self.classes, device=labels.device)
        features: Tensor = self.layers(torch.cat([noise, one_hot.to(noise.dtype)], dim=1))
        return features


class FedGen(Method):
    """FedAvg plus a generator of features, which the server distils from the sites' heads."""

    class Options(Method.Options):
        weight: float = Field(10.0, ge=0, description="First weight of the generated features.")
        decay: float = Field(0.98, gt=0, le=1, description="Factor on `weight` in each round.")
        generator_steps: int = Field(50, ge=1, description="The server's Adam steps each round.")
        generator_lr: float = Field(3e-4, gt=0, description="First rate of the generator.")
        follow_authors: bool = Field(True, description="Take the details of the authors' code.")

    def __init__(self, options: Options, task: ModelSpec) -> None:
        super().__init__(options, task)
        self.follows_authors = options.follow_authors
        self.generator = Generator(task).eval()  # only its form: the weights come in messages

    def exchanges(self) -> Exchanges:
        parts = {"": Part("each"), CLASS_COUNTS: Part("each", counts=True)}
        return Exchanges(round=Exchange("train", parts, update=self._update))

    def send(self, server: Tensors, client: str, rng: np.random.Generator) -> Tensors:
        return {name: value for name, value in server.items() if not name.startswith("adam/")}

    def _update(
        self, server: Tensors, total: Tensors, each: Sequence[Update], rng: np.random.Generator
    ) -> Tensors:
        with seeded_torch(rng):
            generator = self._train_generator(server, each)
        mean = weighted_mean([weights_in(u.tensors) for u in each], [u.examples for u in each])
        return weights_in(server) | mean | generator

    def _train_generator(self, server: Tensors, updates: Sequence[Update]) -> Tensors:
        heads, biases, counts = (
            torch.stack([update.tensors[name] for update in updates])
            for name in ("head.weight", "head.bias", CLASS_COUNTS)
        )
        present = counts.sum(0) > 0
        shares = counts / counts.sum(0).clamp(min=1)

        generator = Generator(self.task).to(heads.dtype)
        rate, decay = self.options.generator_lr, 0.0
        if self.follows_authors:
            rounds = int(server.get("adam/layers.0.weight/step", 0)) // self.options.generator_steps
            rate, decay = rate * GENERATOR_LR_DECAY**rounds, GENERATOR_WEIGHT_DECAY
        adam = torch.optim.Adam(generator.parameters(), rate, weight_decay=decay, fused=True)
        if "labels/present" in server:
            generator.load_state_dict(section(server, "generator/"))
            for name, weight in generator.named_parameters():
                moments = section(server, f"adam/{name}/")
                adam.state[weight] = {key: value.clone() for key, value in moments.items()}

        for _ in range(self.options.generator_steps):
            labels = torch.multinomial(present.float(), GENERATOR_BATCH, replacement=True)
            noise = self._noise(torch.randn(GENERATOR_BATCH, NOISE, dtype=heads.dtype))
            features = generator(noise, labels)
            logits = heads @ features.T + biases[:, :, None]
            losses = F.cross_entropy(logits, labels.expand(len(heads), -1), reduction="none")
            loss = (shares[:, labels] * losses).sum(0).mean() + _sameness(noise, features)
            adam.zero_grad()
            loss.backward()
            adam.step()

        state = prefixed(weights_of(generator), "generator/") | {"labels/present": present}
        for name, weight in generator.named_parameters():
            state |= prefixed(adam.state[weight], f"adam/{name}/")
        return state

    def phases(self, round: int, message: Tensors) -> Sequence[Phase]:
        if "labels/present" not in message:
            return super().phases(round, message)
        loss = partial(self.loss, weight=self.options.weight * self.options.decay**round)
        return [Phase("train", loss, noise=2 * NOISE + self.task.classes)]

    def loss(self, model: Classifier, batch: Batch, weight: float) -> Tensors:
        noise, more_noise, lottery = batch.noise.split([NOISE, NOISE, self.task.classes], dim=1)
        noise, more_noise = self._noise(noise), self._noise(more_noise)
        labels = lottery.masked_fill(~batch.message["labels/present"], -torch.inf).argmax(1)
        generate = partial(functional_call, self.generator, section(batch.message, "generator/"))

        logits = model(batch.x)
        teacher = model.head(generate((noise, batch.y))).detach().log_softmax(1)
        divergence = (teacher.exp() * (teacher - logits.log_softmax(1))).sum(1).mean()
        generated = F.cross_entropy(model.head(generate((more_noise, labels))), labels)
        return {
            "cross_entropy": batch.cross_entropy(logits),
            "generated": weight * generated,
            "distillation": weight * divergence,
        }

    def reply(
        self, weights: Tensors, private: Tensors, class_counts: Tensor
    ) -> tuple[Tensors, Tensors]:
        """A site goes on with its own statistics. Their mean serves only the shared model."""
        own = filter(is_statistic, weights) if self.follows_authors else ()
        return {name: weights[name] for name in own}, weights | {CLASS_COUNTS: class_counts}

    def _noise(self, normal: Tensor) -> Tensor:
        """The authors draw it uniformly from [0, 1]."""
        noise: Tensor = torch.special.ndtr(normal) if self.follows_authors else normal
        return noise


def _sameness(noise: Tensor, features: Tensor) -> Tensor:
    """Near 1 when different noise gives the same features, and near 0 when they are diverse."""
    noise_distance = (noise[:, None] - noise).square().mean(2)
    feature_distance = torch.cdist(features, features, p=1) / features.shape[1]
    return (-(noise_distance * feature_distance).mean()).exp()
