"""The optimizers' hyperparameters and state."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ..common.tiles import cdiv

# Elements of the flat buffers that one program updates. Each parameter starts at a multiple of it.
BLOCK_SIZE = 1024


class Hyperparameters(NamedTuple):
    learning_rate: float
    beta2: float
    weight_decay: float  # of matrices and tables
    beta1: float = 0.9
    eps: float = 1e-8


class AdamWState:
    """Adam's moments, the moving average and the 16-bit copy of `parameters`, each in one flat buffer.

    The lists hold a view for each parameter. `copy_dtype` is None where no copy is needed.
    """

    def __init__(self, parameters: Sequence[Tensor], copy_dtype: torch.dtype | None) -> None:
        self.parameters = list(parameters)
        block_counts = [max(1, cdiv(parameter.numel(), BLOCK_SIZE)) for parameter in parameters]
        self.first_blocks = [0, *accumulate(block_counts)]
        device = parameters[0].device if parameters else torch.device("cpu")
        size = self.first_blocks[-1] * BLOCK_SIZE
        self.is_flat = all(x.dtype == torch.float32 and x.is_contiguous() for x in parameters)
        self.flat_means, self.flat_squares, self.flat_averages = (
            torch.zeros(size * self.is_flat, dtype=torch.float32, device=device) for _ in range(3)
        )
        self.means, self.squares, self.averages = (
            self._split_by_parameter(flat) if self.is_flat else [torch.zeros_like(x) for x in parameters]
            for flat in (self.flat_means, self.flat_squares, self.flat_averages)
        )
        has_copies = copy_dtype is not None and self.is_flat
        self.flat_copies = torch.empty(size, dtype=copy_dtype, device=device) if has_copies else None
        self.copies = [] if self.flat_copies is None else self._split_by_parameter(self.flat_copies)
        # Every block counts its parameter's steps, so that no program reads a count that another increments.
        self.block_steps = torch.zeros(self.first_blocks[-1], dtype=torch.float32, device=device)
        self.steps = [self.block_steps[first] for first in self.first_blocks[:-1]]
        # For each block: its parameter's index, its index within the parameter, its size, and whether it decays.
        self.block_table = torch.empty(self.first_blocks[-1], 4, dtype=torch.int32, device="cpu")
        for index, (parameter, rows) in enumerate(zip(parameters, self.block_table.split(block_counts), strict=False)):
            rows[:, 0] = index
            rows[:, 2] = BLOCK_SIZE
            rows[:, 3] = parameter.dim() > 1
            rows[:, 1] = torch.arange(len(rows), device="cpu")
            rows[-1, 2] = parameter.numel() - (len(rows) - 1) * BLOCK_SIZE
        self.block_table = self.block_table.to(device)
        self.synchronize()

    def _split_by_parameter(self, flat: Tensor) -> list[Tensor]:
        pairs = zip(self.parameters, self.first_blocks, strict=False)
        return [flat.narrow(0, first * BLOCK_SIZE, x.numel()).view(x.shape) for x, first in pairs]

    @torch.no_grad()
    def synchronize(self) -> None:
        """Call this after writing to the parameters or to `steps`."""
        blocks = torch.arange(len(self.block_steps), device=self.block_steps.device)
        self.block_steps.copy_(self.block_steps[blocks - self.block_table[:, 1]])
        if self.copies:
            torch._foreach_copy_(self.copies, self.parameters)
