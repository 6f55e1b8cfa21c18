"""A custom model with layer types that the built-in models do not use."""

import torch
from torch import nn

from examples.gru import GRU4Rec

SMALL = {"dim": 16, "epochs": 1, "batch_size": 32, "patience": 0, "device": "cpu"}


class Layered(GRU4Rec):
    def add_layers(self):
        super().add_layers()
        dim = self.settings.dim
        self.head = nn.Sequential(nn.LazyLinear(dim), nn.BatchNorm1d(dim), nn.Linear(dim, dim), nn.Linear(dim, dim))
        self.head[3].weight = self.head[2].weight
        self.frozen = nn.Parameter(torch.ones(dim), requires_grad=False)
        self.unused = nn.Linear(2, 2)

    def encode(self, batch, rows=None):
        return self.head(super().encode(batch, rows)) * self.frozen
