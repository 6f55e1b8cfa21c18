"""Addresses a tensor that broadcasts to [batch, heads, q_length, k_length]: a bias, its gradient or a mask."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class DenseTensor(NamedTuple):
    pointer: Tensor
    batch_stride: int
    head_stride: int
    query_stride: int
    key_stride: int


def to_dense_tensor(tensor: Tensor | None) -> DenseTensor | None:
    if tensor is None:
        return None
    strides = (stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return DenseTensor(tensor, *strides)


@triton.jit
def get_dense_pointers(dense, rows, head, queries, keys):
    starts = dense.pointer + head * dense.head_stride + rows * dense.batch_stride
    return starts + queries * dense.query_stride + tl.cast(keys, tl.int64) * dense.key_stride
