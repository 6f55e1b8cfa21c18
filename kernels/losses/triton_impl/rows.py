"""The loss kernels' per-row work: validating the targets first, and comparing them with the negatives last."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common.launch import Matrix, TupleSentinel, launch
from ...common.tile_ops import LOG2_E, load_rows, store_strided
from ..args import LossArgs, LossOutputs

# The rows of `LossOutputs.compact_stats`: see `finish_rows`. TARGET holds the bits of an int32. A negative's gradient
# is exp2(score * log2(e) - SHIFT). SHIFT is NaN from a ROW_MAX of MAX_FUSED_SHIFT, where it would be too coarse.
ROW_MAX, NEGATIVE_SCALE, D_TARGET, TARGET, SHIFT = (tl.constexpr(row) for row in range(5))
MAX_FUSED_SHIFT = tl.constexpr(2.0**10)
_TARGETS_BLOCK = 4096
_NEGATIVES_BLOCK = tl.constexpr(512)


class _SharedIds(NamedTuple):
    negatives: Tensor  # [k], as the caller gave them
    ids: Tensor | None  # `LossOutputs.ids`
    active_count: Tensor  # []: how many of `ids` are not -1


class RowOperands(NamedTuple):
    """What `finish_rows` reads and writes."""

    hidden: Matrix
    table: Matrix
    score_scale: Tensor | None
    bias: Tensor | None
    targets: Tensor
    divisor: Tensor
    losses: Tensor
    hidden_grad: Tensor | None
    positive_weight: float
    end: TupleSentinel = None


def check_ids(args: LossArgs, outputs: LossOutputs) -> tuple[Tensor, Tensor | None]:
    """Fill in the checked targets, the divisor, the active rows and the ids of shared negatives.

    Returns two scalars: whether all these ids are in range, and the number of shared negatives that count, or None.
    """
    ids_valid = args.targets.new_empty((), dtype=torch.bool)
    shared = None
    if args.negatives is not None and not args.per_row:
        shared = _SharedIds(args.negatives, outputs.ids, ids_valid.new_empty((), dtype=torch.int32))
    launch(
        _targets_kernel, (1,), ids_valid.device,
        args.targets, outputs.checked_targets, outputs.active_rows, outputs.divisor, ids_valid, shared,
        args.targets.shape[0], 0 if shared is None else shared.negatives.shape[0], args.table.shape[0],
        args.ignore_index, MEAN=args.reduction == "mean", BLOCK=_TARGETS_BLOCK, num_warps=16,
    )  # fmt: skip
    return ids_valid, None if shared is None else shared.active_count


@triton.jit(do_not_specialize=["row_count", "k", "item_count", "ignore_index"])
def _targets_kernel(
    targets, checked, active_rows, divisor, ids_valid, shared, row_count, k, item_count, ignore_index,
    MEAN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Validates `targets`, [row_count], and the shared negatives, [k], and lists those that are not ignored first.

    One program owns them all, since an entry's index in its list depends on the entries before it.
    """
    count, has_invalid = _partition_ids(targets, checked, active_rows, None, row_count, item_count, ignore_index, BLOCK)
    if active_rows is not None:
        tl.store(active_rows + row_count, count)
    tl.store(divisor, tl.maximum(count, 1).to(tl.float32) if MEAN else 1.0)
    if shared is not None:
        negative_count, has_invalid_negative = _partition_ids(
            shared.negatives, None, None, shared.ids, k, item_count, ignore_index, _NEGATIVES_BLOCK
        )
        tl.store(shared.active_count, negative_count)
        has_invalid |= has_invalid_negative
    tl.store(ids_valid, has_invalid == 0)


@triton.jit
def _partition_ids(source, checked, index_list, id_list, size, item_count, ignore_index, BLOCK: tl.constexpr):
    """Returns the number of active ids in `source`, [size], and 1 if one is out of range. Each output may be None.

    `checked` gets the ids, with -1 where inactive. The lists get their indices or values, the active ones first.
    """
    count = tl.zeros([], tl.int32)
    is_invalid = tl.zeros([BLOCK], tl.int1)
    for start in range(0, size, BLOCK):
        indices = start + tl.arange(0, BLOCK)
        in_bounds = indices < size
        ids = tl.load(source + indices, in_bounds, other=0)  # [BLOCK]
        is_counted = in_bounds & (ids != ignore_index)
        in_range = (ids >= 0) & (ids < item_count)
        is_invalid |= is_counted & ~in_range
        is_active = is_counted & in_range
        checked_ids = tl.where(is_active, ids, -1).to(tl.int32)
        if checked is not None:
            tl.store(checked + indices, checked_ids, in_bounds)
        active_prefix = count + tl.cumsum(is_active.to(tl.int32), 0)  # [BLOCK]
        positions = tl.where(is_active, active_prefix, size - indices + active_prefix)
        if index_list is not None:
            tl.store(index_list + positions - 1, indices, in_bounds)
        if id_list is not None:
            tl.store(id_list + positions - 1, checked_ids, in_bounds)
        count += tl.sum(is_active.to(tl.int32), 0)
    return count, tl.max(is_invalid.to(tl.int32), 0)


@triton.jit
def apply_score_scale(scores, score_scale):
    if score_scale is not None:
        # A plain product would be fused with the subtraction of the row maximum, which was taken from rounded scores.
        scores = tl.fma(scores, tl.load(score_scale), 0.0)
    return scores


@triton.jit
def compute_softplus_and_sigmoid(x):
    """Both to full relative precision. log1p(e) is the series of 2 * atanh(e / (2 + e)), which needs no logarithm."""
    e = tl.exp2(-tl.abs(x) * LOG2_E)
    z = e / (2 + e)
    zz = z * z
    series = 2 + zz * (2 / 3 + zz * (2 / 5 + zz * (2 / 7 + zz * (2 / 9 + zz * (2 / 11 + zz * (2 / 13))))))
    return tl.maximum(x, 0.0) + z * series, tl.where(x >= 0, 1.0, e) / (1 + e)


@triton.jit
def get_stat_pointers(stats, stat_index, padded_count, indices):
    """Pointers into `LossOutputs.compact_stats`."""
    return stats + stat_index * padded_count.to(tl.int64) + indices


@triton.jit
def load_gradient_unit(hidden, divisor):
    """What the gradients in the compact stats are multiplied by, so that float16 tiles keep the small ones."""
    return tl.load(divisor) * (2.0**14 if hidden.dtype.element_ty == tl.float16 else 1.0)


@triton.jit
def compute_target_scores(operands, target, hidden, DIM: tl.constexpr):
    """Returns each row's target score and its target's vector, in float32. Both are 0 where `target` is negative."""
    vectors = load_rows(operands.table, target, target >= 0, DIM, hidden.shape[1]).to(tl.float32)  # [BLOCK_M, BLOCK_D]
    score = apply_score_scale(tl.sum(hidden * vectors, 1), operands.score_scale)  # [BLOCK_M]
    if operands.bias is not None:
        score += tl.load(operands.bias + target, target >= 0, other=0.0)
    return score, vectors


@triton.jit
def finish_rows(
    operands, rows, in_bounds, target, hidden, row_max, row_sum, acc, SOFTMAX: tl.constexpr, DIM: tl.constexpr
):
    """Compare each row's target with its reduced negatives, in float32, and write its loss and hidden gradient.

    For softmax, the negatives' weights are exp(s - row_max), and sum to `row_sum`. For binary they are sigmoid(s), and
    `row_sum` is the sum of softplus(s). `acc` is the weighted sum of their vectors. With miss = 1 - P(target):

        softmax: d loss / d s_target = -miss,  d loss / d s_negative = miss * weight / row_sum
        binary:  d loss / d s_target = -positive_weight * miss,  d loss / d s_negative = weight

    Returns negative_scale, by which a negative's weight becomes its score's gradient, and d_target. These and what
    it writes are divided by `operands.divisor`.
    """
    is_active = target >= 0
    score, vectors = compute_target_scores(operands, target, hidden, DIM)
    if SOFTMAX:
        loss, miss = compute_softplus_and_sigmoid(row_max - score + tl.log(row_sum))
        negative_scale = miss / tl.where(row_sum > 0, row_sum, 1.0)
        d_target = -miss
    else:
        loss, miss = compute_softplus_and_sigmoid(-score)
        loss = operands.positive_weight * loss + row_sum
        negative_scale = tl.zeros_like(loss) + 1
        d_target = -operands.positive_weight * miss
    divisor = tl.load(operands.divisor)
    negative_scale = tl.where(is_active, negative_scale / divisor, 0.0)
    d_target = tl.where(is_active, d_target / divisor, 0.0)
    tl.store(operands.losses + rows, tl.where(is_active, loss / divisor, 0.0), in_bounds)
    if operands.hidden_grad is not None:
        grad = negative_scale[:, None] * acc + d_target[:, None] * vectors  # [BLOCK_M, BLOCK_D]
        store_strided(
            operands.hidden_grad + rows.to(tl.int64) * DIM, 1, in_bounds, tl.where(is_active[:, None], grad, 0.0), DIM
        )
    return negative_scale, d_target
