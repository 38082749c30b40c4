"""Where in an image a network finds its evidence."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

FINE_ENOUGH = 7
"""The side of a feature map that can still point at a part of an image."""


def grad_cam(network: nn.Module, x: Tensor, labels: Tensor) -> Tensor | None:
    """Maps (example, side, side) in [0, 1] of the evidence for each label; None without any
    feature map.

    Grad-CAM (Selvaraju et al., 2017), except that gradients are not averaged over positions. That
    changes nothing just before a global average, and stays right for networks that flatten.
    """
    maps: list[Tensor] = []

    def keep(module: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and output.ndim == 4 and output.shape[2] == output.shape[3]:
            maps.append(output)

    with ExitStack() as hooks, torch.enable_grad():
        for module in network.modules():
            hooks.enter_context(module.register_forward_hook(keep))
        logits = network(x.detach().requires_grad_())
        maps = [each for each in maps if each.requires_grad]
        if not maps:
            return None
        # What all classes share cannot change a prediction.
        evidence = logits.gather(1, labels[:, None]).sum() - logits.mean(1).sum()
        gradients = torch.autograd.grad(evidence, maps, allow_unused=True)
    used = [(each, g) for each, g in zip(maps, gradients, strict=True) if g is not None]
    if not used:
        return None
    side = min(FINE_ENOUGH, max(each.shape[2] for each, _ in used))
    chosen, gradient = [pair for pair in used if pair[0].shape[2] >= side][-1]
    heat = (gradient * chosen.detach()).sum(1).relu()
    return heat / heat.amax((1, 2), keepdim=True).clamp(min=1e-12)
