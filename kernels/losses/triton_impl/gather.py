"""The sampled losses, forward, for negatives per row."""

import triton
import triton.language as tl
from torch import Tensor

from ...common.launch import get_row_tile_options, launch
from ...common.tile_ops import LOG2_E, LOWEST, MINUS_INF, load_rows
from ...common.tiles import cdiv
from ..args import LossArgs, LossOutputs
from .rows import RowOperands, apply_score_scale, compute_softplus_and_sigmoid, finish_rows


def score_per_row_negatives(args: LossArgs, outputs: LossOutputs, operands: RowOperands, ids_valid: Tensor) -> None:
    assert args.negatives is not None
    row_count, k = args.negatives.shape
    item_count, dim = args.table.shape
    pairs = get_row_tile_options(dim)["BLOCK_M"]
    block_k = min(1 if k < 4 else 4 if k < 32 else 16, pairs)
    launch(
        _gather_kernel, (cdiv(row_count, pairs // block_k),), ids_valid.device,
        operands, args.negatives, outputs.ids, outputs.d_scores, ids_valid, row_count, k, item_count, args.ignore_index,
        SOFTMAX=args.softmax, BLOCK_K=block_k, **{**get_row_tile_options(dim), "BLOCK_M": pairs // block_k},
    )  # fmt: skip


@triton.jit(do_not_specialize=["row_count", "k", "item_count", "ignore_index"])
def _gather_kernel(
    operands, negatives, saved_ids, d_scores, ids_valid, row_count, k, item_count, ignore_index,
    SOFTMAX: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Gathers each of negatives, [rows, k], once: for its score, the loss and the hidden gradient.

    A program owns BLOCK_M rows. BLOCK_K lanes of a row each reduce their own negatives, and are merged after the loop.
    """
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    in_bounds = rows < row_count
    target = tl.load(operands.targets + rows, in_bounds, other=-1)  # [BLOCK_M]
    is_active = target >= 0
    saved_rows = rows.to(tl.int64) * (1 + k)
    hidden = load_rows(operands.hidden, rows, is_active, DIM, BLOCK_D).to(tl.float32)  # [BLOCK_M, BLOCK_D]
    columns = tl.arange(0, BLOCK_D)[None, None, :].to(tl.int64)

    divisor = tl.load(operands.divisor)
    lane_max = tl.full([BLOCK_M, BLOCK_K], LOWEST, tl.float32)
    lane_sum = tl.zeros([BLOCK_M, BLOCK_K], tl.float32)
    lane_acc = tl.zeros([BLOCK_M, BLOCK_K, BLOCK_D], tl.float32)
    for start in range(0, k, BLOCK_K):
        lanes = start + tl.arange(0, BLOCK_K)[None, :]
        is_counted = is_active[:, None] & (lanes < k)
        ids = tl.load(negatives + rows.to(tl.int64)[:, None] * k + lanes, is_counted, other=0)
        is_counted &= ids != ignore_index
        # Unsigned, so that one comparison and one minimum cover negative ids too.
        in_range = ids.to(tl.int64).to(tl.uint64) < item_count.to(tl.uint64)
        tl.store(ids_valid + tl.zeros(ids.shape, tl.int32), False, is_counted & ~in_range)
        ids = tl.minimum(ids.to(tl.uint32), (item_count - 1).to(tl.uint32))
        if SOFTMAX:
            is_counted &= ids != target[:, None].to(tl.uint32)
        table = operands.table
        pointers = table.pointer + ids.to(tl.int64)[:, :, None] * table.row_stride + columns * table.column_stride
        vectors = tl.load(pointers, is_counted[:, :, None] & (columns < DIM), other=0.0).to(tl.float32)
        scores = apply_score_scale(tl.sum(vectors * hidden[:, None, :], 2), operands.score_scale)
        if operands.bias is not None:
            scores += tl.load(operands.bias + ids, is_counted, other=0.0)
        scores = tl.where(is_counted, scores, MINUS_INF)
        if SOFTMAX:
            new_max = tl.maximum(lane_max, scores)
            rescale = tl.exp2((lane_max - new_max) * LOG2_E)
            p = tl.exp2((scores - new_max) * LOG2_E)
            lane_max = new_max
            lane_sum = lane_sum * rescale + p
            lane_acc *= rescale[:, :, None]
        else:
            softplus, p = compute_softplus_and_sigmoid(scores)
            lane_sum += softplus
        lane_acc += p[:, :, None] * vectors
        if d_scores is not None:
            indices = saved_rows[:, None] + 1 + lanes
            entry_mask = in_bounds[:, None] & (lanes < k)
            tl.store(saved_ids + indices, ids, entry_mask)
            tl.store(d_scores + indices, scores if SOFTMAX else p / divisor, entry_mask)

    row_max = tl.max(lane_max, 1)
    lane_scale = tl.exp2((lane_max - row_max[:, None]) * LOG2_E)
    row_sum = tl.sum(lane_sum * lane_scale, 1)
    acc = tl.sum(lane_acc * lane_scale[:, :, None], 1)
    negative_scale, d_target = finish_rows(
        operands, rows, in_bounds, target, hidden, row_max, row_sum, acc, SOFTMAX, DIM
    )
    if d_scores is not None:
        tl.store(saved_ids + saved_rows, target, in_bounds)
        tl.store(d_scores + saved_rows, d_target, in_bounds)
        if SOFTMAX:
            _convert_scores_to_gradients(d_scores + saved_rows + 1, in_bounds, k, row_max, negative_scale, 32)


@triton.jit
def _convert_scores_to_gradients(starts, in_bounds, k, row_max, negative_scale, BLOCK_K: tl.constexpr):
    """Overwrite the saved scores with their gradients, now that each row's maximum and sum are known."""
    tl.debug_barrier()  # other threads wrote the scores
    for start in range(0, k, BLOCK_K):
        lanes = start + tl.arange(0, BLOCK_K)[None, :]
        entry_mask = in_bounds[:, None] & (lanes < k)
        scores = tl.load(starts[:, None] + lanes, entry_mask, other=MINUS_INF)  # [BLOCK_M, BLOCK_K]
        gradients = tl.exp2((scores - row_max[:, None]) * LOG2_E) * negative_scale[:, None]
        tl.debug_barrier()  # several threads may hold one score, and all must have read it
        tl.store(starts[:, None] + lanes, gradients, entry_mask)
