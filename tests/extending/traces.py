"""A kind of input from outside: a text file with two leads of a signal."""

import numpy as np
from torch import nn

import unskew


class Traces(unskew.Input):
    name, suffixes = "traces", (".trace",)

    def decode(self, path, spec):
        return np.loadtxt(path)

    def network(self, shape, width):
        return nn.Sequential(
            nn.Conv1d(shape[0], 8, 3), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten()
        )
