"""Dropout masks that cost one integer multiplication per element.

Every row and every column gets a random 32-bit seed. An element is kept where the product of its row's seed, made
odd, and its column's seed, modulo 2^32, reaches a threshold. Multiplying by an odd number permutes the seeds, so the
decisions along a row are exactly independent. Both backends and both passes rebuild the same mask from the seeds.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def draw_dropout_seeds(shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.randint(-(2**31), 2**31 - 1, shape, dtype=torch.int32, device=device)


def compute_keep_threshold(probability: float) -> int:
    return int(probability * 2**32) - 2**31


def compute_keep_mask(row_seeds: Tensor, column_seeds: Tensor, probability: float, dtype: torch.dtype) -> Tensor:
    """[..., rows, columns] of ones (kept) and zeros (dropped)."""
    rows = (row_seeds | 1).unsqueeze(-1)
    columns = column_seeds.unsqueeze(-2)
    # Compiled C++ may not rely on a signed product wrapping around.
    products = (rows.long() * columns).int() if torch.compiler.is_compiling() else rows * columns
    return products.ge_(compute_keep_threshold(probability)).to(dtype)


def apply_dropout(x: Tensor, seeds: Tensor | None, probability: float) -> Tensor:
    """Dropout on a matrix. seeds: [rows + columns], those of the rows and then of the columns, or None."""
    if seeds is None:
        return x
    rows = x.shape[0]
    mask = compute_keep_mask(seeds[:rows], seeds[rows:], probability, x.dtype)
    # In place, unless autograd needs the mask.
    return (x * mask if x.requires_grad else mask.mul_(x)).mul_(1 / (1 - probability))


def dropout(x: Tensor, probability: float) -> Tensor:
    """Dropout on a matrix. torch's is one fused kernel on a GPU, but on a CPU it draws a number per element."""
    if probability == 0:
        return x
    if not x.is_cpu:
        return F.dropout(x, probability)
    return apply_dropout(x, draw_dropout_seeds((sum(x.shape),), x.device), probability)
