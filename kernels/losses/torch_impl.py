"""The losses in PyTorch, one cache-sized chunk of active rows at a time."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.arithmetic import LOG2_E, get_accumulator_dtype, matmul_columns, matmul_rows, pad_rows
from .args import LossArgs, LossOutputs, NegativeGrads, validate_ids

_BYTES_PER_CHUNK = {"cpu": 6 * 2**20}
_BYTES_PER_DEVICE_CHUNK = 2**27
# Chunks are multiples of this, so that a few compiled matmuls serve every batch.
_ROW_STEP = 64
# Scoring an item inside a matmul is about this much cheaper than gathering it.
_GATHER_COST = 24
_SEGMENT_LENGTH = 32
# A row's sum of exp(score) in this range has lost nothing to underflow, and its products cannot overflow.
_UNSHIFTED_SUMS = (2.0**-30, 2.0**60)


def forward(args: LossArgs, outputs: LossOutputs, losses: Tensor) -> None:
    targets, negatives = validate_ids(args)
    outputs.checked_targets.copy_(targets)
    outputs.divisor.fill_((targets >= 0).sum().clamp(min=1) if args.reduction == "mean" else 1)
    for result in (losses, outputs.hidden_grad, outputs.d_scores):
        if result is not None:
            result.zero_()
    if negatives is not None and args.per_row:
        # A negative that is left out reads its row's target, whose score is then masked.
        ids = torch.where(negatives < 0, targets.unsqueeze(1), negatives)
        if outputs.ids is not None:
            outputs.ids[:, 0] = targets
            outputs.ids[:, 1:] = ids
        _score_per_row_negatives(args, outputs, ids, negatives != ids, losses)
        return
    if negatives is not None and outputs.ids is not None:
        # In the kernels' order, since a checkpoint may recompute this on the other backend.
        outputs.ids.copy_(negatives[(negatives < 0).argsort(stable=True)])
    _score_shared_negatives(args, outputs, losses, torch.ones_like(losses))


def compute_negative_grads(args: LossArgs, outputs: LossOutputs, weights: Tensor) -> NegativeGrads:
    if args.reduction == "none":
        # Only now are the rows' weights known, so the rows are scored again.
        item_count, dim = args.table.shape
        count = item_count if outputs.ids is None else len(outputs.ids)
        outputs = outputs._replace(
            d_scores=None,
            hidden_grad=None,
            forward_vector_grads=args.allocate_floats(count, dim) if args.needs_table else None,
            forward_bias_grads=args.allocate_floats(count) if args.needs_bias else None,
        )
        _score_shared_negatives(args, outputs, torch.empty_like(weights), weights)
        weights = weights.new_ones(())
    vectors = outputs.forward_vector_grads
    bias = outputs.forward_bias_grads
    return NegativeGrads(None if vectors is None else vectors * weights, None if bias is None else bias * weights)


def scatter_rows(args: LossArgs, vectors: Tensor, ids: Tensor, factors: Tensor) -> Tensor:
    """[items, dim]: the sum of factors[row, j] * vectors[row] at each ids[row, j], unless ids[row, 0] < 0."""
    return scatter_sorted(vectors, ids, factors, args.table.shape[0])


def scatter_sorted(vectors: Tensor, ids: Tensor, factors: Tensor, item_count: int) -> Tensor:
    """Sort by id and sum each run: deterministic on every device.

    One running sum of a frequent item's terms would lose accuracy, so runs are summed in segments first.
    """
    count = ids.numel()
    if count == 0:
        return factors.new_zeros(item_count, vectors.shape[1])
    # Skipped rows fall into one more bag, which is discarded.
    by_id, order = ids.masked_fill(ids[:, :1] < 0, item_count).int().view(-1).sort(stable=True)
    is_start = by_id.diff(prepend=by_id[:1]) != 0
    is_start[::_SEGMENT_LENGTH] = True
    if by_id.is_cpu:
        starts = is_start.nonzero()[:, 0]
    else:
        # Without a wait for the device. The padding segments are empty.
        size = min(count, item_count + 1 + count // _SEGMENT_LENGTH)
        starts = torch.nonzero_static(is_start, size=size, fill_value=count)[:, 0]
    vectors = vectors.to(factors.dtype).contiguous()
    weights = factors.view(-1)[order]
    segment_sums = F.embedding_bag(order // ids.shape[1], vectors, starts, mode="sum", per_sample_weights=weights)
    segment_ids = by_id[starts.clamp(max=count - 1)]
    offsets = (
        by_id.new_zeros(item_count + 2).index_add_(0, segment_ids + 1, torch.ones_like(segment_ids))[:-1].cumsum(0)
    )
    segments = torch.arange(len(starts), device=starts.device)
    return F.embedding_bag(segments, segment_sums, offsets, mode="sum")[:item_count]


def _split_active_rows(outputs: LossOutputs, bytes_per_row: int, step: int, min_rows: int = 0) -> Iterator[Tensor]:
    is_active = (outputs.checked_targets >= 0).nonzero().squeeze(1)
    budget = _BYTES_PER_CHUNK.get(is_active.device.type, _BYTES_PER_DEVICE_CHUNK)
    size = max(1, max(min_rows, budget // max(bytes_per_row, 1)) // step) * step
    return (is_active[start : start + size] for start in range(0, len(is_active), size))


class _RowStats(NamedTuple):
    shift: Tensor
    row_sum: Tensor  # of exp(score - shift), or of softplus(score)


def _reduce_scores(scores: Tensor, softmax: bool, *, shifted: bool = True) -> _RowStats:
    """The scores are overwritten with their gradients, up to the row's negative_scale."""
    dtype = get_accumulator_dtype(scores.dtype)
    if not softmax or scores.shape[1] == 0:
        row_sum = _sum_softplus(scores.to(dtype))
        scores.sigmoid_()
        return _RowStats(torch.zeros_like(row_sum), row_sum)
    if shifted:
        shift = scores.amax(1).nan_to_num_(nan=torch.nan, neginf=0)
        scores.sub_(shift.unsqueeze(1))
    # exp2 is much faster, but its argument must not be rounded to half precision.
    _ = scores.mul_(LOG2_E).exp2_() if scores.dtype == dtype else scores.exp_()
    row_sum = scores.sum(1).to(dtype)
    return _RowStats(shift.to(dtype) if shifted else torch.zeros_like(row_sum), row_sum)


def _needs_shift(row_sum: Tensor) -> bool:
    return not torch.equal(row_sum, row_sum.clamp(*_UNSHIFTED_SUMS))


@cache
def _build_exclusion_table(dtype: torch.dtype, device: torch.device) -> Tensor:
    """[2**16, 16]: -inf at each number's set bits."""
    numbers, indices = (torch.arange(count, dtype=torch.int32, device=device) for count in (2**16, 16))
    return torch.where(numbers.unsqueeze(1) >> indices & 1 == 1, -torch.inf, 0).to(dtype)


def _compute_exclusion_bias(words: Tensor, dtype: torch.dtype) -> Tensor:
    """[rows, 32 * words]"""
    halves = words.contiguous().view(torch.int16).view(-1).int() & 0xFFFF
    return _build_exclusion_table(dtype, words.device).index_select(0, halves).view(len(words), -1)


def _compute_softplus(x: Tensor) -> Tensor:
    return F.softplus(x, threshold=40)


def _sum_softplus(x: Tensor) -> Tensor:
    """Row sums. A CPU takes 10 ns for a log1p, so 16 terms share one: log1p(a) + log1p(b) = log1p(a + b + ab)."""
    if not x.is_cpu or x.shape[1] < 32:
        return _compute_softplus(x).sum(1)
    tails = x.abs().mul_(-LOG2_E).exp2_()
    padding = -x.shape[1] % 16
    tails = F.pad(tails, (0, padding)) if padding else tails
    for _ in range(4):
        a, b = tails.chunk(2, 1)
        tails = (a + b).addcmul_(a, b)
    return x.clamp(min=0).sum(1) + tails.log1p_().sum(1)


def _scale_scores_(args: LossArgs, scores: Tensor) -> Tensor:
    return scores if args.score_scale is None else scores.mul_(args.score_scale)


def _finish_rows(
    args: LossArgs,
    outputs: LossOutputs,
    losses: Tensor,
    rows: Tensor,
    hidden: Tensor,
    row_stats: _RowStats,
    acc: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """As the kernels' `finish_rows`. Returns the negative_scale and d_target of `rows`, whose states are `hidden`."""
    shift, row_sum = row_stats
    targets = outputs.checked_targets.index_select(0, rows)
    vectors = args.table.index_select(0, targets).to(row_sum.dtype)
    score = _scale_scores_(args, (hidden * vectors).sum(1))
    if args.bias is not None:
        score += args.bias.index_select(0, targets)
    if args.softmax:
        margin = shift - score + row_sum.log()
        loss = _compute_softplus(margin)
        d_target = -margin.sigmoid()
        negative_scale = -d_target / row_sum.clamp(min=_UNSHIFTED_SUMS[0])
    else:
        loss = args.positive_weight * _compute_softplus(-score) + row_sum
        negative_scale = torch.ones_like(row_sum)
        d_target = -args.positive_weight * (-score).sigmoid()
    negative_scale = negative_scale / outputs.divisor
    d_target = d_target / outputs.divisor
    losses.index_copy_(0, rows, loss / outputs.divisor)
    if outputs.hidden_grad is not None and acc is not None:
        vectors.mul_(d_target.unsqueeze(1)).addcmul_(acc, negative_scale.unsqueeze(1))
        outputs.hidden_grad.index_copy_(0, rows, vectors)
    return negative_scale, d_target


def _gather_shared_negatives(args: LossArgs, ids: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The vectors and the bias of `ids`, or of the whole table. The id -1 gets zeros and a bias of -inf."""
    vectors = args.table
    bias = args.bias
    if ids is not None:
        vectors = F.embedding(ids.clamp(min=0), vectors)
        bias = None if bias is None else bias[ids]
        is_padding = ids < 0
        if is_padding.any():
            vectors.masked_fill_(is_padding.unsqueeze(1), 0)
            bias = torch.where(is_padding, -torch.inf, 0.0 if bias is None else bias)
    return vectors.to(dtype).contiguous(), None if bias is None else bias.to(dtype)


def _score_shared_negatives(args: LossArgs, outputs: LossOutputs, losses: Tensor, weights: Tensor) -> None:
    # Processors are slow at float16, and its scores could overflow.
    dtype = torch.float32 if args.dtype == torch.float16 else args.dtype
    ids = outputs.ids
    vectors, bias = _gather_shared_negatives(args, ids, dtype)
    vector_grads: Tensor | None = None  # in the layout of the matmul's result, which may be transposed
    bias_grads = None if outputs.forward_bias_grads is None else outputs.forward_bias_grads.zero_()
    indices = torch.arange(len(losses), device=losses.device)

    def compute_chunk_scores(rows: Tensor, hidden: Tensor, targets: Tensor) -> Tensor:
        padded = matmul_rows(pad_rows(hidden.to(dtype), _ROW_STEP), vectors)
        scores = _scale_scores_(args, padded[: len(rows)])
        if bias is not None:
            scores += bias
        if args.exclude_bits is not None:
            scores += _compute_exclusion_bias(args.exclude_bits.index_select(0, rows), dtype)[:, : len(vectors)]
        if ids is None:
            # Not a scatter, for which a CPU converts all of a bfloat16 matrix.
            scores[indices[: len(rows)], targets] = -torch.inf
        elif args.softmax:
            scores.masked_fill_(ids == targets.unsqueeze(1), -torch.inf)
        return padded

    # The maxima cost a CPU two passes, and are seldom needed. Another device would have to wait to find out.
    shifted = not (args.softmax and vectors.is_cpu)
    # Each chunk adds to all the vectors' gradients, which is cheap only if its scores take as much memory as those.
    min_rows = vectors.shape[1] * losses.itemsize // dtype.itemsize
    for rows in _split_active_rows(outputs, len(vectors) * dtype.itemsize, _ROW_STEP, min_rows):
        hidden = args.hidden.index_select(0, rows)
        targets = outputs.checked_targets.index_select(0, rows)
        padded = compute_chunk_scores(rows, hidden, targets)
        row_stats = _reduce_scores(padded[: len(rows)], args.softmax, shifted=shifted)
        if not shifted and _needs_shift(row_stats.row_sum):
            shifted = True
            padded = compute_chunk_scores(rows, hidden, targets)
            row_stats = _reduce_scores(padded[: len(rows)], args.softmax)
        acc = None if outputs.hidden_grad is None else matmul_rows(padded, vectors.T)[: len(rows)]
        negative_scale, d_target = _finish_rows(args, outputs, losses, rows, hidden, row_stats, acc)
        if outputs.d_scores is not None:
            outputs.d_scores[rows] = d_target.unsqueeze(1)
        if ids is None:
            padded[indices[: len(rows)], targets] = -row_stats.row_sum.to(dtype)  # which the scale turns into d_target
        factors = (negative_scale * weights[rows]).unsqueeze(1)
        if outputs.forward_vector_grads is not None:
            part = matmul_columns(padded, pad_rows((hidden * factors).to(dtype), _ROW_STEP))
            vector_grads = part.to(losses.dtype) if vector_grads is None else vector_grads.add_(part)
        if bias_grads is not None:
            # In runs of rows: one long sum of terms that mostly cancel loses accuracy.
            runs = pad_rows(factors.to(dtype), _ROW_STEP).view(-1, 1, _ROW_STEP)
            bias_grads += runs.bmm(padded.unflatten(0, (-1, _ROW_STEP))).sum((0, 1), dtype=bias_grads.dtype)
        del padded  # the next chunk then gets the same memory, which is in cache
    if outputs.forward_vector_grads is not None:
        outputs.forward_vector_grads[:] = 0 if vector_grads is None else vector_grads


def _score_per_row_negatives(
    args: LossArgs, outputs: LossOutputs, all_negatives: Tensor, is_padding: Tensor, losses: Tensor
) -> None:
    item_count, dim = args.table.shape
    k = all_negatives.shape[1]
    masks_padding = not args.softmax and bool(is_padding.any())
    dense = item_count <= k * _GATHER_COST
    table = args.table.to(losses.dtype) if dense else args.table
    floats, step = (item_count + k, _ROW_STEP) if dense else ((k + 1) * dim, 1)
    for rows in _split_active_rows(outputs, floats * losses.itemsize, step):
        hidden = args.hidden.index_select(0, rows).to(losses.dtype)
        negatives = all_negatives.index_select(0, rows)
        if dense:
            scores = matmul_rows(pad_rows(hidden, _ROW_STEP), table).gather(1, negatives)
        else:
            vectors = F.embedding(negatives, table).to(losses.dtype)
            scores = torch.bmm(hidden.unsqueeze(1), vectors.mT).squeeze(1)
        _scale_scores_(args, scores)
        if masks_padding:
            scores.masked_fill_(is_padding[rows], -torch.inf)
        if args.bias is not None:
            scores += args.bias[negatives]
        if args.softmax:
            scores.masked_fill_(negatives == outputs.checked_targets[rows].unsqueeze(1), -torch.inf)
        row_stats = _reduce_scores(scores, args.softmax)
        acc = None
        if outputs.hidden_grad is not None and dense:
            acc = F.embedding_bag(negatives, table.contiguous(), mode="sum", per_sample_weights=scores)
        elif outputs.hidden_grad is not None:
            # A batched matmul with one term is slow.
            acc = scores * vectors.squeeze(1) if k == 1 else torch.bmm(scores.unsqueeze(1), vectors).squeeze(1)
        negative_scale, d_target = _finish_rows(args, outputs, losses, rows, hidden, row_stats, acc)
        if outputs.d_scores is not None:
            outputs.d_scores[rows] = torch.cat([d_target.unsqueeze(1), scores.mul_(negative_scale.unsqueeze(1))], 1)
