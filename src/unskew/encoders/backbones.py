"""The built-in feature extractors. Each maps a batch of inputs to a batch of vectors."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

Shape = tuple[int, ...]


class Flatten(nn.Module):
    """Flatten pixel by pixel, the order in which channels-last feature maps lie in memory."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


class SideBySide(nn.Module):
    def __init__(self, *paths: nn.Module) -> None:
        super().__init__()
        self.paths = nn.ModuleList(paths)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([path(x) for path in self.paths], dim=1)


def _convolution(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, padding: int = 1
) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    ]


def _dense(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU()]


def _widen(width: float, *sizes: int) -> list[int]:
    return [max(1, round(size * width)) for size in sizes]


def tiny(shape: Shape, width: float) -> nn.Module:
    """Two 3x3 stride-2 convolutions of 6 and 16 channels with BatchNorm, then 32 features."""
    first, second, features = _widen(width, 6, 16, 32)
    side = -(-shape[0] // 4)
    return nn.Sequential(
        *_convolution(3, first, stride=2),
        *_convolution(first, second, stride=2),
        Flatten(),
        nn.Linear(second * side * side, features),
    )


def cnn(shape: Shape, width: float) -> nn.Module:
    """The FedAvg paper's network: 5x5 convolutions of 32 and 64 with pooling, 512 hidden."""
    first, second, features = _widen(width, 32, 64, 512)
    side = max(1, ((shape[0] - 4) // 2 - 4) // 2)
    return nn.Sequential(
        nn.Conv2d(3, first, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),  # the same result as before pooling, for a quarter of the work
        nn.Conv2d(first, second, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        Flatten(),
        nn.Linear(second * side * side, features),
        nn.ReLU(),
    )


def small(shape: Shape, width: float) -> nn.Module:
    """The default: convolutions with BatchNorm halve the image down to 4x4, then 160 features.

    Some features know where things are and the rest are pooled over the image. Either kind alone
    fails on some data: pooled ones on digits, and the others on shapes that move.
    """
    channels, most, placed, pooled = _widen(width, 16, 64, 96, 64)
    layers = _convolution(3, channels)
    side = shape[0]
    while side > 4:
        wider = min(2 * channels, most)
        layers += _convolution(channels, wider, stride=2)
        channels, side = wider, -(-side // 2)
    features = SideBySide(
        nn.Sequential(Flatten(), *_dense(channels * side * side, placed)),
        nn.Sequential(*_convolution(channels, pooled), nn.AvgPool2d(side), Flatten()),
    )
    return nn.Sequential(*layers, features)


def alexnet(shape: Shape, width: float) -> nn.Module:
    """AlexNet with BatchNorm after every hidden layer, as FedBN trains it on DomainNet."""
    side = min(6, max(1, (shape[0] - 31) // 32))
    return nn.Sequential(
        *_convolution(3, 64, kernel=11, stride=4, padding=2),
        nn.MaxPool2d(3, 2),
        *_convolution(64, 192, kernel=5, padding=2),
        nn.MaxPool2d(3, 2),
        *_convolution(192, 384),
        *_convolution(384, 256),
        *_convolution(256, 256),
        nn.MaxPool2d(3, 2),
        nn.AdaptiveAvgPool2d(side),
        Flatten(),
        *_dense(256 * side * side, 4096),
        *_dense(4096, 4096),
    )


def mlp(shape: Shape, width: float) -> nn.Module:
    """For vectors, whose columns the first layer standardises: 256 hidden features."""
    (features,) = _widen(width, 256)
    return nn.Sequential(nn.BatchNorm1d(shape[0]), *_dense(shape[0], features))


BACKBONES: dict[str, Callable[[Shape, float], nn.Module]] = {
    backbone.__name__: backbone for backbone in (small, tiny, cnn, alexnet, mlp)
}
