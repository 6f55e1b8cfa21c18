"""Finds the work that `mask` and `key_mask` hide, on the device, so that the host never reads a mask.

Each query gets the range of keys outside which it is masked, and each key the range of queries that attend to it. The
attention kernels loop over these ranges only. They read the masks only for a tile with a nonzero entry inside a range,
which causal, left-padding, right-padding and sliding-window masks do not have.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...common.launch import TupleSentinel, launch
from ...common.tile_ops import MINUS_INF
from ...common.tiles import cdiv
from .. import masks
from ..args import AttentionArgs
from .dense import DenseTensor, get_dense_pointers, to_dense_tensor

# The last axis of a tensor of ranges: positions [FIRST, END), and whether the masks must be read within them.
_FIRST = tl.constexpr(0)
_END = tl.constexpr(1)
_READS_MASKS = tl.constexpr(2)
_MASKED_BELOW = tl.constexpr(masks.MASKED_BELOW)
_UNMASKED_ABOVE = tl.constexpr(masks.UNMASKED_ABOVE)
# Float32's minimum would overflow to -inf when it is divided by the scale.
_MIN_FINITE_MASK = tl.constexpr(-1e30)
_BLOCK_M = 32
_BLOCK_N = 64


class _MaskPair(NamedTuple):
    mask: DenseTensor | None
    key_mask: DenseTensor | None
    end: TupleSentinel = None


def fill_key_ranges(args: AttentionArgs, ranges: Tensor) -> None:
    """Fill in `ranges`, [batch or 1, heads or 1, q_length or 1, 3]: each query's range of keys."""
    batch, heads, length, _ = ranges.shape
    launch(
        _key_ranges_kernel, (batch * heads * cdiv(length, _BLOCK_M),), ranges.device,
        _MaskPair(to_dense_tensor(args.mask), to_dense_tensor(args.key_mask)), ranges, heads, length, args.k.shape[2],
        CAUSAL=args.causal, BLOCK_M=_BLOCK_M, BLOCK_N=_BLOCK_N,
    )  # fmt: skip


def compute_query_ranges(args: AttentionArgs, key_ranges: Tensor) -> Tensor:
    """Return each key's range of queries, [batch or 1, heads or 1, k_length, 3]."""
    batch, heads, length, _ = key_ranges.shape
    key_length = args.k.shape[2]
    ranges = key_ranges.new_empty(batch, heads, key_length, 3)
    launch(
        _query_ranges_kernel, (batch * heads * cdiv(key_length, _BLOCK_M),), ranges.device,
        key_ranges, ranges, length, args.q.shape[2], key_length, BLOCK_M=_BLOCK_M, BLOCK_N=_BLOCK_N,
    )  # fmt: skip
    return ranges


@triton.jit(do_not_specialize=["heads", "length", "key_length"])
def _key_ranges_kernel(
    pair, ranges, heads, length, key_length, CAUSAL: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    """first = min(j) and end = max(j) + 1, over the keys j where the sum of the masks is above MASKED_BELOW.

    If a query has finite entries but none above UNMASKED_ABOVE, they all count. ranges: [batch, heads, length, 3].
    A program instance owns BLOCK_M queries of one row and head.
    """
    matrix = (tl.program_id(0) // tl.cdiv(length, BLOCK_M)).to(tl.int64)
    start = tl.program_id(0) % tl.cdiv(length, BLOCK_M) * BLOCK_M
    queries = start + tl.arange(0, BLOCK_M)
    limit = tl.minimum(queries + 1, key_length) if CAUSAL else tl.zeros_like(queries) + key_length
    limit = tl.where(queries < length, limit, 0)
    first = tl.zeros([BLOCK_M, BLOCK_N], tl.int32) + key_length
    end = tl.zeros([BLOCK_M, BLOCK_N], tl.int32)
    zero_count = tl.zeros([BLOCK_M, BLOCK_N], tl.int32)
    row_max = tl.full([BLOCK_M, BLOCK_N], MINUS_INF, tl.float32)
    for key_start in range(0, tl.max(limit, 0), BLOCK_N):
        keys = (key_start + tl.arange(0, BLOCK_N))[None, :]
        in_bounds = keys < limit[:, None]
        values = _load_masks(
            pair, matrix // heads, matrix % heads, queries[:, None].to(tl.int64), keys.to(tl.int64), in_bounds
        )
        # A NaN counts as unmasked, so that it reaches the output.
        values = tl.where(in_bounds, tl.where(values == values, values, 1.0), MINUS_INF)
        first = tl.where(values > _MASKED_BELOW, tl.minimum(first, keys), first)
        end = tl.where(values > _MASKED_BELOW, keys + 1, end)
        zero_count += (values == 0).to(tl.int32)
        row_max = tl.maximum(row_max, values)
    largest = tl.max(row_max, 1)
    keeps_all = (largest > MINUS_INF) & (largest <= _UNMASKED_ABOVE)
    _store_ranges(
        ranges + (matrix * length + queries) * 3, tl.where(keeps_all, 0, tl.min(first, 1)),
        tl.where(keeps_all, limit, tl.max(end, 1)), tl.sum(zero_count, 1), queries < length,
    )  # fmt: skip


@triton.jit(do_not_specialize=["range_count", "length", "key_length"])
def _query_ranges_kernel(
    key_ranges, ranges, range_count, length, key_length, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    """first = min(i) and end = max(i) + 1, over the queries i whose range holds the key.

    key_ranges: [matrices, range_count, 3], where range_count is length or 1. ranges: [matrices, key_length, 3].
    A program instance owns BLOCK_M keys of one row and head.
    """
    matrix = (tl.program_id(0) // tl.cdiv(key_length, BLOCK_M)).to(tl.int64)
    keys = tl.program_id(0) % tl.cdiv(key_length, BLOCK_M) * BLOCK_M + tl.arange(0, BLOCK_M)
    first = tl.zeros([BLOCK_M, BLOCK_N], tl.int32) + length
    end = tl.zeros([BLOCK_M, BLOCK_N], tl.int32)
    zero_count = tl.zeros([BLOCK_M, BLOCK_N], tl.int32)
    for start in range(0, length, BLOCK_N):
        queries = (start + tl.arange(0, BLOCK_N))[None, :]
        pointers = key_ranges + (matrix * range_count + tl.minimum(queries, range_count - 1)) * 3
        attends = (tl.load(pointers + _FIRST) <= keys[:, None]) & (keys[:, None] < tl.load(pointers + _END))
        attends &= queries < length
        first = tl.where(attends, tl.minimum(first, queries), first)
        end = tl.where(attends, queries + 1, end)
        zero_count += (attends & (tl.load(pointers + _READS_MASKS) == 0)).to(tl.int32)
    pointers = ranges + (matrix * key_length + keys) * 3
    _store_ranges(pointers, tl.min(first, 1), tl.max(end, 1), tl.sum(zero_count, 1), keys < key_length)


@triton.jit
def _store_ranges(pointers, first, end, zero_count, in_bounds):
    """zero_count: how many entries of each range are known to be 0. A range with first >= end is empty."""
    tl.store(pointers + _FIRST, first, in_bounds)
    tl.store(pointers + _END, end, in_bounds)
    tl.store(pointers + _READS_MASKS, (zero_count < end - first).to(tl.int32), in_bounds)


@triton.jit
def load_visible_range(ranges, tile):
    """The inner tokens [low, high) that each token of the tile can see, and whether the tile must read the masks."""
    pointers = get_dense_pointers(ranges, tile.location.rows, tile.head, tile.location.positions, 0)
    low = tile.first + tl.load(pointers + _FIRST, tile.active, other=0)
    high = tile.first + tl.load(pointers + _END, tile.active, other=0)
    reads_masks = tl.max(tl.load(pointers + _READS_MASKS, tile.active, other=0), 0) > 0
    return low, high, reads_masks


@triton.jit
def add_masks(scores, operands, head, queries, keys, visible):
    """Add the masks to unscaled scores. queries and keys are `TileCoordinates`."""
    values = _load_masks(operands, queries.rows, head, queries.positions, keys.positions, visible)
    values = tl.where((values < _MIN_FINITE_MASK) & (values > MINUS_INF), _MIN_FINITE_MASK, values)
    return tl.fma(values, 1 / operands.scale, scores)


@triton.jit
def _load_masks(pair, rows, head, queries, keys, in_bounds):
    """The float32 sum of `pair.mask` and `pair.key_mask`, with -inf for True."""
    total = tl.zeros(in_bounds.shape, tl.float32)
    if pair.mask is not None:
        total += _load_additive(get_dense_pointers(pair.mask, rows, head, queries, keys), in_bounds)
    if pair.key_mask is not None:
        total += _load_additive(get_dense_pointers(pair.key_mask, rows, head, queries, keys), in_bounds)
    return total


@triton.jit
def _load_additive(pointers, in_bounds):
    values = tl.load(pointers, in_bounds, other=0)
    return values.to(tl.float32) if values.dtype.is_floating() else tl.where(values != 0, MINUS_INF, 0.0)
