"""Arithmetic shared by the PyTorch backends."""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

LOG2_E = math.log2(math.e)
CPU_HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()

# torch sends float32 matmuls to MKL, which leaves AVX-512 unused on AMD processors. oneDNN uses it on all.
_ONEDNN_IS_FASTER = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
# oneDNN compiles code for each new shape, which pays off only for a large matmul.
_ONEDNN_MIN_MULTIPLY_ADDS = 2**22


def get_accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float64 else torch.float32


def add_by_index_(sums: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    """sums[row, indices[row, j]] += values[row, j], deterministically. A GPU's `scatter_add_` adds in any order."""
    if sums.is_cuda:
        rows = torch.arange(sums.shape[0], device=sums.device).unsqueeze(1)
        return sums.index_put_((rows, indices), values, accumulate=True)
    return sums.scatter_add_(1, indices if values.dim() == 2 else indices.unsqueeze(2).expand_as(values), values)


def _matmul_on_onednn(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")


@cache
def has_onednn_matmul() -> bool:
    """Whether torch's private oneDNN matmul is faster here and still works. A release may remove or change it."""
    left = torch.arange(12, dtype=torch.float32, device="cpu").view(4, 3)
    try:
        return _ONEDNN_IS_FASTER and torch.equal(_matmul_on_onednn(left, left[:2]), (left[:, None] * left[:2]).sum(2))
    except (AttributeError, RuntimeError, TypeError):
        return False


def should_use_onednn(left: Tensor, columns: int) -> bool:
    """Whether oneDNN should multiply `left`. It caches code per shape, so a caller whose sizes vary must round them."""
    is_large = left.shape[-2] * left.shape[-1] * columns >= _ONEDNN_MIN_MULTIPLY_ADDS
    return is_large and left.is_cpu and left.dtype == torch.float32 and has_onednn_matmul()


def pad_rows(rows: Tensor, multiple: int) -> Tensor:
    padding = -len(rows) % multiple
    return torch.cat([rows, rows.new_zeros(padding, *rows.shape[1:])]) if padding else rows


def matmul_rows(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left @ right.T + bias"""
    if should_use_onednn(left, len(right)) and (right.is_contiguous() or right.T.is_contiguous()):
        return _matmul_on_onednn(left, right, bias)
    return F.linear(left, right, bias)


def matmul_columns(left: Tensor, right: Tensor) -> Tensor:
    """left.T @ right, possibly as a transposed view.

    One operand is copied, and it should be the narrower: oneDNN copies the first, and `F.linear` the second.
    """
    if (left.shape[1] > right.shape[1]) == should_use_onednn(left, right.shape[1]):
        return matmul_rows(right.T, left.T).T
    return matmul_rows(left.T, right.T)


def matmul_batched(left: Tensor, right: Tensor, scale: float = 1.0, *, out: Tensor | None = None) -> Tensor:
    """scale * (left @ right), of [batch, m, k] and [batch, k, n]."""
    batch, m, k = left.shape
    n = right.shape[2]
    if should_use_onednn(left, n) and (m | k | n) % 32 == 0:
        out = left.new_empty(batch, m, n) if out is None else out
        for left_matrix, right_matrix, out_matrix in zip(left, right, out, strict=True):
            torch.mul(matmul_rows(left_matrix, right_matrix.T), scale, out=out_matrix)
        return out
    if out is not None and out.is_contiguous():
        return out.baddbmm_(left, right, beta=0, alpha=scale)
    products = left.new_empty(batch, m, n).baddbmm_(left, right, beta=0, alpha=scale)
    return products if out is None else out.copy_(products)
