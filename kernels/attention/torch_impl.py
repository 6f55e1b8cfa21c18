"""Attention in PyTorch: sequences of similar length are batched, and their queries are processed in blocks."""

from collections.abc import Iterator
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.arithmetic import add_by_index_, get_accumulator_dtype, matmul_batched
from ..common.dropout import compute_keep_mask
from ..common.validation import offsets_are_valid, require_offsets
from .args import (
    AttentionArgs,
    AttentionGrads,
    AttentionOutputs,
    require_candidate_counts,
    require_key_offsets,
    view_by_token,
)
from .bias import compute_gap_buckets, get_bucket_starts
from .groups import GroupPlan, RowMapping, ScoreBlock, SequenceGroup, iter_groups
from .masks import compute_key_ranges, convert_mask_to_padding, to_additive_mask

_BIASES = ("dense_bias", "by_distance", "by_gap")
# A sum of no more terms than this may be rounded to bfloat16 after each.
_MAX_ROUNDED_TERMS = 8


@lru_cache(maxsize=256)
def _make_causal_mask(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((size, size), -torch.inf, dtype=dtype, device=device).triu_(1)


def _slice_tokens(tensor: Tensor, indices: slice) -> Tensor:
    return tensor if indices.stop - indices.start == tensor.shape[1] else tensor[:, indices]


def _slice_operand(tensor: Tensor, indices: slice) -> Tensor:
    """oneDNN would copy a slice itself, and after a transpose, which is far slower."""
    return (
        _slice_tokens(tensor, indices).contiguous()
        if tensor.dtype == torch.bfloat16
        else _slice_tokens(tensor, indices)
    )


class _Scorer:
    """Holds the gathered queries, keys and values, and computes the scores and weights of a block."""

    def __init__(self, args: AttentionArgs, plan: GroupPlan) -> None:
        self.args = args
        self.plan = plan
        self.heads = args.q.shape[1]
        self.q = self.gather(args.q, plan.query_mapping)
        self.score_dtype = get_accumulator_dtype(plan.dtype)
        self.k = self.gather(args.k, plan.key_mapping)
        self.v = self.gather(args.v, plan.key_mapping)
        # With full rows, a dense bias is sliced like the masks, which is much faster than indexing it.
        self.slices_bias = args.dense_bias is not None and args.query_padding is None and args.key_padding is None
        masks = [to_additive_mask(mask) for mask in (args.mask, args.key_mask) if mask is not None]
        self.key_ranges = compute_key_ranges(args, masks[0]) if masks else None
        self.dense_terms = [self._pad_dense(term) for term in masks]
        if self.slices_bias and args.dense_bias is not None:
            self.dense_terms.append(self._pad_dense(args.dense_bias))
        # Otherwise the mask is a triangle or the padding keys, and is added.
        self.needs_general_mask = args.window is not None or args.biased or args.candidate_counts is not None
        self.needs_general_mask |= args.causal and not args.shared_layout
        if not (self.needs_general_mask or args.causal):
            self.key_mask = self.q.new_zeros(len(self.k), dtype=self.score_dtype)
            self.key_mask.masked_fill_(plan.keys.padding, -torch.inf)
        if args.dropout_seeds is not None:
            key_seeds = args.dropout_seeds[plan.queries.token_count * self.heads :]
            self.dropout_seeds = (
                args.dropout_seeds.index_select(0, plan.queries.seed_rows),
                key_seeds.index_select(0, plan.keys.seed_rows),
            )

    def _pad_dense(self, tensor: Tensor) -> Tensor:
        """Extend the query and key axes to the width of the groups, which is rounded up for short rows."""
        widths = (self.plan.queries.spans[0].width, self.plan.keys.spans[0].width)
        rows, columns = (width - size if size > 1 else 0 for width, size in zip(widths, tensor.shape[2:], strict=True))
        return F.pad(tensor, (0, columns, 0, rows)) if rows or columns else tensor

    def gather(self, tensor: Tensor, mapping: RowMapping) -> Tensor:
        """Gather the rows of `tensor`, repeating each key head for the query heads that share it."""
        if mapping.is_row_major and tensor.shape[1] == self.heads:
            return tensor.contiguous().view(-1, tensor.shape[-1]).to(self.plan.dtype)
        tokens = view_by_token(tensor)
        if tensor.shape[1] < self.heads:
            tokens = tokens.unsqueeze(3).expand(-1, -1, -1, self.heads // tensor.shape[1], -1)
        return tokens.reshape(-1, tensor.shape[-1]).index_select(0, mapping.gather_indices).to(self.plan.dtype)

    def compute_scores(
        self, group: SequenceGroup, block: ScoreBlock, q: Tensor, k: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """[sequences x heads, queries, keys], and the indices that were read from each flattened bias."""
        scores = matmul_batched(q, k.mT, self.args.scale)
        for term in self.dense_terms:
            scores.unflatten(0, (-1, self.heads)).add_(group.slice_dense(term, block))
        if self.needs_general_mask:
            by_head = scores.unflatten(0, (-1, self.heads))
            indices = dict(self._compute_bias_indices(group, block))
            for name, index in indices.items():
                by_head.add_(getattr(self.args, name).reshape(-1).take(index))
            self._fill_masked(by_head, group, block)
            return scores, indices
        if self.args.causal:
            # The block's last keys are at the positions of its queries, unless a mask has narrowed its keys.
            first = max(block.queries.start, block.keys.start)
            if first < block.keys.stop:
                triangle = _make_causal_mask(q.shape[1], q.dtype, q.device)
                if block.keys.stop - first < q.shape[1]:
                    triangle = triangle[:, first - block.queries.start : block.keys.stop - block.queries.start]
                (scores if first == block.keys.start else scores[..., first - block.keys.start :]).add_(triangle)
        elif group.keys.min_length < block.keys.stop:
            # Whole vectors are added far faster than a remainder.
            first = max(block.keys.start, block.keys.stop + (group.keys.min_length - block.keys.stop) // 64 * 64)
            key_mask = group.keys.view_rows(self.key_mask)[:, None, first : block.keys.stop]
            scores[..., first - block.keys.start :].add_(key_mask)
        return scores, {}

    def compute_weights(self, scores: Tensor) -> Tensor:
        """A block has all the keys of its queries, so the softmax needs no running statistics."""
        if self.args.silu:
            return F.silu(scores.clamp_(min=torch.finfo(scores.dtype).min))  # silu(-inf) is NaN
        if not (self.needs_general_mask or self.dense_terms):
            return torch.softmax(scores, 2, out=scores).to(self.plan.dtype)
        # A fully masked row would give NaN. Unmask its first key for the softmax, then zero that weight.
        fully_masked = scores.amax(2, keepdim=True) == -torch.inf
        first = scores[..., :1]
        first.masked_fill_(fully_masked, 0)
        torch.softmax(scores, 2, out=scores)
        first.masked_fill_(fully_masked, 0)
        return scores.to(self.plan.dtype)

    def _fill_masked(self, scores: Tensor, group: SequenceGroup, block: ScoreBlock) -> None:
        """Overwrite masked scores with -inf. Adding -inf would keep a NaN that the bias holds there."""
        args = self.args
        plan = self.plan
        if args.causal or args.window is not None:
            distances = group.compute_distances(block)
            masked = distances < 0 if args.causal else distances <= -(args.window or 0)
            scores.masked_fill_(masked if args.window is None else masked | (distances >= args.window), -torch.inf)
        if not args.causal and group.keys.min_length < block.keys.stop:
            scores.masked_fill_(
                group.view_by_sequence(group.keys, plan.keys.padding)[:, :, None, block.keys], -torch.inf
            )
        if args.dense_bias is not None and group.queries.min_length < block.queries.stop:
            padding = group.view_by_sequence(group.queries, plan.queries.padding)
            scores.masked_fill_(padding[..., block.queries, None], -torch.inf)

    def _compute_bias_indices(self, group: SequenceGroup, block: ScoreBlock) -> Iterator[tuple[str, Tensor]]:
        args = self.args
        if not args.biased:
            return
        queries = group.view_by_sequence(group.queries, self.plan.query_mapping.tokens)[..., block.queries, None]
        keys = group.view_by_sequence(group.keys, self.plan.key_mapping.tokens)[:, :, None, block.keys]
        heads = torch.arange(self.heads, device=keys.device).view(-1, 1, 1)

        def index_table(table: Tensor, entries: Tensor) -> Tensor:
            return entries if len(table) == 1 else entries + heads * table.shape[1]

        if args.dense_bias is not None and not self.slices_bias:
            indices = (queries // args.q.shape[2], heads, queries % args.q.shape[2], keys % args.k.shape[2])
            offset = heads.new_zeros(1, 1, 1, 1)
            for size, index in zip(args.dense_bias.shape, indices, strict=True):
                offset = offset if size == 1 else offset * size + index
            yield "dense_bias", offset
        if args.by_distance is not None:
            radius = args.by_distance.shape[1] // 2
            yield (
                "by_distance",
                index_table(args.by_distance, group.compute_distances(block).clamp_(-radius, radius).add_(radius)),
            )
        if args.by_gap is not None and args.query_times is not None and args.key_times is not None:
            gaps = args.query_times.take(queries) - args.key_times.take(keys)
            buckets = compute_gap_buckets(gaps, args.by_gap.shape[1], get_bucket_starts(gaps.device))
            yield "by_gap", index_table(args.by_gap, buckets)

    def compute_dropout_mask(self, group: SequenceGroup, block: ScoreBlock) -> Tensor | None:
        if self.args.dropout_seeds is None:
            return None
        queries = group.queries.view_rows(self.dropout_seeds[0])
        keys = group.keys.view_rows(self.dropout_seeds[1])
        return compute_keep_mask(
            _slice_tokens(queries, block.queries), _slice_tokens(keys, block.keys), self.args.dropout_p, self.plan.dtype
        )


def _allocate_with_zero_row(like: Tensor, dim: int) -> Tensor:
    """An uninitialised matrix with the rows of `like` and `dim` columns, plus a row of zeros that padding maps to."""
    rows = like.new_empty(len(like) + 1, dim)
    rows[-1] = 0
    return rows


def _scatter_output(rows: Tensor, mapping: RowMapping, out: Tensor) -> None:
    """Write gathered `rows` back to `out`, summing the copies of a key head."""
    tokens = view_by_token(out)
    dim = out.shape[-1]
    if len(mapping.scatter_indices) * dim > out.numel():
        tokens.copy_(rows.index_select(0, mapping.scatter_indices).view(*tokens.shape[:3], -1, dim).sum(3))
    elif mapping.is_row_major:
        out.copy_(rows[:-1].view(out.shape))
    elif tokens.is_contiguous():
        torch.index_select(rows.to(out.dtype), 0, mapping.scatter_indices, out=tokens.view(-1, dim))
    else:
        tokens.copy_(rows.index_select(0, mapping.scatter_indices).view(tokens.shape))


class _KeyGradAccumulator:
    """Accumulates the gradient of a group's keys or values into `out`, over `blocks` in their order."""

    def __init__(self, out: Tensor, blocks: list[ScoreBlock]) -> None:
        self.out = out
        self.first = blocks[0]
        self.last = blocks[-1]
        self.sums = (
            out if len(blocks) <= _MAX_ROUNDED_TERMS else torch.empty_like(out, dtype=get_accumulator_dtype(out.dtype))
        )

    def add(self, block: ScoreBlock, factors: Tensor, rows: Tensor, scale: float = 1.0) -> None:
        sums = _slice_tokens(self.sums, block.keys)
        if block is self.first and sums is self.out:
            matmul_batched(factors.mT, rows, scale, out=sums)
            return
        if block is self.first:
            self.sums.zero_()
        sums.add_(matmul_batched(factors.mT, rows), alpha=scale)
        if block is self.last and self.sums is not self.out:
            self.out.copy_(self.sums)


def forward(args: AttentionArgs, outputs: AttentionOutputs) -> None:
    out = outputs.out
    offsets = args.offsets
    if offsets is not None:
        require_offsets(offsets_are_valid(offsets, len(out)), len(out))
        if args.key_offsets is not None:
            require_key_offsets(offsets_are_valid(args.key_offsets, len(args.k)), len(args.k))
        if args.candidate_counts is not None:
            require_candidate_counts((args.candidate_counts >= 0) & (args.candidate_counts <= offsets.diff()))
    plan = None
    if out.numel() and args.k.numel():
        args = convert_mask_to_padding(args)
        plan = GroupPlan.from_args(args)
    if plan is None:
        out.zero_()
        return
    scorer = _Scorer(args, plan)
    out_rows = _allocate_with_zero_row(scorer.q, out.shape[-1])
    keep_scale = 1 / (1 - args.dropout_p)
    for group in iter_groups(args, plan):
        q = group.queries.view_rows(scorer.q).to(scorer.score_dtype)
        k = group.keys.view_rows(scorer.k).to(scorer.score_dtype)
        v = group.keys.view_rows(scorer.v)
        group_out = group.queries.view_rows(out_rows)
        for block in group.iter_blocks(scorer.key_ranges):
            weights = scorer.compute_weights(
                scorer.compute_scores(group, block, _slice_tokens(q, block.queries), _slice_tokens(k, block.keys))[0]
            )
            keep = scorer.compute_dropout_mask(group, block)
            if keep is not None:
                weights.mul_(keep)
            matmul_batched(
                weights, _slice_operand(v, block.keys), keep_scale, out=_slice_tokens(group_out, block.queries)
            )
    _scatter_output(out_rows, plan.query_mapping, out)


def backward(args: AttentionArgs, outputs: AttentionOutputs, d_out: Tensor, grads: AttentionGrads) -> None:
    args = convert_mask_to_padding(args)
    plan = GroupPlan.from_args(args)
    if plan is None:
        torch._foreach_zero_([grad for grad in grads if grad is not None])
        return
    scorer = _Scorer(args, plan)
    keep_scale = 1 / (1 - args.dropout_p)
    d_rows = scorer.gather(d_out, plan.query_mapping)
    if not plan.query_mapping.is_row_major:
        d_rows.index_fill_(0, plan.queries.padding_rows, 0)
    dq, dk, dv = (
        None if grad is None else _allocate_with_zero_row(rows, rows.shape[1])
        for grad, rows in zip(grads, (scorer.q, scorer.k, scorer.v), strict=False)
    )
    bias_grads = {
        name: grad.new_zeros(grad.numel(), dtype=scorer.score_dtype)
        for name, grad in zip(_BIASES, grads[3:], strict=True)
        if grad is not None
    }
    for group in iter_groups(args, plan):
        query_rows = [group.queries.view_rows(tensor) for tensor in (scorer.q, d_rows)]
        key_rows = group.keys.view_rows(scorer.k), group.keys.view_rows(scorer.v)
        precise_q = query_rows[0].to(scorer.score_dtype)
        precise_k = key_rows[0].to(scorer.score_dtype)
        blocks = [*group.iter_blocks(scorer.key_ranges)][::-1]
        key_accumulator, value_accumulator = (
            None if tensor is None else _KeyGradAccumulator(group.keys.view_rows(tensor), blocks) for tensor in (dk, dv)
        )
        for block in blocks:
            q, d_block = (_slice_operand(tensor, block.queries) for tensor in query_rows)
            k, v = (_slice_operand(tensor, block.keys) for tensor in key_rows)
            scores, indices = scorer.compute_scores(
                group, block, _slice_tokens(precise_q, block.queries), _slice_tokens(precise_k, block.keys)
            )
            weights = scorer.compute_weights(scores)
            keep = scorer.compute_dropout_mask(group, block)
            if value_accumulator is not None:
                value_accumulator.add(block, weights if keep is None else weights * keep, d_block, keep_scale)
            if dq is None and dk is None and not bias_grads:
                continue
            ds = matmul_batched(d_block, v.mT, keep_scale * args.scale)  # the gradient of q @ k.T
            if keep is not None:
                ds.mul_(keep)
            if args.silu:
                ds = torch.ops.aten.silu_backward(ds, scores)
            else:
                torch.ops.aten._softmax_backward_data(ds, weights, 2, ds.dtype, grad_input=ds)
            if dq is not None:
                matmul_batched(ds, k, out=_slice_tokens(group.queries.view_rows(dq), block.queries))
            if key_accumulator is not None:
                key_accumulator.add(block, ds, q)
            for name, grad in bias_grads.items():
                by_head = ds.unflatten(0, (-1, scorer.heads))
                if name in indices:
                    _add_bias_grad(grad, indices[name], by_head)
                else:
                    _add_sliced_grad(
                        group.slice_dense(grad.view(getattr(args, name).shape), block), by_head, block, args
                    )
    for rows, mapping, out in zip(
        (dq, dk, dv), (plan.query_mapping, plan.key_mapping, plan.key_mapping), grads, strict=False
    ):
        if rows is not None and out is not None:
            _scatter_output(rows, mapping, out)
    for name, grad in bias_grads.items():
        getattr(grads, name).view(-1).copy_(grad.div_(args.scale))


def _add_sliced_grad(grad: Tensor, ds: Tensor, block: ScoreBlock, args: AttentionArgs) -> None:
    real_ds = ds[:, :, : args.q.shape[2] - block.queries.start, : args.k.shape[2] - block.keys.start]
    grad += real_ds.sum_to_size(grad.shape)


def _add_bias_grad(grad: Tensor, indices: Tensor, ds: Tensor) -> None:
    ds = ds.sum_to_size(indices.shape)
    if len(grad) > indices.shape[-1] * 4:
        add_by_index_(grad.unsqueeze(0), indices.reshape(1, -1), ds.reshape(1, -1))
    else:
        # A small table gets so many terms that one running sum of them would lose accuracy.
        indices = indices.flatten(0, 2)
        ds = ds.flatten(0, 2)
        grad += add_by_index_(ds.new_zeros(len(ds), len(grad)), indices, ds).sum(0)
