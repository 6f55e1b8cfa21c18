"""Rotary positions for queries and keys, in one launch."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...common.launch import get_row_tile_options, launch, to_matrix
from ...common.registry import Grads
from ...common.tile_ops import load_rows, load_strided, store_strided
from ...common.tiles import cdiv, get_tile_width
from ..args import RotaryArgs


class _RotaryOperands(NamedTuple):
    source: Tensor
    out: Tensor | None  # contiguous
    token_stride: int
    head_stride: int
    dim_stride: int


def rotate(args: RotaryArgs, inputs: Grads, direction: int) -> Grads:
    outputs = [None if x is None else x.new_empty(x.shape) for x in inputs]
    tensors = tuple(
        _RotaryOperands(x, out, *x.stride()) for x, out in zip(inputs, outputs, strict=True) if x is not None
    )
    if tensors:
        tokens, heads, dim = tensors[0].source.shape
        width = get_tile_width(dim // 2)
        block_m = get_row_tile_options(dim)["BLOCK_M"]
        launch(
            _rotary_kernel, (cdiv(tokens * heads, block_m),), args.cos.device,
            tensors, to_matrix(args.cos), to_matrix(args.sin), tokens * heads, heads, float(direction),
            DIM=dim, BLOCK_D=width, BLOCK_M=block_m,
        )  # fmt: skip
    return outputs


@triton.jit(do_not_specialize=["row_count", "heads"])
def _rotary_kernel(
    tensors, cosines, sines, row_count, heads, direction, DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
):  # fmt: skip
    """(low, high) becomes (low * cos - high * sin, high * cos + low * sin), for the two halves of each head.

    A row is one head of one token, [DIM]. A program owns BLOCK_M rows of each of `tensors`.
    """
    HALF: tl.constexpr = DIM // 2
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    tokens = rows // heads
    in_bounds = rows < row_count
    cos = load_rows(cosines, tokens, in_bounds, HALF, BLOCK_D).to(tl.float32)  # [BLOCK_M, BLOCK_D]
    sin = load_rows(sines, tokens, in_bounds, HALF, BLOCK_D).to(tl.float32) * direction  # [BLOCK_M, BLOCK_D]
    for index in tl.static_range(len(tensors)):
        _rotate_rows(tensors[index], rows, heads, in_bounds, cos, sin, DIM)


@triton.jit
def _rotate_rows(tensor, rows, heads, in_bounds, cos, sin, DIM: tl.constexpr):
    HALF: tl.constexpr = DIM // 2
    tokens = (rows // heads).to(tl.int64)
    head = (rows % heads).to(tl.int64)
    starts = tensor.source + tokens * tensor.token_stride + head * tensor.head_stride
    out_starts = tensor.out + rows.to(tl.int64) * DIM
    stride = tensor.dim_stride
    high_starts = starts + tl.full([], DIM - HALF, tl.int64) * stride
    low = load_strided(starts, stride, in_bounds, HALF, cos.shape[1]).to(tl.float32)  # [BLOCK_M, BLOCK_D]
    high = load_strided(high_starts, stride, in_bounds, HALF, cos.shape[1]).to(tl.float32)  # [BLOCK_M, BLOCK_D]
    store_strided(out_starts, 1, in_bounds, low * cos - high * sin, HALF)
    store_strided(out_starts + (DIM - HALF), 1, in_bounds, high * cos + low * sin, HALF)
    if DIM % 2 == 1:
        tl.store(out_starts + HALF, tl.load(high_starts - stride, in_bounds), in_bounds)
