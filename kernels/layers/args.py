"""The arguments and outputs of the layer ops, shared by both backends."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..common.arithmetic import get_accumulator_dtype
from ..common.registry import Grads, allocate_grads_like


class LinearArgs(NamedTuple):
    x: Tensor  # [rows, in_features]
    weight: Tensor  # [out_features, in_features]
    bias: Tensor | None  # [out_features], contiguous
    activation: str  # of x
    dtype: torch.dtype  # of the matmuls and the output
    triton: bool

    def allocate_outputs(self) -> "LinearOutputs":
        return LinearOutputs(self.x.new_empty(self.x.shape[0], self.weight.shape[0], dtype=self.dtype))

    def allocate_grads(self, _outputs: "LinearOutputs", _grads: Grads, needs: Sequence[bool]) -> Grads:
        return allocate_grads_like((self.x, self.weight, self.bias), needs)


class LinearOutputs(NamedTuple):
    out: Tensor


class AddNormArgs(NamedTuple):
    x: Tensor  # [rows, dim]
    residual: Tensor | None  # [rows, dim]
    weight: Tensor | None  # [dim], contiguous
    bias: Tensor | None
    dropout_seeds: Tensor | None  # [rows + dim]: the dropout seeds of the rows, then of the columns
    dropout_p: float
    eps: float
    x_dtype: torch.dtype  # the backward pass does not keep x or the residual
    residual_dtype: torch.dtype | None
    total_dtype: torch.dtype
    normed_dtype: torch.dtype
    triton: bool

    def allocate_outputs(self) -> "AddNormOutputs":
        x = self.x
        rows = self.x.shape[0]
        mean, rstd = (x.new_empty(rows, 1, dtype=get_accumulator_dtype(self.total_dtype)) for _ in range(2))
        total = x.new_empty(x.shape, dtype=self.total_dtype)
        normed = x.new_empty(x.shape, dtype=self.normed_dtype)
        return AddNormOutputs(total, normed, mean, rstd)

    def allocate_grads(self, outputs: "AddNormOutputs", _grads: Grads, needs: Sequence[bool]) -> Grads:
        total = outputs.total
        dtypes = (self.x_dtype, self.residual_dtype)
        row_grads = [total.new_empty(total.shape, dtype=dtypes[index]) if needs[index] else None for index in range(2)]
        return [*row_grads, *allocate_grads_like((self.weight, self.bias), needs[2:])]


class AddNormOutputs(NamedTuple):
    total: Tensor
    normed: Tensor
    mean: Tensor  # [rows, 1]
    rstd: Tensor  # [rows, 1]: 1 / sqrt(variance + eps)


class RotaryArgs(NamedTuple):
    q: Tensor  # [tokens, heads, head_dim]
    k: Tensor
    cos: Tensor  # [tokens, head_dim // 2]
    sin: Tensor
    triton: bool

    def allocate_outputs(self) -> "RotaryOutputs":
        return RotaryOutputs(self.q.new_empty(self.q.shape), self.k.new_empty(self.k.shape))

    def allocate_grads(self, _outputs: "RotaryOutputs", grads: Grads, needs: Sequence[bool]) -> Grads:
        return allocate_grads_like(grads, needs)


class RotaryOutputs(NamedTuple):
    rotated_q: Tensor
    rotated_k: Tensor
