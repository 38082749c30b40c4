"""A frozen network rewritten to give the same outputs in fewer operations, on a CPU."""

import copy
from contextlib import suppress
from itertools import pairwise

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from unskew.encoders.winograd import WinogradConv


def sharing_weights(network: nn.Module) -> nn.Module:
    """A copy of the layers, over the same tensors."""
    weights = {id(each): each for each in (*network.parameters(), *network.buffers())}
    return copy.deepcopy(network, weights)


@torch.no_grad()
def quickened(network: nn.Module, shape: torch.Size) -> nn.Module:
    """With BatchNorm folded in and Winograd's convolutions, if that changes no output.

    Only a trial can tell: layers need not run in the order in which they were defined.
    """
    x = torch.rand(2, *shape, generator=torch.Generator().manual_seed(0))
    with suppress(Exception):
        rewritten = sharing_weights(network)
        for parent in list(rewritten.modules()):
            _fold_batch_norms(parent)
            for name, layer in parent.named_children():
                if isinstance(layer, nn.Conv2d) and WinogradConv.suits(layer):
                    setattr(parent, name, WinogradConv(layer))
        expected = network(x)
        if (rewritten(x) - expected).norm() <= 1e-4 * expected.norm():
            return rewritten
    return network


def _fold_batch_norms(parent: nn.Module) -> None:
    for (first, conv), (second, norm) in pairwise(list(parent.named_children())):
        if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
            folded = fuse_conv_bn_eval(conv, norm)
            folded.weight.data = folded.weight.contiguous(memory_format=torch.channels_last)
            setattr(parent, first, folded)
            setattr(parent, second, nn.Identity())
