"""How a frozen backbone's features go together, learned from no site's data."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from unskew.inputs import InputSpec
from unskew.inputs.images.doodles import doodle
from unskew.progress import advance
from unskew.randomness import generator

MOST_DOODLES, AT_ONCE = 2000, 50


@torch.no_grad()
def usual_correlations(trunk: nn.Module, spec: InputSpec, features: int) -> Tensor:
    network, rng, found = copy.deepcopy(trunk).cpu().float().eval(), generator(0, "doodles"), []
    count = min(MOST_DOODLES, 4 * features)
    for done in range(0, count, AT_ONCE):
        advance("reference pictures", done, count)
        pixels = np.stack([doodle(spec.shape[0], rng) for _ in range(AT_ONCE)])
        found.append(network(spec.input.network_input(torch.from_numpy(pixels).float())))
    advance("reference pictures", count, count)
    return torch.corrcoef(torch.cat(found).double().T).nan_to_num(0).fill_diagonal_(1)
