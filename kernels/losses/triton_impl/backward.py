"""The gradients of shared negatives. Each has one owner, so there are no atomics and the result is deterministic."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common.devices import choose_dot_precision
from ...common.intrinsics import mask_by_bits
from ...common.launch import get_tile_options, launch, split_loop_by_waves, to_matrix
from ...common.partial_sums import add_partial_sums, allocate_partial_sums
from ...common.tile_ops import (
    LOG2_E,
    compute_scores,
    compute_wide_scores,
    exp2_shifted,
    load_chunk,
    load_column_values,
    load_padded,
    mask_if,
    store_chunk,
    to_padded_matrix,
)
from ...common.tiles import cdiv
from ..args import LossArgs, LossOutputs, NegativeGrads
from .negatives import choose_matmul_tiles, gather_shared_negatives, get_fallback_step, has_rare_targets
from .rows import (
    D_TARGET,
    NEGATIVE_SCALE,
    ROW_MAX,
    SHIFT,
    TARGET,
    apply_score_scale,
    get_stat_pointers,
    load_gradient_unit,
)

# Bits in the mask of the steps that hold a target. Step i has bit i % _STEP_BITS.
_STEP_BITS = tl.constexpr(64)


class _CompactRows(NamedTuple):
    """The active rows, as the forward pass has listed them: see `LossOutputs`."""

    indices: Tensor | None
    hidden: Tensor | None
    stats: Tensor
    weight: Tensor  # of every row's loss
    divisor: Tensor
    score_scale: Tensor | None


def compute_negative_grads(args: LossArgs, outputs: LossOutputs, weights: Tensor) -> NegativeGrads:
    negatives = gather_shared_negatives(args, outputs.ids)
    rows, dim = args.hidden.shape
    device = weights.device
    stats, weight = _fold_row_weights(outputs, weights)
    count = negatives.vectors.shape[0]
    tiles, width = choose_matmul_tiles("loss_bwd", dim, args.dtype, device)
    programs = cdiv(count, tiles.block_m) * cdiv(dim, width)
    splits, _ = split_loop_by_waves(programs, cdiv(rows, tiles.block_n), tiles, device)
    grads = NegativeGrads(
        args.allocate_floats(count, dim) if args.needs_table else None,
        args.allocate_floats(count) if args.needs_bias else None,
    )
    partial_sums = allocate_partial_sums(grads, splits)
    compact_rows = _CompactRows(
        outputs.active_rows, outputs.compact_hidden, stats, weight, outputs.divisor, args.score_scale
    )
    fused_shift = args.softmax and args.dtype != torch.float32 and weights.dim() == 0 and dim <= width
    launch(
        _loss_bwd_kernel, (programs, splits), device,
        negatives, to_matrix(args.exclude_bits), compact_rows, *partial_sums,
        count, rows, stats.shape[1],
        SOFTMAX=args.softmax, FUSED_SHIFT=fused_shift, RARE_TARGETS=has_rare_targets(args), DIM=dim, BLOCK_D=width,
        PRECISION=choose_dot_precision(args.dtype, device), **get_tile_options(tiles),
    )  # fmt: skip
    add_partial_sums(partial_sums, grads, splits)
    return grads


def _fold_row_weights(outputs: LossOutputs, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The compact stats, and a weight for all rows. Per-row weights go into the stats, divided by the largest."""
    assert outputs.compact_stats is not None and outputs.active_rows is not None
    if weights.dim() == 0:
        return outputs.compact_stats, weights
    stats = outputs.compact_stats.clone()
    rows = weights.shape[0]
    largest = weights.abs().amax().clamp(min=1e-30) if rows else weights.sum()
    stats[NEGATIVE_SCALE.value : D_TARGET.value + 1, :rows] *= weights[outputs.active_rows[:rows]] / largest
    return stats, largest


@triton.jit(do_not_specialize=["negative_count", "row_count"])
def _loss_bwd_kernel(
    negatives, bits, compact, vector_sums, bias_sums, negative_count, row_count, padded_count,
    SOFTMAX: tl.constexpr, FUSED_SHIFT: tl.constexpr, RARE_TARGETS: tl.constexpr, DIM: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """d vectors = ds @ hidden and d bias = ds.sum(1), where ds = d loss / d scores, [negative, row].

    A program owns BLOCK_M negatives and one split of the active rows, and one chunk of rows wider than BLOCK_D. With
    the whole table the targets are among the negatives, and get their gradient here. The result of a negative that
    is left out is never read.

    With FUSED_SHIFT, a score's gradient is one multiply-add and an exponential. A row whose SHIFT is NaN sends the
    tile to the fallback, which subtracts ROW_MAX exactly.
    """
    needs_fallback = _accumulate_gradients(
        negatives, bits, compact, vector_sums, bias_sums, negative_count, row_count, padded_count,
        tl.program_id(0), SOFTMAX, FUSED_SHIFT, RARE_TARGETS, None, DIM, BLOCK_D, BLOCK_M, BLOCK_N, BLOCK_N, PRECISION,
    )  # fmt: skip
    if FUSED_SHIFT:  # noqa: SIM102 (the inner condition is known only at run time)
        if needs_fallback > 0:
            _accumulate_gradients(
                negatives, bits, compact, vector_sums, bias_sums, negative_count, row_count,
                padded_count, tl.program_id(0) * needs_fallback, SOFTMAX, False, False, 1, DIM, BLOCK_D, BLOCK_M,
                BLOCK_N, get_fallback_step(BLOCK_M, BLOCK_N), PRECISION,
            )  # fmt: skip


@triton.jit
def _accumulate_gradients(
    negatives, bits, compact, vector_sums, bias_sums, negative_count, row_count, padded_count,
    program, SOFTMAX: tl.constexpr, FUSED_SHIFT: tl.constexpr, RARE_TARGETS: tl.constexpr, STAGES: tl.constexpr,
    DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """One pass over a split's blocks of BLOCK_N rows, STEP rows at a time. Returns 1 if a gradient is NaN, else 0."""
    CHUNKS: tl.constexpr = (DIM + BLOCK_D - 1) // BLOCK_D
    active_rows = compact.indices
    hidden = compact.hidden
    stats = compact.stats
    first = program // CHUNKS * BLOCK_M
    first_column = program % CHUNKS * BLOCK_D
    indices = first + tl.arange(0, BLOCK_M)
    in_bounds = indices < negative_count
    active_count = tl.load(active_rows + row_count)
    vectors = load_padded(negatives.vectors, indices, in_bounds, DIM, BLOCK_D)  # [BLOCK_M, BLOCK_D]
    items = indices if negatives.ids is None else tl.load(negatives.ids + indices, in_bounds, other=0)  # [BLOCK_M]
    if negatives.bias is not None:
        bias = tl.load(negatives.bias + indices, in_bounds, other=0.0)

    # A split takes every `splits`-th block. One that has none takes the block after the last, which adds nothing.
    all_blocks = tl.cdiv(active_count, BLOCK_N)
    splits = tl.num_programs(1)
    first_block = tl.minimum(tl.program_id(1), all_blocks)
    blocks = tl.maximum(tl.cdiv(all_blocks - first_block, splits), 1)
    if RARE_TARGETS:
        step_mask = _find_target_steps(stats, padded_count, first_block, blocks, first, BLOCK_M, BLOCK_N)
    STEPS_PER_BLOCK: tl.constexpr = BLOCK_N // STEP
    steps = blocks * STEPS_PER_BLOCK
    # If the loop might not run, ptxas makes every matrix instruction in it wait for the one before.
    tl.assume(steps > 0)
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    bias_acc = tl.zeros([BLOCK_M], tl.float32)
    for step in tl.range(steps, num_stages=STAGES):
        block = first_block + step // STEPS_PER_BLOCK * splits
        rows = block * BLOCK_N + step % STEPS_PER_BLOCK * STEP + tl.arange(0, STEP)
        if DIM <= BLOCK_D:
            h = load_padded(hidden, rows, None, DIM, BLOCK_D)  # [STEP, BLOCK_D]
            scores = compute_scores(vectors, h, PRECISION)  # [BLOCK_M, STEP]
        else:
            table = to_padded_matrix(negatives.vectors, DIM)
            states = to_padded_matrix(hidden, DIM)
            scores = compute_wide_scores(table, indices, in_bounds, states, rows, None, DIM, BLOCK_D // 4, PRECISION)
            h = load_chunk(states, rows, None, first_column, DIM, BLOCK_D)
        scores = apply_score_scale(scores, compact.score_scale)
        if negatives.bias is not None:
            scores += bias[:, None]
        if bits is not None:
            scores = _mask_excluded(scores, bits, active_rows, rows, active_count, first, negative_count)
        if FUSED_SHIFT:
            ds = exp2_shifted(scores, LOG2_E, _load_stat(stats, SHIFT, padded_count, rows))
        elif SOFTMAX:
            ds = tl.exp2((scores - _load_stat(stats, ROW_MAX, padded_count, rows)) * LOG2_E)
            ds *= _load_stat(stats, NEGATIVE_SCALE, padded_count, rows)
        else:
            ds = _load_stat(stats, NEGATIVE_SCALE, padded_count, rows) / (1 + tl.exp2(scores * -LOG2_E))
        if RARE_TARGETS:
            if (step_mask >> ((_STEP_BITS - 1) & step)) & 1 != 0:
                # Plain loads, since those in a branch are not prefetched.
                targets = tl.load(get_stat_pointers(stats, TARGET, padded_count, rows)).to(tl.int32, bitcast=True)[
                    None, :
                ]
                ds = tl.where(
                    items[:, None] == targets,
                    tl.load(get_stat_pointers(stats, D_TARGET, padded_count, rows))[None, :],
                    ds,
                )
        elif SOFTMAX:
            # A shared negative that equals a row's target gets no gradient from that row.
            d_target = _load_stat(stats, D_TARGET, padded_count, rows) if negatives.ids is None else 0.0
            targets = _load_stat(stats, TARGET, padded_count, rows).to(tl.int32, bitcast=True)
            ds = tl.where(items[:, None] == targets, d_target, ds)
        if vector_sums is not None:
            acc = tl.dot(ds.to(h.dtype), h, acc, input_precision=PRECISION)
        if bias_sums is not None:
            bias_acc += tl.sum(ds, 1)

    factor = tl.load(compact.weight) / load_gradient_unit(hidden, compact.divisor)
    out_rows = tl.program_id(1).to(tl.int64) * negative_count + indices
    if vector_sums is not None:
        store_chunk(vector_sums, out_rows, in_bounds, first_column, acc * factor, DIM)
    if bias_sums is not None:
        tl.store(bias_sums + out_rows, bias_acc * factor, mask_if(in_bounds, first_column == 0))
    row_sums = tl.sum(acc, 1) + bias_acc
    return tl.max((in_bounds & (row_sums != row_sums)).to(tl.int32), 0)


@triton.jit
def _load_stat(stats, stat_index, padded_count, rows):
    """[1, rows]"""
    return load_column_values(get_stat_pointers(stats, stat_index, padded_count, rows), None)


@triton.jit
def _find_target_steps(
    stats, padded_count, first_block, blocks, first_item, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    """An int64 mask of the steps with a row whose target is among the BLOCK_M items from `first_item`."""
    bit_indices = tl.arange(0, _STEP_BITS)
    hits = tl.zeros([_STEP_BITS], tl.int32)
    for start in range(0, blocks, _STEP_BITS):
        steps = (start + bit_indices)[:, None]
        rows = (first_block + steps * tl.num_programs(1)) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        targets = tl.load(get_stat_pointers(stats, TARGET, padded_count, rows), steps < blocks, other=-1.0).to(
            tl.int32, bitcast=True
        )
        hits |= tl.max(((targets >= first_item) & (targets < first_item + BLOCK_M)).to(tl.int32), 1)
    return tl.sum(hits.to(tl.int64) << bit_indices.to(tl.int64), 0)


@triton.jit
def _mask_excluded(scores, bits, active_rows, rows, active_count, first_item, item_count):
    """`scores`, [BLOCK_M items, rows], with -inf where a row excludes an item. BLOCK_M divides `first_item`."""
    BLOCK_M: tl.constexpr = scores.shape[0]
    WORDS: tl.constexpr = (BLOCK_M + 31) // 32
    is_active = (rows < active_count)[None, :]
    sources = tl.load(active_rows + rows[None, :], is_active, other=0).to(tl.int64)  # [1, rows]
    columns = tl.minimum((first_item >> 5) + tl.arange(0, WORDS), (item_count - 1) >> 5)[:, None].to(tl.int64)
    words = tl.load(bits.pointer + sources * bits.row_stride + columns * bits.column_stride, is_active, other=0)
    words = tl.reshape(tl.broadcast_to(words[:, None, :], [WORDS, BLOCK_M // WORDS, rows.shape[0]]), scores.shape)
    return mask_by_bits(scores, words, (1 << ((first_item + tl.arange(0, BLOCK_M)) & 31))[:, None])
