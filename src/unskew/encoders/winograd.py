"""3x3 convolutions with a quarter of the multiplications, by Winograd's F(4x4, 3x3).

Each tile of 6x6 inputs is transformed, multiplied with the transformed filters, and transformed
back into 4x4 outputs (Lavin and Gray, 2016). PyTorch has no such kernel for a CPU.
"""

from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

TILE, STEP = 6, 4
FEWEST_CHANNELS = 64
"""With fewer, the transforms cost what the products save."""

# The algorithm multiplies polynomials by their values at these points, and at infinity.
_POINTS = np.array([0, 1, -1, 2, -2])
_AT_ONE = TILE + 1
"""The place in a tile of the point (1, 1), which adds to each of its outputs alike."""


def _values(degrees: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, degrees, increasing=True), np.eye(degrees)[-1]])


_OF_FILTER, _OF_OUTPUT = _values(3), _values(STEP).T
_OF_INPUT = np.linalg.inv(_values(TILE)).T.round(12)


class WinogradConv(nn.Module):
    """Stands in for a frozen convolution that `suits`."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        transform = torch.from_numpy(np.kron(_OF_FILTER, _OF_FILTER))
        filters = torch.einsum("pk,oik->pio", transform, conv.weight.detach().double().flatten(2))
        self.filters = nn.Parameter(filters.float().contiguous(), requires_grad=False)
        self.bias = conv.bias

    @staticmethod
    def suits(layer: nn.Module) -> bool:
        return (
            type(layer) is nn.Conv2d
            and (layer.kernel_size, layer.padding) == ((3, 3), (1, 1))
            and (layer.stride, layer.dilation) == ((1, 1), (1, 1))
            and (layer.groups, layer.padding_mode) == (1, "zeros")
            and min(layer.in_channels, layer.out_channels) >= FEWEST_CHANNELS
        )

    def forward(self, x: Tensor) -> Tensor:
        count, channels, height, width = x.shape
        to_tiles, to_pixels = _transforms(height, width)
        tiles = to_tiles(x.permute(2, 3, 0, 1).reshape(height * width, -1))
        products = tiles.view(TILE**2, -1, channels) @ self.filters
        if self.bias is not None:
            products[_AT_ONE].add_(self.bias)
        y = to_pixels(products.view(len(tiles), -1))
        return y.view(height, width, count, -1).permute(2, 3, 0, 1)


class _SparseMatrix:
    """Multiplies as a weighted sum of rows, which is quicker than `torch.sparse`."""

    def __init__(self, matrix: "csr_matrix") -> None:
        self.rows, self.starts = torch.tensor(matrix.indices), torch.tensor(matrix.indptr[:-1])
        self.weights = torch.tensor(matrix.data).float()

    def __call__(self, x: Tensor) -> Tensor:
        return F.embedding_bag(
            self.rows, x.contiguous(), self.starts, mode="sum", per_sample_weights=self.weights
        )


@cache
def _transforms(height: int, width: int) -> tuple[_SparseMatrix, _SparseMatrix]:
    """From an image's pixels to its tiles, ordered by the place within a tile, and back."""
    from scipy import sparse

    to_tiles, to_pixels = (
        sparse.kron(*pair, "csr") for pair in zip(_along(height), _along(width), strict=True)
    )
    rows = np.arange(to_tiles.shape[0]).reshape(-1, TILE, -(-width // STEP), TILE)
    order = rows.transpose(1, 3, 0, 2).ravel()
    return _SparseMatrix(to_tiles[order]), _SparseMatrix(to_pixels[:, order])


def _along(length: int) -> tuple[np.ndarray, np.ndarray]:
    """The two transforms of one line. The padding holds zeros, so it is left out."""
    starts = range(0, length, STEP)
    to_tiles = np.vstack([_OF_INPUT @ np.eye(TILE, length, start - 1) for start in starts])
    return to_tiles, np.kron(np.eye(len(starts)), _OF_OUTPUT)[:length]
