"""How much each class counts in a site's loss."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from unskew.config.settings import Settings

MOST_WEIGHT = 5
"""In a batch of up to 32, one example that weighs more throws the network far off in a step."""
OUT_OF_SIGHT = -100.0


@dataclass(frozen=True)
class ClassBalance:
    weights: Tensor
    offsets: Tensor
    """Added to the logits in training."""

    def sparing(self, classes: Tensor) -> Self:
        """The loss does not see these classes, so training does not teach that they never occur."""
        return replace(self, offsets=self.offsets.masked_fill(classes, OUT_OF_SIGHT))


def class_balance(counts: Tensor, classes: Sequence[str], settings: Settings) -> ClassBalance:
    """Balanced weights are `n / (classes * n_c)`, unless some class would weigh too much.

    Then no class weighs more than 1, and a rarer one has its logit lowered in training instead, as
    in the logit adjustment of Menon et al. (2021). The best prediction is still the balanced one.
    """
    no_offsets = torch.zeros(len(classes))
    if settings.class_weights != "balanced":
        by_name = settings.class_weights if isinstance(settings.class_weights, dict) else {}
        return ClassBalance(torch.tensor([by_name.get(name, 1.0) for name in classes]), no_offsets)
    full = counts.sum() / (counts > 0).sum() / counts.clamp(min=1)

    most = MOST_WEIGHT * max(1, settings.batch_size / 32)
    if full[counts > 0].max() <= most:
        # A class that only the validation data holds must not swamp its loss.
        return ClassBalance(full.clamp(max=most), no_offsets)
    return ClassBalance(full.clamp(max=1), -full.clamp(min=1).log())
