"""A linear layer on oneDNN, which seqrec's PyTorch backend uses where native float32 matmuls use MKL."""

from typing import Any

import torch
from torch import Tensor

from seqrec.kernels.common.arithmetic import matmul_columns, matmul_rows


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return matmul_rows(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        return matmul_rows(grad, weight.T), matmul_columns(grad, x), grad.sum(0) if ctx.needs_input_grad[2] else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _Linear.apply(x, weight, bias)
