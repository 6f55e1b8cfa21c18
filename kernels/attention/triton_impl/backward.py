"""Flash attention, backward. One program instance writes each gradient element, so the result is deterministic.

With p = softmax(s), keep the dropout mask and delta = keep_p * sum(d_out * out):

    dv = (p * keep).T @ d_out / keep_p
    dp = keep * (d_out @ v.T)
    ds = p * (dp - delta) / keep_p
    dq = scale * ds @ k,  dk = scale * ds.T @ q,  d bias = ds

With p = silu(s), ds = silu'(s) * dp / keep_p.

A query whose LSE is NaN makes its tiles' gradients NaN, which sends them to the fallback pass.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common.launch import TupleSentinel
from ...common.tile_ops import LOG2_E, compute_scores, exp2_shifted, load_column_values, load_strided, zero_dropped
from ..args import AttentionArgs, AttentionGrads, AttentionOutputs
from . import layout
from .dense import DenseTensor, to_dense_tensor
from .layout import LOG_SUM, LSE, ROW_MAX
from .mask_ranges import compute_query_ranges
from .operands import (
    UNSPECIALIZED_ARGS,
    TokenTensor,
    collect_operands,
    launch_attention,
    plan_grid,
    to_token_tensor,
)
from .scores import (
    add_bias_grads,
    apply_bias_and_mask,
    clear_table_grads,
    compute_silu_and_derivative,
    make_coordinates,
    replace_indices,
)


class _QueryGrads(NamedTuple):
    out: TokenTensor
    deltas: Tensor  # [1, heads, tokens]
    dq: TokenTensor | None
    # Partial sums of the bias gradients.
    dense: DenseTensor | None  # [batch, heads, q_length, k_length]
    by_distance: Tensor | None  # [programs, entries]
    by_gap: Tensor | None
    end: TupleSentinel = None


class _KeyGrads(NamedTuple):
    deltas: Tensor
    dk: TokenTensor | None
    dv: TokenTensor | None
    end: TupleSentinel = None


def backward(args: AttentionArgs, outputs: AttentionOutputs, d_out: Tensor, grads: AttentionGrads) -> None:
    dq, dk, dv = [None if grad is None else to_token_tensor(grad) for grad in grads[:3]]
    operands = collect_operands(args, outputs, d_out)
    deltas = outputs.stats.new_empty(outputs.stats.numel() // 3)
    grid = plan_grid("attention_dq", args, owns_keys=False)
    has_bias_grads = grads.dense_bias is not None or grads.by_distance is not None or grads.by_gap is not None
    partial_sums = _allocate_bias_sums(args, grads, grid.programs) if has_bias_grads else (None, None, None)
    query_grads = _QueryGrads(to_token_tensor(outputs.out), deltas, dq, *partial_sums)
    if dq is not None or dk is not None or has_bias_grads:
        launch_attention(_attention_dq_kernel, grid, args, operands, query_grads)
    if dk is not None or dv is not None:
        if outputs.key_ranges is not None:
            operands = operands._replace(ranges=to_dense_tensor(compute_query_ranges(args, outputs.key_ranges)))
        grid = plan_grid("attention_dkdv", args, owns_keys=True)
        launch_attention(_attention_dkdv_kernel, grid, args, operands, _KeyGrads(deltas, dk, dv))
    if has_bias_grads:
        _reduce_bias_sums(query_grads, grads, args.q.shape[1])


def _allocate_bias_sums(
    args: AttentionArgs, grads: AttentionGrads, programs: int
) -> tuple[DenseTensor | None, Tensor | None, Tensor | None]:
    def allocate_zeros(*shape: int) -> Tensor:
        return args.q.new_zeros(shape, dtype=torch.float32)

    return (
        None if grads.dense_bias is None else to_dense_tensor(allocate_zeros(*args.q.shape[:3], args.k.shape[2])),
        None if grads.by_distance is None else allocate_zeros(programs, grads.by_distance.shape[1]),
        None if grads.by_gap is None else allocate_zeros(programs, grads.by_gap.shape[1]),
    )


def _reduce_bias_sums(partial_sums: _QueryGrads, grads: AttentionGrads, heads: int) -> None:
    if partial_sums.dense is not None and grads.dense_bias is not None:
        grads.dense_bias.copy_(partial_sums.dense.pointer.sum_to_size(grads.dense_bias.shape))
    for sums, grad in ((partial_sums.by_distance, grads.by_distance), (partial_sums.by_gap, grads.by_gap)):
        if sums is not None and grad is not None:
            grad.copy_(sums.unflatten(0, (-1, heads)).sum_to_size(grad.shape))


@triton.jit(do_not_specialize=UNSPECIALIZED_ARGS)
def _attention_dq_kernel(
    operands, grads, sequences, length, key_length, tile_size, heads, threshold,
    CAUSAL: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, DIM_V: tl.constexpr, BLOCK_V: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """dq = scale * ds @ k, delta, and partial sums of the bias gradients.

    dq has the shape of q, and deltas is [heads, tokens]. A program instance owns BLOCK_M queries of one head, and one
    row of each table's partial sums. It loops over the keys that are visible to its queries.
    """
    layout.run_tile(
        _run_dq_pass, operands, grads, sequences, length, key_length, tile_size, heads, threshold, False,
        CAUSAL, DIM, BLOCK_D, DIM_V, BLOCK_V, BLOCK_M, BLOCK_N, PRECISION,
    )  # fmt: skip


@triton.jit
def _run_dq_pass(
    operands, grads, queries, keys, tile, threshold, FALLBACK: tl.constexpr,
    CAUSAL: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, DIM_V: tl.constexpr, BLOCK_V: tl.constexpr,
    BLOCK_N: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    head = tile.head
    active = tile.active
    factor = operands.scale * LOG2_E
    d_out = layout.load_tokens(operands.d_out, tile.location, head, active, DIM_V, BLOCK_V)  # [BLOCK_M, BLOCK_V]
    FUSED: tl.constexpr = not FALLBACK and d_out.dtype != tl.float32
    BIAS_GRADS: tl.constexpr = grads.dense is not None or grads.by_distance is not None or grads.by_gap is not None
    # A factor of ds, applied once per row after the loop instead of once per score.
    row_scale = tl.zeros(tile.indices.shape, tl.float32) + 1 / operands.keep_p  # [BLOCK_M]
    if operands.stats is not None:
        out = load_strided(
            layout.get_token_pointers(grads.out, tile.location, head), grads.out.dim_stride, active, DIM_V, BLOCK_V
        )
        delta = tl.sum(d_out.to(tl.float32) * out.to(tl.float32), 1) * operands.keep_p  # [BLOCK_M]
        tl.store(layout.get_stat_pointers(grads.deltas, 0, queries, head, tile.indices), delta, tile.stored)
        shift = tl.load(
            layout.get_stat_pointers(operands.stats, LSE if FUSED else ROW_MAX, queries, head, tile.indices),
            active,
            other=0.0,
        )
        if not FUSED:
            row_scale *= tl.exp2(
                -tl.load(
                    layout.get_stat_pointers(operands.stats, LOG_SUM, queries, head, tile.indices), active, other=0.0
                )
            )
    dq = tl.zeros([d_out.shape[0], BLOCK_D], tl.float32)
    if grads.dq is not None or BIAS_GRADS:
        low, high, reads_masks = layout.compute_visible_range(operands, tile, CAUSAL, False)
        plan = layout.plan_steps(keys, tile, low, high, FALLBACK, BLOCK_N)
        q = layout.load_tokens(operands.q, tile.location, head, active, DIM, BLOCK_D)  # [BLOCK_M, BLOCK_D]
        outer = make_coordinates(
            operands.query_times, queries.length, layout.get_query_positions(operands, tile), tile.location, active, 1
        )
        if operands.dropout_seeds is not None:
            query_seeds = tl.load(
                layout.get_stat_pointers(operands.dropout_seeds, 0, queries, head, tile.indices), active, other=0
            )

        for EDGE in tl.static_range(1 if FALLBACK else 0, 2 if operands.candidate_counts is None else 3):
            if EDGE == layout.DIAGONAL:
                low, high = layout.compute_diagonal_range(tile)
                plan = layout.plan_steps(keys, tile, low, high, True, BLOCK_N)
                outer = replace_indices(outer, tile.aligned[:, None])
            for index in tl.range(plan.edges if EDGE else plan.inner, num_stages=1 if FALLBACK else None):
                step = layout.get_step(keys, plan, index, EDGE, BLOCK_N)
                mask = step.indices < plan.stop if EDGE else None
                k = layout.load_tokens(operands.k, step.location, head // operands.group, mask, DIM, BLOCK_D)
                v = layout.load_tokens(operands.v, step.location, head // operands.group, mask, DIM_V, BLOCK_V)
                inner = make_coordinates(operands.key_times, keys.length, step.indices, step.location, mask, 0)
                visible = layout.compute_visibility(tile, step, low, high, EDGE)  # [BLOCK_M, BLOCK_N]
                scores = compute_scores(q, k, PRECISION)  # [BLOCK_M, BLOCK_N]
                dp = compute_scores(d_out, v, PRECISION)
                scores = apply_bias_and_mask(scores, operands, head, outer, inner, visible, reads_masks, EDGE)
                if operands.dropout_seeds is not None:
                    key_seeds = load_column_values(
                        layout.get_key_seed_pointers(operands, queries, keys, head, step.indices), mask
                    )
                    dp = zero_dropped(dp, query_seeds[:, None], key_seeds, threshold)
                if operands.stats is None:
                    ds = dp * compute_silu_and_derivative(scores, operands, EDGE)[1]
                else:
                    p = (
                        exp2_shifted(scores, factor, shift[:, None])
                        if FUSED
                        else tl.exp2((scores - shift[:, None]) * factor)
                    )
                    ds = p * (dp - delta[:, None])
                dq = tl.dot(ds.to(k.dtype), k, dq, input_precision=PRECISION)
                if BIAS_GRADS:
                    add_bias_grads(grads, operands, ds * row_scale[:, None], head, outer, inner, visible)

    if grads.dq is not None:
        layout.store_tokens(grads.dq, tile, dq * (row_scale * operands.scale)[:, None], DIM)
    needs_fallback = layout.contains_nan(tile, tl.sum(dq, 1))
    if BIAS_GRADS and not FALLBACK:  # noqa: SIM102 (the inner condition is known only at run time)
        if needs_fallback > 0:
            clear_table_grads(grads, operands)
    return needs_fallback


@triton.jit(do_not_specialize=UNSPECIALIZED_ARGS)
def _attention_dkdv_kernel(
    operands, grads, sequences, length, key_length, tile_size, heads, threshold,
    CAUSAL: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, DIM_V: tl.constexpr, BLOCK_V: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """dk = scale * ds.T @ q and dv = (p * keep).T @ d_out / keep_p.

    dk and dv have the shapes of k and v. A program instance owns BLOCK_M keys of one key head, and loops over the query
    heads that share it and the queries that attend to them. Score tiles are [key, query].
    """
    layout.run_tile(
        _run_dkdv_pass, operands, grads, sequences, length, key_length, tile_size, heads, threshold, True,
        CAUSAL, DIM, BLOCK_D, DIM_V, BLOCK_V, BLOCK_M, BLOCK_N, PRECISION,
    )  # fmt: skip


@triton.jit
def _run_dkdv_pass(
    operands, grads, queries, keys, tile, threshold, FALLBACK: tl.constexpr,
    CAUSAL: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, DIM_V: tl.constexpr, BLOCK_V: tl.constexpr,
    BLOCK_N: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    low, high, reads_masks = layout.compute_visible_range(operands, tile, CAUSAL, True)
    plan = layout.plan_steps(queries, tile, low, high, FALLBACK, BLOCK_N)
    factor = operands.scale * LOG2_E
    k = layout.load_tokens(operands.k, tile.location, tile.head, tile.active, DIM, BLOCK_D)  # [BLOCK_M, BLOCK_D]
    v = layout.load_tokens(operands.v, tile.location, tile.head, tile.active, DIM_V, BLOCK_V)  # [BLOCK_M, BLOCK_V]
    outer = make_coordinates(operands.key_times, keys.length, tile.aligned, tile.location, tile.active, 1)
    FUSED: tl.constexpr = not FALLBACK and k.dtype != tl.float32

    dk = tl.zeros(k.shape, tl.float32)  # [BLOCK_M, BLOCK_D]
    dv = tl.zeros(v.shape, tl.float32)  # [BLOCK_M, BLOCK_V]
    for group_index in range(operands.group):
        head = tile.head * operands.group + group_index
        if operands.dropout_seeds is not None:
            key_seeds = tl.load(
                layout.get_key_seed_pointers(operands, queries, keys, head, tile.indices), tile.active, other=0
            )
        for EDGE in tl.static_range(1 if FALLBACK else 0, 2):
            for index in tl.range(plan.edges if EDGE else plan.inner, num_stages=1 if FALLBACK else None):
                step = layout.get_step(queries, plan, index, EDGE, BLOCK_N)
                mask = step.indices < plan.stop if EDGE else None
                q = layout.load_tokens(operands.q, step.location, head, mask, DIM, BLOCK_D)  # [BLOCK_N, BLOCK_D]
                d_out = layout.load_tokens(operands.d_out, step.location, head, mask, DIM_V, BLOCK_V)
                inner = make_coordinates(operands.query_times, queries.length, step.indices, step.location, mask, 0)
                if operands.candidate_counts is not None:
                    # A candidate is at the end of the history, or at distance 0 from its own key.
                    limits = tl.maximum(tile.history_end, tile.aligned)
                    inner = replace_indices(inner, tl.minimum(inner.indices, limits[:, None]))
                visible = layout.compute_visibility(tile, step, low, high, EDGE)  # [BLOCK_M, BLOCK_N]
                scores = apply_bias_and_mask(
                    compute_scores(k, q, PRECISION), operands, head, inner, outer, visible, reads_masks, EDGE
                )
                if operands.stats is None:
                    p, derivative = compute_silu_and_derivative(scores, operands, EDGE)
                else:
                    p = _compute_softmax_weights(
                        scores, factor, operands.stats, queries, head, step.indices, mask, FUSED
                    )
                    derivative = p
                dropped_p = p
                dropped_derivative = derivative
                if operands.dropout_seeds is not None:
                    query_seeds = load_column_values(
                        layout.get_stat_pointers(operands.dropout_seeds, 0, queries, head, step.indices), mask
                    )
                    dropped_p = zero_dropped(p, query_seeds, key_seeds[:, None], threshold)
                    dropped_derivative = zero_dropped(derivative, query_seeds, key_seeds[:, None], threshold)
                if grads.dv is not None:
                    dv = tl.dot(dropped_p.to(k.dtype), d_out, dv, input_precision=PRECISION)
                if grads.dk is not None:
                    dp = compute_scores(v, d_out, PRECISION)  # [BLOCK_M, BLOCK_N]
                    ds = dropped_derivative * dp
                    if operands.stats is not None:
                        delta = load_column_values(
                            layout.get_stat_pointers(grads.deltas, 0, queries, head, step.indices), mask
                        )
                        ds = p * (dp - delta) if operands.dropout_seeds is None else tl.fma(p, delta * -1.0, ds)
                    dk = tl.dot(ds.to(k.dtype), q, dk, input_precision=PRECISION)

    needs_fallback = layout.contains_nan(
        tile, tl.sum(dk + dv, 1) if BLOCK_D == BLOCK_V else tl.sum(dk, 1) + tl.sum(dv, 1)
    )
    if grads.dk is not None:
        layout.store_tokens(grads.dk, tile, dk * (operands.scale / operands.keep_p), DIM)
    if grads.dv is not None:
        layout.store_tokens(grads.dv, tile, dv * (1 / operands.keep_p), DIM_V)
    return needs_fallback


@triton.jit
def _compute_softmax_weights(scores, factor, stats, queries, head, indices, mask, FUSED: tl.constexpr):
    """Recompute the softmax weights of `scores`, [key, query], from the saved statistics."""
    shift = load_column_values(layout.get_stat_pointers(stats, LSE if FUSED else ROW_MAX, queries, head, indices), mask)
    if FUSED:
        weights = exp2_shifted(scores, factor, shift)
    else:
        log_sum = load_column_values(layout.get_stat_pointers(stats, LOG_SUM, queries, head, indices), mask)
        weights = exp2_shifted(scores - shift, factor, log_sum)
    return weights
