"""Gradients that several programs compute as partial sums. These are added in order, which is deterministic."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import launch
from .tiles import cdiv

# A tile's partial sums and columns. Each step of a program waits for memory, so many partial sums get a tall tile.
_FLAT_HEIGHT = tl.constexpr(8)
_FLAT_WIDTH = tl.constexpr(512)
_TALL_HEIGHT = tl.constexpr(256)
_TALL_WIDTH = tl.constexpr(8)
_MIN_TALL_COUNT = 65
OptionalTensors = Sequence[Tensor | None]  # contiguous


def allocate_partial_sums(grads: OptionalTensors, count: int) -> OptionalTensors:
    """[count, ...] in float32 for each gradient. A single partial sum is the gradient itself."""
    if count == 1:
        return grads
    return [None if grad is None else grad.new_empty(count, *grad.shape, dtype=torch.float32) for grad in grads]


def add_partial_sums(partial_sums: OptionalTensors, grads: OptionalTensors, count: int) -> None:
    if count > 1:
        pairs = list(zip(partial_sums, grads, strict=True))
        reduce_partial_sums(*(([], pairs) if count >= _MIN_TALL_COUNT else (pairs, [])))


class _Reduction(NamedTuple):
    partial_sums: Tensor  # [count, size]
    out: Tensor
    size: int


def reduce_partial_sums(flat_pairs: Iterable[OptionalTensors], tall_pairs: Iterable[OptionalTensors]) -> None:
    """out = partial_sums.sum(0) for each pair (partial_sums, out) that has both, in one launch.

    The pairs of a group have the same number of partial sums. The tall tile suits a large number.
    """
    flat_sums, tall_sums = (
        tuple(_Reduction(sums, out, out.numel()) for sums, out in group if sums is not None and out is not None)
        for group in (flat_pairs, tall_pairs)
    )
    program_count = sum(cdiv(x.size, _FLAT_WIDTH.value) for x in flat_sums)
    program_count += sum(cdiv(x.size, _TALL_WIDTH.value) for x in tall_sums)
    if program_count:
        counts = [sums[0].partial_sums.shape[0] if sums else 0 for sums in (flat_sums, tall_sums)]
        launch(
            _partial_sums_kernel, (program_count,), (flat_sums or tall_sums)[0].out.device,
            flat_sums or None, tall_sums or None, *counts,
        )  # fmt: skip


@triton.jit(do_not_specialize=["flat_count", "tall_count"])
def _partial_sums_kernel(flat_sums, tall_sums, flat_count, tall_count):
    """out = partial_sums.sum(0), from [count, size] to [size], for each `_Reduction`.

    A program owns the columns of one tile of one reduction.
    """
    block = tl.program_id(0)
    if flat_sums is not None:
        for index in tl.static_range(len(flat_sums)):
            block = _add_columns(flat_sums[index], block, flat_count, _FLAT_HEIGHT, _FLAT_WIDTH)
    if tall_sums is not None:
        for index in tl.static_range(len(tall_sums)):
            block = _add_columns(tall_sums[index], block, tall_count, _TALL_HEIGHT, _TALL_WIDTH)


@triton.jit
def _add_columns(reduction, block, count, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr):
    """Reduce `block` if it belongs to `reduction`. Returns the block's index relative to the next reduction."""
    block_count = tl.cdiv(reduction.size, BLOCK_N)
    if (block >= 0) & (block < block_count):
        columns = block.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
        acc = tl.zeros([BLOCK_P, BLOCK_N], tl.float32)
        for start in range(0, count, BLOCK_P):
            sum_indices = (start + tl.arange(0, BLOCK_P)).to(tl.int64)[:, None]
            in_bounds = (sum_indices < count) & (columns < reduction.size)[None, :]
            acc += tl.load(reduction.partial_sums + sum_indices * reduction.size + columns[None, :], in_bounds, other=0)
        tl.store(reduction.out + columns, tl.sum(acc, 0).to(reduction.out.dtype.element_ty), columns < reduction.size)
    return block - block_count
