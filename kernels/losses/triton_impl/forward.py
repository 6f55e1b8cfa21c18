"""The losses, forward. Against shared negatives this is attention, with the negatives as both keys and values."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...common.devices import choose_dot_precision
from ...common.launch import Matrix, get_row_tile_options, get_tile_options, launch, split_loop_by_waves, to_matrix
from ...common.tile_ops import (
    LOG2_E,
    LOWEST,
    MINUS_INF,
    THREAD_COLUMN_BITS,
    compute_scores,
    compute_wide_scores,
    exp2_shifted,
    load_chunk,
    load_or_zero,
    load_padded,
    load_rows,
    load_strided,
    mask_excluded,
    mask_if,
    store_chunk,
    store_padded,
    to_padded_matrix,
    update_online_softmax,
)
from ...common.tiles import cdiv
from ...common.validation import require_rows
from ..args import LossArgs, LossOutputs
from .gather import score_per_row_negatives
from .negatives import (
    choose_matmul_tiles,
    gather_shared_negatives,
    get_fallback_step,
    has_rare_targets,
)
from .rows import (
    D_TARGET,
    MAX_FUSED_SHIFT,
    NEGATIVE_SCALE,
    ROW_MAX,
    SHIFT,
    TARGET,
    RowOperands,
    apply_score_scale,
    check_ids,
    compute_softplus_and_sigmoid,
    compute_target_scores,
    finish_rows,
    get_stat_pointers,
    load_gradient_unit,
)

# Sums up to this leave room for the scale of their gradients, which is their reciprocal.
_MAX_SUM = tl.constexpr(2.0**64)


class _PartialSums(NamedTuple):
    """Each split's share of what `finish_rows` takes."""

    max_and_sum: Tensor  # [splits, rows, 2]
    acc: Tensor | None  # [splits, rows, dim]


def forward(args: LossArgs, outputs: LossOutputs, losses: Tensor) -> None:
    ids_valid, active_negatives = check_ids(args, outputs)
    hidden = args.hidden
    table = args.table
    operands = RowOperands(
        Matrix(hidden, *hidden.stride()), Matrix(table, *table.stride()), args.score_scale, args.bias,
        outputs.checked_targets, outputs.divisor, losses, outputs.hidden_grad, args.positive_weight,
    )  # fmt: skip
    if args.per_row:
        score_per_row_negatives(args, outputs, operands, ids_valid)
    else:
        _score_shared_negatives(args, outputs, operands, active_negatives)
    require_rows("targets" if args.negatives is None else "targets or negatives", ids_valid, table.shape[0])


def _score_shared_negatives(
    args: LossArgs, outputs: LossOutputs, operands: RowOperands, active_negatives: Tensor | None
) -> None:
    negatives = gather_shared_negatives(args, outputs.ids)
    row_count, dim = args.hidden.shape
    count = negatives.vectors.shape[0]
    device = args.hidden.device
    tiles, width = choose_matmul_tiles("loss_fwd", dim, args.dtype, device)
    if not args.softmax:
        # A softplus takes so many registers that more columns would spill.
        tiles = tiles._replace(block_n=min(tiles.block_n, 64))
    programs = cdiv(row_count, tiles.block_m) * (cdiv(dim, width) if args.needs_hidden else 1)
    splits, steps = split_loop_by_waves(programs, cdiv(count, tiles.block_n), tiles, device)
    acc = args.allocate_floats(splits, row_count, dim) if args.needs_hidden else None
    partial_sums = _PartialSums(args.allocate_floats(splits, row_count, 2), acc)
    launch(
        _loss_fwd_kernel, (programs, splits), device,
        operands, negatives, to_matrix(args.exclude_bits), outputs.active_rows, active_negatives, partial_sums,
        row_count, count, steps, SOFTMAX=args.softmax,
        RARE_TARGETS=has_rare_targets(args) and args.exclude_bits is None, DIM=dim, BLOCK_D=width,
        PRECISION=choose_dot_precision(args.dtype, device), **get_tile_options(tiles),
    )  # fmt: skip
    options = get_row_tile_options(dim)
    compact = outputs.compact_hidden
    padded_count = row_count if compact is None else compact.shape[0]
    launch(
        _loss_merge_kernel, (cdiv(padded_count, options["BLOCK_M"]),), device,
        partial_sums, operands, outputs.active_rows, outputs.d_scores, compact, outputs.compact_stats, splits,
        row_count, padded_count, SOFTMAX=args.softmax, **options,
    )  # fmt: skip


@triton.jit(do_not_specialize=["row_count", "negative_count", "steps"])
def _loss_fwd_kernel(
    operands, negatives, bits, active_rows, active_negatives, partial_sums, row_count, negative_count, steps,
    SOFTMAX: tl.constexpr, RARE_TARGETS: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Reduces hidden @ negatives.T + bias, [rows, negatives], to the row_max, row_sum and acc of `finish_rows`.

    A program owns BLOCK_M active rows and one split of the negatives: `steps` steps. Softmax leaves out the target.
    Of rows wider than BLOCK_D, it owns one chunk of acc.

    A bfloat16 softmax first takes each target's score as row_max, so that its loop has no maximum and no rescale.
    bfloat16 has float32's exponent range, so that is exact unless a sum overflows. The online softmax is the fallback.
    """
    FIXED_SHIFT: tl.constexpr = SOFTMAX and negatives.vectors.dtype.element_ty == tl.bfloat16 and DIM <= BLOCK_D
    CHUNKS: tl.constexpr = 1 if partial_sums.acc is None else (DIM + BLOCK_D - 1) // BLOCK_D
    first = tl.program_id(0) // CHUNKS * BLOCK_M
    first_column = tl.program_id(0) % CHUNKS * BLOCK_D
    active_count = tl.load(active_rows + row_count)
    if first >= active_count:
        return
    begin = tl.program_id(1) * steps * BLOCK_N
    if active_negatives is not None:
        # The negatives that are left out come last, so the loop ends before them and needs no mask for them.
        negative_count = tl.maximum(tl.load(active_negatives), begin)
    end = begin + tl.minimum(steps * BLOCK_N, negative_count - begin)
    needs_fallback = _reduce_scores(
        operands, negatives, bits, active_rows, partial_sums, row_count, active_count, first, first_column, begin, end,
        SOFTMAX, FIXED_SHIFT, RARE_TARGETS, None, DIM, BLOCK_D, BLOCK_M, BLOCK_N, PRECISION,
    )  # fmt: skip
    if FIXED_SHIFT:  # noqa: SIM102 (the inner condition is known only at run time)
        if needs_fallback > 0:
            # `needs_fallback` is 1. As a factor, it keeps the first pass's values out of the registers in its loop.
            _reduce_scores(
                operands, negatives, bits, active_rows, partial_sums, row_count, active_count, first * needs_fallback,
                first_column, begin, end, SOFTMAX, False, False, 1, DIM, BLOCK_D, BLOCK_M,
                get_fallback_step(BLOCK_M, BLOCK_N), PRECISION,
            )  # fmt: skip


@triton.jit
def _reduce_scores(
    operands, negatives, bits, active_rows, partial_sums, row_count, active_count, first, first_column, begin, end,
    SOFTMAX: tl.constexpr, FIXED_SHIFT: tl.constexpr, RARE_TARGETS: tl.constexpr, STAGES: tl.constexpr,
    DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One pass over the negatives [begin, end). Returns 1 if a fixed shift was out of range for some row, else 0."""
    is_active = first + tl.arange(0, BLOCK_M) < active_count
    rows = tl.load(active_rows + first + tl.arange(0, BLOCK_M), is_active, other=0)  # [BLOCK_M]
    h = load_rows(operands.hidden, rows, is_active, DIM, BLOCK_D).to(
        negatives.vectors.dtype.element_ty
    )  # [BLOCK_M, BLOCK_D]
    target = tl.load(operands.targets + rows, is_active, other=-1)  # [BLOCK_M]
    row_max = tl.full([BLOCK_M], LOWEST, tl.float32)
    if FIXED_SHIFT:
        row_max, _vectors = compute_target_scores(operands, target, h.to(tl.float32), DIM)
    if RARE_TARGETS:
        next_target = _find_next_target(target, begin)

    aligned_end = end // BLOCK_N * BLOCK_N
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for TAIL in tl.static_range(2):
        low = aligned_end if TAIL else begin
        high = end if TAIL else aligned_end
        # If the loop might not run, ptxas makes every matrix instruction in it wait for the one before.
        if low < high:
            for start in tl.range(low, high, BLOCK_N, num_stages=1 if TAIL else STAGES):
                columns = tl.multiple_of(start, BLOCK_N) + tl.arange(0, BLOCK_N)
                in_bounds = columns < end if TAIL else None
                if DIM <= BLOCK_D:
                    vectors = load_padded(negatives.vectors, columns, in_bounds, DIM, BLOCK_D)  # [BLOCK_N, BLOCK_D]
                    scores = compute_scores(h, vectors, PRECISION)  # [BLOCK_M, BLOCK_N]
                else:
                    table = to_padded_matrix(negatives.vectors, DIM)
                    scores = compute_wide_scores(
                        operands.hidden, rows, is_active, table, columns, in_bounds, DIM, BLOCK_D // 4, PRECISION
                    )
                    vectors = load_chunk(table, columns, in_bounds, first_column, DIM, BLOCK_D)
                scores = apply_score_scale(scores, operands.score_scale)
                if negatives.bias is not None:
                    scores += load_or_zero(negatives.bias + columns, in_bounds)[None, :]
                if in_bounds is not None:
                    scores = tl.where(in_bounds[None, :], scores, MINUS_INF)
                if not SOFTMAX:
                    softplus, p = compute_softplus_and_sigmoid(scores)
                    row_sum += tl.sum(softplus, 1)
                else:
                    if bits is not None:
                        scores = mask_excluded(scores, bits, rows, is_active, start, end, target)
                    elif negatives.ids is not None:
                        is_target = load_or_zero(negatives.ids + columns, in_bounds)[None, :] == target[:, None]
                        scores = tl.where(is_target, MINUS_INF, scores)
                    elif RARE_TARGETS and not TAIL:
                        if next_target < start + BLOCK_N:
                            scores = _mask_targets(scores, target - start)
                            next_target = _find_next_target(target, start + BLOCK_N)
                    else:
                        scores = _mask_targets(scores, target - start)
                    if FIXED_SHIFT:
                        p = exp2_shifted(scores, LOG2_E, (row_max * LOG2_E)[:, None])
                        row_sum += tl.sum(p, 1)
                    else:
                        p, row_max, row_sum, rescale = update_online_softmax(scores, LOG2_E, row_max, row_sum, False)
                        acc *= rescale[:, None]
                if partial_sums.acc is not None:
                    acc = tl.dot(p.to(vectors.dtype), vectors, acc, input_precision=PRECISION)

    indices = tl.program_id(1).to(tl.int64) * row_count + rows
    tl.store(partial_sums.max_and_sum + 2 * indices, row_max, mask_if(is_active, first_column == 0))
    tl.store(partial_sums.max_and_sum + 2 * indices + 1, row_sum, mask_if(is_active, first_column == 0))
    if partial_sums.acc is not None:
        store_chunk(partial_sums.acc, indices, is_active, first_column, acc, DIM)
    # NaN fails both comparisons.
    in_range = (row_sum + tl.sum(tl.abs(acc), 1) < _MAX_SUM) & (tl.abs(row_max) < MAX_FUSED_SHIFT)
    return tl.max((is_active & ~in_range).to(tl.int32), 0)


@triton.jit
def _mask_targets(scores, target_columns):
    columns = tl.arange(0, scores.shape[1])[None, :]
    is_target = target_columns[:, None] ^ (columns & THREAD_COLUMN_BITS) == columns & ~THREAD_COLUMN_BITS
    return tl.where(is_target, MINUS_INF, scores)


@triton.jit
def _find_next_target(targets, start):
    """The lowest of `targets` that is at least `start`, or the largest int32."""
    return tl.min(tl.where(targets >= start, targets, 2**31 - 1), 0)


@triton.jit(do_not_specialize=["splits", "row_count", "padded_count"])
def _loss_merge_kernel(
    partial_sums, operands, active_rows, d_targets, compact_hidden, compact_stats, splits, row_count, padded_count,
    SOFTMAX: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    """Merges the splits' `_PartialSums` in order, as an online softmax, and applies `finish_rows`.

    A program owns BLOCK_M entries of `active_rows`, and those rows of `compact_hidden` and `compact_stats`.
    """
    positions = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    in_bounds = positions < row_count
    rows = tl.load(active_rows + positions, in_bounds, other=0)  # [BLOCK_M]
    target = tl.load(operands.targets + rows, in_bounds, other=-1)  # [BLOCK_M]
    is_active = target >= 0
    indices = rows.to(tl.int64)
    row_max = tl.full([BLOCK_M], LOWEST, tl.float32)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for _ in range(splits):
        split_max = tl.load(partial_sums.max_and_sum + 2 * indices, is_active, other=0.0)
        new_max = tl.maximum(row_max, split_max)
        rescale = tl.exp2((row_max - new_max) * LOG2_E)
        split_scale = tl.exp2((split_max - new_max) * LOG2_E)
        row_sum = (
            row_sum * rescale + tl.load(partial_sums.max_and_sum + 2 * indices + 1, is_active, other=1.0) * split_scale
        )
        if partial_sums.acc is not None:
            split_acc = load_strided(partial_sums.acc + indices * DIM, 1, is_active, DIM, BLOCK_D)  # [BLOCK_M, BLOCK_D]
            acc = acc * rescale[:, None] + split_acc * split_scale[:, None]
        row_max = new_max
        indices += row_count
    hidden = load_rows(operands.hidden, rows, is_active, DIM, BLOCK_D).to(tl.float32)  # [BLOCK_M, BLOCK_D]
    negative_scale, d_target = finish_rows(
        operands, rows, in_bounds, target, hidden, row_max, row_sum, acc, SOFTMAX, DIM
    )
    if d_targets is not None:
        tl.store(d_targets + rows, d_target, in_bounds)
    if compact_hidden is not None:
        store_padded(compact_hidden, positions, positions < padded_count, hidden, DIM)
        unit = load_gradient_unit(compact_hidden, operands.divisor)
        tl.store(
            get_stat_pointers(compact_stats, ROW_MAX, padded_count, positions), tl.where(is_active, row_max, -LOWEST)
        )
        tl.store(get_stat_pointers(compact_stats, NEGATIVE_SCALE, padded_count, positions), negative_scale * unit)
        tl.store(get_stat_pointers(compact_stats, D_TARGET, padded_count, positions), d_target * unit)
        target_bits = tl.maximum(target, 0).to(tl.float32, bitcast=True)
        tl.store(get_stat_pointers(compact_stats, TARGET, padded_count, positions), target_bits)
        shift = tl.where(tl.abs(row_max) < MAX_FUSED_SHIFT, row_max * LOG2_E, float("nan"))
        shift = tl.where(negative_scale == 0, float("inf"), shift - tl.log2(negative_scale * unit))
        tl.store(get_stat_pointers(compact_stats, SHIFT, padded_count, positions), shift)
