"""Selects a few candidates from each row of a matrix, among which are its k highest values. It needs no sort."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common.launch import launch
from ...common.tile_ops import MINUS_INF
from ..args import GROUP_SIZE, RankingOperands
from .rescore import compute_largest_norm, get_chunk_constants, score_group

_BLOCK = tl.constexpr(1024)
# Up to this k, the k-th highest of _BLOCK lanes' maxima leaves few more than k values above it.
MAX_FAST_K = _BLOCK.value // 2
_GROUP_SIZE = tl.constexpr(GROUP_SIZE)
_NO_LIMIT = tl.constexpr(2**31 - 1)


class _Candidates(NamedTuple):
    """Both are [rows, capacity], in the order of the columns, and then padded with -1 and -inf."""

    indices: Tensor
    scores: Tensor | None


def select_groups(maxima: Tensor, k: int, operands: RankingOperands, group_norms: Tensor | None) -> Tensor:
    """[users, n]: ascending groups, among which are those of each user's k best items. `maxima` may be overwritten.

    `group_norms` says that the maxima come from one TF32 matmul, and bounds their errors.
    """
    selected = _allocate_candidates(maxima, count_candidates(k, group_norms is not None), with_scores=False)
    _launch_selection(maxima, None, None if group_norms is None else operands, group_norms, selected, k)
    return selected.indices


def select_items(scores: Tensor, groups: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Scores and ascending item rows, among which are each user's k best, from the `scores` of their `groups`."""
    selected = _allocate_candidates(scores, count_candidates(k, False), with_scores=True)
    _launch_selection(scores, groups, None, None, selected, k)
    assert selected.scores is not None
    return selected.scores, selected.indices


def count_candidates(k: int, is_screened: bool) -> int:
    """The capacity of a selection. A row with more candidates takes the slow path, which keeps exactly k."""
    return 2 * k + 16 if is_screened else 2 * k - 1


def _allocate_candidates(values: Tensor, capacity: int, *, with_scores: bool) -> _Candidates:
    shape = values.shape[0], min(capacity, values.shape[1])
    return _Candidates(values.new_empty(shape, dtype=torch.int64), values.new_empty(shape) if with_scores else None)


def _launch_selection(
    values: Tensor,
    groups: Tensor | None,
    operands: RankingOperands | None,
    group_norms: Tensor | None,
    out: _Candidates,
    k: int,
) -> None:
    item_count, dim = (0, 1) if operands is None else operands.table.pointer.shape
    launch(
        _select_kernel, (values.shape[0],), values.device,
        values, groups, operands, group_norms, out, values.shape[1], k, out.indices.shape[1], item_count,
        **get_chunk_constants(dim),
    )  # fmt: skip


@triton.jit(do_not_specialize=["column_count", "k", "capacity", "item_count"])
def _select_kernel(
    values, groups, operands, group_norms, out, column_count, k, capacity, item_count, DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Writes at most `capacity` columns for each row of `values`, [rows, column_count], that include its k highest.

    A program owns one row, which holds no NaN. Ties go to the lower column, and -inf is never selected.

    Each lane takes the maximum of its columns' lower bounds. The k-th highest of those is at most the k-th highest
    value, so every column whose upper bound reaches it is a candidate. If they are more than `capacity`, the slow path
    makes the candidates exact and finds the k-th highest value itself.
    """
    user = tl.program_id(0)
    lanes = tl.arange(0, _BLOCK)
    row = values + user.to(tl.int64) * column_count
    error_scale = 0.0
    if group_norms is not None:
        # TF32 truncates each factor to 11 bits. The second term covers the rounding of both sums.
        hidden_norm = compute_largest_norm(operands.hidden, user + tl.arange(0, 1), None, DIM, BLOCK_D)
        error_scale = (1.01 * 2.0**-9 + DIM * 2.0**-22) * hidden_norm
    lane_maxima = tl.full([_BLOCK], MINUS_INF, tl.float32)
    for start in range(0, column_count, _BLOCK):
        lower, _upper = _load_bounds(row, start + lanes, column_count, group_norms, error_scale)
        lane_maxima = tl.maximum(lane_maxima, lower)
    threshold = _find_kth_highest(lane_maxima, None, column_count, k)
    count = _write_candidates(row, column_count, group_norms, error_scale, threshold, _NO_LIMIT, groups, out, capacity)
    if count > capacity:
        if group_norms is not None:
            _make_candidates_exact(
                row, column_count, operands, group_norms, error_scale, threshold, item_count, DIM, BLOCK_D
            )
        tl.debug_barrier()  # other threads wrote the exact values, and the entries that are now overwritten
        threshold = _find_kth_highest(None, row, column_count, k)
        tie_limit = k - _count_at_least(row, column_count, threshold, True)
        count = _write_candidates(row, column_count, None, 0.0, threshold, tie_limit, groups, out, capacity)
    for start in range(count, capacity, _BLOCK):
        offsets = user.to(tl.int64) * capacity + start + lanes
        in_bounds = start + lanes < capacity
        tl.store(out.indices + offsets, -1, in_bounds)
        if out.scores is not None:
            tl.store(out.scores + offsets, MINUS_INF, in_bounds)


@triton.jit
def _load_bounds(row, columns, column_count, group_norms, error_scale):
    """The lower and upper bounds of the exact values."""
    lower = tl.load(row + columns, columns < column_count, other=MINUS_INF)
    upper = lower
    if group_norms is not None:
        # The second term covers the rounding of the bias's addition. An infinite error makes a bound NaN.
        error = error_scale * tl.load(group_norms + columns, columns < column_count, other=0.0)
        error += tl.abs(lower) * 2.0**-21
        upper = tl.where(lower == MINUS_INF, MINUS_INF, lower + error)
        lower -= error
        lower = tl.where(lower == lower, lower, MINUS_INF)
    return lower, upper


@triton.jit
def _count_at_least(row, column_count, threshold, STRICT: tl.constexpr):
    counts = tl.zeros([_BLOCK], tl.int32)
    for start in range(0, column_count, _BLOCK):
        columns = start + tl.arange(0, _BLOCK)
        values = tl.load(row + columns, columns < column_count, other=MINUS_INF)
        counts += (values > threshold if STRICT else values >= threshold).to(tl.int32)
    return tl.sum(counts, 0)


@triton.jit
def _decode_key(key):
    """The float32 that is number `key` in ascending order, where key 0 is 0.0. Past the infinities it is NaN."""
    return (key ^ ((key >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def _find_kth_highest(values, row, column_count, k):
    """The k-th highest of `values`, or else of `row` in memory, by bisection. -inf if fewer than k exceed -inf."""
    key = tl.full([], -(2**31), tl.int32)
    for index in range(32):
        trial = key ^ (tl.full([], 1, tl.int32) << (31 - index))
        if values is None:
            count = _count_at_least(row, column_count, _decode_key(trial), False)
        else:
            count = tl.sum((values >= _decode_key(trial)).to(tl.int32), 0)
        key = tl.where(count >= k, trial, key)
    kth = _decode_key(key)
    return tl.where(kth == kth, kth, MINUS_INF)


@triton.jit
def _write_candidates(row, column_count, group_norms, error_scale, threshold, tie_limit, groups, out, capacity):
    """Selects the columns whose upper bound is above `threshold`, and the first `tie_limit` at it. Returns how many."""
    first_entry = tl.program_id(0).to(tl.int64) * capacity
    count = tl.zeros([], tl.int32)
    tie_count = tl.zeros([], tl.int32)
    for start in range(0, column_count, _BLOCK):
        columns = start + tl.arange(0, _BLOCK)
        _lower, upper = _load_bounds(row, columns, column_count, group_norms, error_scale)
        selected = (upper >= threshold) & (upper > MINUS_INF)
        # Most blocks of a long row have no candidate, and skip the prefix sums.
        if tl.max(selected.to(tl.int32), 0) > 0:
            is_tie = (upper == threshold).to(tl.int32)
            selected &= (is_tie == 0) | (tie_count + tl.cumsum(is_tie, 0) <= tie_limit)
            entries = count + tl.cumsum(selected.to(tl.int32), 0) - 1
            indices = columns.to(tl.int64)
            if groups is not None:
                group_entries = tl.program_id(0).to(tl.int64) * (column_count // _GROUP_SIZE) + columns // _GROUP_SIZE
                indices = tl.load(groups + group_entries, selected, other=0) * _GROUP_SIZE + columns % _GROUP_SIZE
            tl.store(out.indices + first_entry + entries, indices, selected & (entries < capacity))
            if out.scores is not None:
                tl.store(out.scores + first_entry + entries, upper, selected & (entries < capacity))
            count += tl.sum(selected.to(tl.int32), 0)
            tie_count += tl.sum(is_tie, 0)
    return count


@triton.jit
def _make_candidates_exact(
    row, group_count, operands, group_norms, error_scale, threshold, item_count, DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
):  # fmt: skip
    """The other groups keep their values, which are below `threshold` and so below the k-th highest."""
    for start in range(0, group_count, _BLOCK):
        columns = start + tl.arange(0, _BLOCK)
        _lower, upper = _load_bounds(row, columns, group_count, group_norms, error_scale)
        candidates = tl.where((upper >= threshold) & (upper > MINUS_INF), columns, _NO_LIMIT)
        group = tl.min(candidates, 0)
        tl.debug_barrier()  # every thread has read the block
        while group < _NO_LIMIT:
            scores = score_group(operands, tl.program_id(0), group, tl.num_programs(0), item_count, DIM, BLOCK_D)
            tl.store(row + group, tl.max(scores, 0))
            group = tl.min(tl.where(candidates > group, candidates, _NO_LIMIT), 0)
