"""Rotary positions."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..batching.batch import Batch


class RotaryCosSin(NamedTuple):
    """[tokens, head_dim // 2] each, for `apply_rotary`."""

    cos: Tensor
    sin: Tensor


def compute_frequencies(count: int, base: float) -> Tensor:
    return base ** -(torch.arange(count, dtype=torch.float64) / max(count, 1))


class RotaryEmbedding(nn.Module):
    """Rotary positions (Su et al. 2021), which make attention depend only on the distance between two events."""

    cos_sin: Tensor

    def __init__(self, max_len: int, head_dim: int) -> None:
        super().__init__()
        angles = torch.arange(max_len).unsqueeze(1) * compute_frequencies(head_dim // 2, 1000)
        self.register_buffer("cos_sin", torch.stack([angles.cos(), angles.sin()], 1).float(), persistent=False)

    def forward(self, batch: Batch) -> RotaryCosSin:
        return RotaryCosSin(*self.cos_sin.index_select(0, batch.ages).unbind(1))
