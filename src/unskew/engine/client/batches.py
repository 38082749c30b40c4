"""One site's batches for one round. Every phase of the round sees the same ones."""

import numpy as np
import torch
from torch import Tensor

from unskew.config.settings import Settings
from unskew.data import Examples
from unskew.engine.client.augmentation import style_changes, transformed
from unskew.engine.client.inputs import Hardware, read
from unskew.randomness import generator, seeded_torch
from unskew.tensors import Tensors, Transform


class Batches:
    """Every batch is full: the last one of an epoch is filled up from the next shuffle."""

    def __init__(
        self,
        examples: Examples,
        settings: Settings,
        hardware: Hardware,
        rng: np.random.Generator,
        on_device: Tensor | None = None,
        transform: Transform | None = None,
    ) -> None:
        self.examples, self.hardware, self.rng, self.on_device = examples, hardware, rng, on_device
        count = len(examples)
        size = max(2, min(settings.batch_size, count))  # BatchNorm cannot train on one example
        steps_per_epoch = -(-count // size)
        by_epochs = max(settings.local_epochs * steps_per_epoch, settings.fewest_steps or 0)
        self.steps = settings.local_steps or by_epochs
        shuffles = [rng.permutation(count) for _ in range(-(-self.steps * size // count))]
        self.index = np.concatenate(shuffles)[: self.steps * size].reshape(self.steps, size)
        self.labels = hardware.place(examples.labels[self.index])
        self.targets = (
            None if examples.targets is None else hardware.place(examples.targets[self.index])
        )
        self.device_index = hardware.place(self.index)

        self.augmenter = None
        if settings.augment:
            shape = (*self.index.shape, *examples.inputs(slice(1)).shape[1:])
            self.augmenter = examples.input.augmenter(settings.augment, shape, rng, hardware.device)
        self.transform = transform
        self.transform_seed = int(rng.integers(2**62)) if transform else 0

        self.fresh_steps = (
            self.steps if settings.augment or transform else min(self.steps, steps_per_epoch)
        )
        """After this many steps, inputs only repeat."""
        self.first_seen = hardware.place(np.argsort(shuffles[0])[self.index])
        """Where in the first epoch each input stood."""
        self.styles: tuple[Tensor, Tensor] | None = None

    def restyle(self, own: Tensors, others: Tensors) -> None:
        """Half of the inputs, at random, take the style of a random site."""
        options = {name: torch.cat([own[name][None], others[name]]) for name in own}
        picks = self.rng.integers(1, len(options["mean"]), self.index.shape)
        picks *= self.rng.integers(2, size=picks.shape)
        scale, shift = style_changes(own, options)
        self.styles = self.hardware.place(scale[picks]), self.hardware.place(shift[picks])

    def noise(self, per_example: int) -> Tensor:
        return self.hardware.place(self.rng.standard_normal((*self.index.shape, per_example)))

    def stored_inputs(self, step: int) -> Tensor:
        if self.on_device is not None:
            x = self.on_device[self.device_index[step]]
        else:
            x = read(self.examples, self.index[step]).to(self.hardware.device)
            if prefetch := getattr(self.examples.store, "prefetch", None):
                prefetch(self.examples.rows[self.index[(step + 1) % self.steps]])
        x = self.augmenter(x, step) if self.augmenter else x
        if self.transform is None:
            return x
        with seeded_torch(generator(self.transform_seed, step)):
            return transformed(self.examples.input, x, self.transform)
