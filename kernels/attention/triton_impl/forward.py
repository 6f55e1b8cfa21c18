"""Flash attention, forward."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common.launch import TupleSentinel
from ...common.tile_ops import (
    LOG2_E,
    LOWEST,
    compute_scores,
    load_column_values,
    mask_if,
    update_online_softmax,
    zero_dropped,
)
from ...common.validation import require_offsets
from ..args import AttentionArgs, AttentionOutputs, require_candidate_counts, require_key_offsets
from . import layout
from .layout import LOG_SUM, LSE, ROW_MAX
from .mask_ranges import fill_key_ranges
from .operands import (
    UNSPECIALIZED_ARGS,
    TokenTensor,
    collect_operands,
    launch_attention,
    order_tokens,
    plan_grid,
    to_token_tensor,
)
from .scores import apply_bias_and_mask, compute_silu_and_derivative, make_coordinates, replace_indices

# Below this, rounding a log-sum-exp to float32 moves a weight by less than rounding the weight to float16 does.
_MAX_LSE = tl.constexpr(2.0**12)
_OFFSETS_BLOCK = tl.constexpr(1024)


class _ForwardOutputs(NamedTuple):
    out: TokenTensor
    bounds: Tensor | None  # the token bounds that the kernel finds, for the backward pass
    valid: Tensor | None  # [3]: whether offsets, key_offsets and candidate_counts are. None with token_bounds
    end: TupleSentinel = None


def forward(args: AttentionArgs, outputs: AttentionOutputs) -> None:
    if args.query_padding is not None:
        order_tokens(args.query_padding, outputs.padded_query_offsets, outputs.query_order)
    if args.key_padding is not None and outputs.key_order is not None:
        order_tokens(args.key_padding, outputs.padded_key_offsets, outputs.key_order)
    if outputs.key_ranges is not None:
        fill_key_ranges(args, outputs.key_ranges)
    valid = args.q.new_empty(3, dtype=torch.bool) if args.offsets is not None and args.token_bounds is None else None
    grid = plan_grid("attention_fwd", args, owns_keys=False)
    kernel_outputs = _ForwardOutputs(to_token_tensor(outputs.out), outputs.computed_bounds, valid)
    launch_attention(_attention_fwd_kernel, grid, args, collect_operands(args, outputs), kernel_outputs)
    if valid is not None:
        require_offsets(valid[0], args.q.shape[0])
        if args.key_offsets is not None:
            require_key_offsets(valid[1], args.k.shape[0])
        if args.candidate_counts is not None:
            require_candidate_counts(valid[2])


@triton.jit(do_not_specialize=UNSPECIALIZED_ARGS)
def _attention_fwd_kernel(
    operands, outputs, sequences, length, key_length, tile_size, heads, threshold,
    CAUSAL: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, DIM_V: tl.constexpr, BLOCK_V: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """out = dropout(softmax(scale * q @ k.T + bias)) @ v, or the same with SiLU, and the softmax statistics.

    q: [batch, heads, length, DIM]. k: [batch, heads / group, key_length, DIM]. v and out are like k and q, with DIM_V
    columns. stats: [3, heads, tokens].
    A program instance owns BLOCK_M queries of one head, and loops over the keys that are visible to any of them.
    """
    layout.run_tile(
        _run_forward_pass, operands, outputs, sequences, length, key_length, tile_size, heads, threshold, False,
        CAUSAL, DIM, BLOCK_D, DIM_V, BLOCK_V, BLOCK_M, BLOCK_N, PRECISION,
    )  # fmt: skip
    if outputs.valid is not None:
        _check_offsets(operands.offsets, sequences, length, outputs.valid)
        if key_length is not None:
            _check_offsets(operands.key_offsets, sequences, key_length, outputs.valid + 1)
        if operands.candidate_counts is not None:
            _check_candidate_counts(operands.candidate_counts, operands.offsets, sequences, outputs.valid + 2)


@triton.jit
def _run_forward_pass(
    operands, outputs, queries, keys, tile, threshold, FALLBACK: tl.constexpr,
    CAUSAL: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, DIM_V: tl.constexpr, BLOCK_V: tl.constexpr,
    BLOCK_N: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    if outputs.bounds is not None and not FALLBACK:
        tl.store(outputs.bounds + tile.indices, tile.first, mask_if(tile.stored, tile.head == 0))
        tl.store(outputs.bounds + queries.token_count + tile.indices, tile.end, mask_if(tile.stored, tile.head == 0))
    low, high, reads_masks = layout.compute_visible_range(operands, tile, CAUSAL, False)
    plan = layout.plan_steps(keys, tile, low, high, FALLBACK, BLOCK_N)
    head = tile.head
    factor = operands.scale * LOG2_E
    q = layout.load_tokens(operands.q, tile.location, head, tile.active, DIM, BLOCK_D)  # [BLOCK_M, BLOCK_D]
    outer = make_coordinates(
        operands.query_times, queries.length, layout.get_query_positions(operands, tile), tile.location, tile.active, 1
    )
    FUSED: tl.constexpr = not FALLBACK and q.dtype != tl.float32
    if operands.dropout_seeds is not None:
        query_seeds = tl.load(
            layout.get_stat_pointers(operands.dropout_seeds, 0, queries, head, tile.indices), tile.active, other=0
        )

    row_max = tl.full(tile.indices.shape, LOWEST, tl.float32)  # [BLOCK_M]
    row_sum = tl.zeros(tile.indices.shape, tl.float32)  # [BLOCK_M]
    acc = tl.zeros([q.shape[0], BLOCK_V], tl.float32)
    for EDGE in tl.static_range(1 if FALLBACK else 0, 2 if operands.candidate_counts is None else 3):
        if EDGE == layout.DIAGONAL:
            low, high = layout.compute_diagonal_range(tile)
            plan = layout.plan_steps(keys, tile, low, high, True, BLOCK_N)
            outer = replace_indices(outer, tile.aligned[:, None])
        for index in tl.range(plan.edges if EDGE else plan.inner, num_stages=1 if FALLBACK else None):
            step = layout.get_step(keys, plan, index, EDGE, BLOCK_N)
            mask = step.indices < plan.stop if EDGE else None
            k = layout.load_tokens(operands.k, step.location, head // operands.group, mask, DIM, BLOCK_D)
            inner = make_coordinates(operands.key_times, keys.length, step.indices, step.location, mask, 0)
            visible = layout.compute_visibility(tile, step, low, high, EDGE)  # [BLOCK_M, BLOCK_N]
            scores = apply_bias_and_mask(
                compute_scores(q, k, PRECISION), operands, head, outer, inner, visible, reads_masks, EDGE
            )
            if operands.stats is None:
                p, _derivative = compute_silu_and_derivative(scores, operands, EDGE)
            else:
                p, row_max, row_sum, rescale = update_online_softmax(scores, factor, row_max, row_sum, FUSED)
                acc *= rescale[:, None]
            if operands.dropout_seeds is not None:
                key_seeds = load_column_values(
                    layout.get_key_seed_pointers(operands, queries, keys, head, step.indices), mask
                )
                p = zero_dropped(p, query_seeds[:, None], key_seeds, threshold)
            v = layout.load_tokens(operands.v, step.location, head // operands.group, mask, DIM_V, BLOCK_V)
            acc = tl.dot(p.to(v.dtype), v, acc, input_precision=PRECISION)

    # A row with nothing visible gives 0.
    has_weights = tile.active & (row_sum != 0)
    row_max = tl.where(has_weights, row_max, 0.0)
    row_sum = tl.where(has_weights, row_sum, 1.0)
    layout.store_tokens(outputs.out, tile, acc * (1 / (row_sum * operands.keep_p))[:, None], DIM_V)
    log_sum = tl.log2(row_sum)
    lse = (row_max if FUSED else row_max * factor) + log_sum
    lse = tl.where(tl.abs(lse) < _MAX_LSE, lse, float("nan"))
    if operands.stats is not None:
        raw_max = row_max / factor if FUSED else row_max
        tl.store(layout.get_stat_pointers(operands.stats, LSE, queries, head, tile.indices), lse, tile.stored)
        tl.store(layout.get_stat_pointers(operands.stats, ROW_MAX, queries, head, tile.indices), raw_max, tile.stored)
        tl.store(layout.get_stat_pointers(operands.stats, LOG_SUM, queries, head, tile.indices), log_sum, tile.stored)
    return layout.contains_nan(tile, tl.sum(acc, 1) + lse if FUSED else tl.sum(acc, 1))


@triton.jit
def _check_offsets(offsets, sequences, tokens, valid):
    """Store in `valid` whether the offsets are valid. Program 0 does this, which saves a launch."""
    if tl.program_id(0) == 0:
        decreasing = tl.zeros([_OFFSETS_BLOCK], tl.int1)
        for start in range(0, sequences, _OFFSETS_BLOCK):
            sequence = start + tl.arange(0, _OFFSETS_BLOCK)
            in_bounds = sequence < sequences
            firsts = offsets + sequence
            decreasing |= tl.load(firsts, in_bounds, other=0) > tl.load(firsts + 1, in_bounds, other=0)
        ends_valid = (tl.load(offsets) == 0) & (tl.load(offsets + sequences) <= tokens)
        tl.store(valid, ends_valid & (tl.max(decreasing.to(tl.int32), 0) == 0))


@triton.jit
def _check_candidate_counts(counts, offsets, sequences, valid):
    if tl.program_id(0) == 0:
        out_of_range = tl.zeros([_OFFSETS_BLOCK], tl.int1)
        for start in range(0, sequences, _OFFSETS_BLOCK):
            sequence = start + tl.arange(0, _OFFSETS_BLOCK)
            in_bounds = sequence < sequences
            count = tl.load(counts + sequence, in_bounds, other=0)
            length = tl.load(offsets + sequence + 1, in_bounds, other=0) - tl.load(
                offsets + sequence, in_bounds, other=0
            )
            out_of_range |= (count < 0) | (count > length)
        tl.store(valid, tl.max(out_of_range.to(tl.int32), 0) == 0)
