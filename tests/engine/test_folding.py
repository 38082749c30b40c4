"""The rewritten network of a feature pass must give the outputs of the plain one."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from unskew.encoders.folding import quickened
from unskew.encoders.layers import SeveralLayers
from unskew.encoders.pretrained import timm_backbone
from unskew.encoders.winograd import WinogradConv


def with_statistics(network):
    """A new BatchNorm layer changes next to nothing, and would hide a wrong folding."""
    torch.manual_seed(0)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for values in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                nn.init.uniform_(values, 0.5, 1.5)
    return network.eval().requires_grad_(False)


def count(network, kind):
    return sum(isinstance(layer, kind) for layer in network.modules())


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(1, 13), st.integers(1, 13)),
    bias=st.booleans(),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_winograd_gives_the_convolution_at_any_size(shape, bias, layout):
    torch.manual_seed(0)
    conv = nn.Conv2d(shape[1], 3, 3, padding=1, bias=bias).requires_grad_(False)
    x = torch.randn(shape).contiguous(memory_format=layout)
    torch.testing.assert_close(WinogradConv(conv)(x), conv(x), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        {"kernel_size": 5},
        {"padding": 0},
        {"stride": 2},
        {"dilation": 2},
        {"groups": 2},
        {"padding_mode": "reflect"},
        {"in_channels": 3},
    ],
)
def test_winograd_leaves_other_convolutions_alone(change):
    usual = {"in_channels": 64, "out_channels": 64, "kernel_size": 3, "padding": 1}
    assert WinogradConv.suits(nn.Conv2d(**usual))
    assert not WinogradConv.suits(nn.Conv2d(**usual | change))


def test_a_resnet_is_rewritten_and_the_original_is_kept():
    trunk = with_statistics(SeveralLayers(timm_backbone("resnet18", 40, False, None), [3, 4]))
    x = torch.rand(5, 3, 40, 40)
    before = trunk(x)

    rewritten = quickened(trunk, x.shape[1:])

    assert (count(rewritten, WinogradConv), count(rewritten, nn.BatchNorm2d)) == (13, 0)
    torch.testing.assert_close(rewritten(x), before, rtol=1e-3, atol=1e-4)
    assert torch.equal(trunk(x), before)


class NormFirst(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, outputs, 1), nn.BatchNorm2d(3)

    def forward(self, x):
        return self.conv(self.norm(x))


@pytest.mark.parametrize("outputs", [3, 4])
def test_layers_that_run_in_another_order_are_not_folded(outputs):
    network = with_statistics(NormFirst(outputs))
    assert quickened(network, torch.Size([3, 8, 8])) is network
