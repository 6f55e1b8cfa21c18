"""Batches sequences of similar length for the PyTorch backend, and splits their scores into blocks.

Tokens are gathered once into one matrix, whose rows are ordered by group, sequence, head and position. A position past
the end of a sequence is padding, and holds a copy of that sequence's last token.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from operator import neg
from typing import NamedTuple

import torch
from torch import Tensor

from ..common.arithmetic import CPU_HAS_BFLOAT16, get_accumulator_dtype
from ..common.tiles import cdiv
from .args import AttentionArgs, get_sizes

# Measured in scores: the block size that fits the cache, the overhead of a group, and the cost of gathering a token.
_BLOCK = {"cpu": 2**20}
_GROUP_COST = {"cpu": 2**16}
_TOKEN_COST = 64
_DEVICE_BLOCK = 2**24
_DEVICE_GROUP_COST = 2**22
# A block of queries grows until it has this many scores, keyed by whether its matmuls are bfloat16.
_MIN_SCORES = {False: 2**17, True: 2**19}
# With fewer keys per query, bfloat16 matmuls save less than rounding their shapes up costs.
_MIN_KEYS_FOR_BFLOAT16 = 32


class RowSpan(NamedTuple):
    """The rows of the gathered matrix that hold one group's queries or keys."""

    first_row: int
    batch: int  # sequences x heads
    width: int
    min_length: int

    def view_rows(self, rows: Tensor) -> Tensor:
        """[sequences x heads, width, ...]"""
        return rows.narrow(0, self.first_row, self.batch * self.width).view(self.batch, self.width, *rows.shape[1:])


class RowLayout:
    """The gathered matrix of all queries or all keys. `sequence_groups` lists each group's sequence indices."""

    def __init__(
        self, lengths: Sequence[int], sequence_groups: list[list[int]], shape: "_ShapePolicy", token_count: int
    ) -> None:
        self.heads = shape.heads
        self.token_count = token_count
        self.sequence_groups = sequence_groups
        self.spans = list[RowSpan]()
        first_row = 0
        for group in sequence_groups:
            sizes = [lengths[sequence] for sequence in group]
            span = RowSpan(first_row, len(group) * self.heads, shape.round_width(max(sizes)), min(sizes))
            self.spans.append(span)
            first_row += span.batch * span.width
        starts = [0, *accumulate(lengths)]
        runs = [
            (starts[sequence], lengths[sequence], span.width)
            for span, group in zip(self.spans, sequence_groups, strict=True)
            for sequence in group
        ]
        start, length, width = torch.tensor(runs, device=shape.device).repeat_interleave(self.heads, 0).unbind(1)
        run = torch.repeat_interleave(width, output_size=first_row)
        indices = torch.arange(first_row, device=shape.device) - (width.cumsum(0) - width).index_select(0, run)
        self.lengths = length.index_select(0, run)  # [rows], as are the next three
        self.padding = indices >= self.lengths
        self.head = run % self.heads
        self.token_indices = start.index_select(0, run) + torch.minimum(indices, self.lengths - 1)

    @cached_property
    def padding_rows(self) -> Tensor:
        return self.padding.nonzero().squeeze(1)

    @cached_property
    def seed_rows(self) -> Tensor:
        """Each row's index in the flat [heads, tokens] dropout seeds."""
        return self.head * self.token_count + self.token_indices

    @cached_property
    def unpadded_mapping(self) -> "RowMapping":
        return self.build_mapping(self.token_indices)

    def build_mapping(self, tokens: Tensor) -> "RowMapping":
        gather_indices = tokens * self.heads + self.head
        count = self.token_count * self.heads
        scatter_indices = gather_indices.new_full((count + 1,), len(gather_indices))
        scatter_indices[gather_indices.masked_fill(self.padding, count)] = torch.arange(
            len(gather_indices), device=gather_indices.device
        )
        return RowMapping(tokens, gather_indices, scatter_indices[:-1])


class RowMapping(NamedTuple):
    """Indices between the rows of a `RowLayout` and those of a [tokens x heads, ...] matrix."""

    tokens: Tensor  # [rows]
    gather_indices: Tensor  # [rows]
    scatter_indices: Tensor  # [tokens x heads]. Padding maps to an extra row of zeros at the end
    is_row_major: bool = False  # the rows are all of a [batch, heads, length, ...] tensor, in order


class _ShapePolicy(NamedTuple):
    heads: int
    device: torch.device
    rounds_shapes: bool  # oneDNN caches 0.5 MB of code per matmul shape, so there must be few shapes
    skips_masked_keys: bool  # computing masked scores costs more than the extra calls of smaller blocks

    def get_query_block_size(self, width: int, batch: int | None = None) -> int:
        """Small blocks skip more of a mask. Large ones make fewer calls, and add to the keys' gradients less often."""
        size = (64 if width <= 1024 else 128) if self.skips_masked_keys else 256
        while batch and size < 256 and batch * size * width < _MIN_SCORES[self.rounds_shapes]:
            size *= 2
        return min(width, size)

    def round_width(self, length: int) -> int:
        step = (16 if length <= 64 else max(32, 2 ** (length.bit_length() - 3))) if self.rounds_shapes else 1
        # A CPU's softmax is nine times slower on rows that do not fill a vector.
        return max(-(-length // step) * step, 16 * (self.device.type == "cpu" and length > 4))

    def round_batch_size(self, sequences: int) -> int:
        low_bits = max(0, sequences.bit_length() - 2) * self.rounds_shapes
        return sequences >> low_bits << low_bits


def _group_by_length(sizes: list[int], query_width: int | None, shape: _ShapePolicy) -> Iterator[slice]:
    """Split descending `sizes`. Shorter sequences join a group while their padding costs less than a new group."""
    budget = _BLOCK.get(shape.device.type, _DEVICE_BLOCK)
    group_cost = _GROUP_COST.get(shape.device.type, _DEVICE_GROUP_COST)
    first = 0

    def estimate_cost(size: int) -> int:
        return shape.heads * shape.round_width(size) * ((query_width or size) + _TOKEN_COST)

    while first < len(sizes):
        width = shape.round_width(sizes[first])
        end = first
        while end < len(sizes):
            similar_end = bisect_left(sizes, -(sizes[end] * 3 // 4), key=neg)
            if (similar_end - end) * (estimate_cost(sizes[first]) - estimate_cost(sizes[end])) > group_cost:
                break
            end = similar_end
        max_sequences = max(1, budget // (shape.heads * width * shape.get_query_block_size(query_width or width)))
        stop = first + shape.round_batch_size(min(end - first, max_sequences))
        yield slice(first, stop)
        first = stop


# All layers of a training step, forward and backward, have the same lengths.
@lru_cache(maxsize=4)
def _build_row_layouts(
    queries: tuple[int, ...], keys: tuple[int, ...] | None, token_counts: tuple[int, int], shape: _ShapePolicy
) -> tuple[RowLayout, RowLayout] | None:
    sizes = keys or queries
    order = sorted(
        (index for index, size in enumerate(sizes) if size and queries[index]), key=lambda index: -sizes[index]
    )
    sequence_groups = [
        order[group]
        for group in _group_by_length([sizes[index] for index in order], max(queries) if keys else None, shape)
    ]
    if not sequence_groups:
        return None
    layout = RowLayout(queries, sequence_groups, shape, token_counts[0])
    return layout, layout if keys is None else RowLayout(keys, sequence_groups, shape, token_counts[1])


def _get_lengths(tensor: Tensor, offsets: Tensor | None, padding: Tensor | None) -> tuple[int, ...]:
    batch, length, _, _ = get_sizes(tensor)
    if offsets is not None:
        return tuple(offsets.diff().tolist())
    return (length,) * batch if padding is None else tuple((length - padding.sum(1)).tolist())


def _build_mapping(layout: RowLayout, padding: Tensor | None) -> RowMapping:
    return (
        layout.unpadded_mapping
        if padding is None
        else layout.build_mapping((~padding).flatten().nonzero().squeeze(1)[layout.token_indices])
    )


class GroupPlan(NamedTuple):
    dtype: torch.dtype  # of the weights and their matmuls. Scores are always in full precision
    queries: RowLayout
    keys: RowLayout
    query_mapping: RowMapping
    key_mapping: RowMapping
    shape: _ShapePolicy

    @classmethod
    def from_args(cls, args: AttentionArgs) -> "GroupPlan | None":
        """None if no query has a key."""
        queries = _get_lengths(args.q, args.offsets, args.query_padding)
        keys = None if args.shared_layout else _get_lengths(args.k, args.key_offsets, args.key_padding)
        use_bfloat16 = CPU_HAS_BFLOAT16 and args.q.is_cpu and args.q.dtype == torch.bfloat16
        use_bfloat16 = use_bfloat16 and keys is None and not (args.biased or args.masked or args.silu)
        use_bfloat16 = use_bfloat16 and sum(size * size for size in queries) >= _MIN_KEYS_FOR_BFLOAT16 * sum(queries)
        (batch, length, heads, _) = get_sizes(args.q)
        key_length = get_sizes(args.k)[1]
        has_masked_keys = args.causal or args.window is not None or args.mask is not None
        shape = _ShapePolicy(heads, args.q.device, use_bfloat16, args.q.is_cpu and has_masked_keys)
        layouts = _build_row_layouts(queries, keys, (batch * length, batch * key_length), shape)
        if layouts is None:
            return None
        mapping = _build_mapping(layouts[0], args.query_padding)
        key_mapping = mapping if keys is None else _build_mapping(layouts[1], args.key_padding)
        if args.offsets is None and args.query_padding is None and args.key_padding is None:
            mapping = mapping._replace(is_row_major=layouts[0].spans[0].width == length)
            key_mapping = key_mapping._replace(is_row_major=layouts[1].spans[0].width == key_length)
        return cls(
            args.q.dtype if use_bfloat16 else get_accumulator_dtype(args.q.dtype), *layouts, mapping, key_mapping, shape
        )


class ScoreBlock(NamedTuple):
    """A range of a group's queries, and the range of keys that they attend to."""

    queries: slice
    keys: slice


class SequenceGroup:
    def __init__(
        self, args: AttentionArgs, plan: GroupPlan, queries: RowSpan, keys: RowSpan, sequences: list[int]
    ) -> None:
        self.args = args
        self.plan = plan
        self.queries = queries
        self.keys = keys
        # Per sequence, the number of keys before the key that its first query is aligned with.
        self.key_leads = None
        self.min_key_lead = 0
        self.max_key_lead = 0
        if not args.shared_layout:
            key_leads = self.view_by_sequence(keys, plan.keys.lengths)[..., :1]
            self.key_leads = (key_leads - self.view_by_sequence(queries, plan.queries.lengths)[..., :1]).unsqueeze(3)
            self.min_key_lead, self.max_key_lead = map(int, self.key_leads.aminmax())
        # Per sequence, the number of keys before its first candidate.
        self.history_lengths = None
        self.min_history_length = keys.width
        if args.candidate_counts is not None:
            key_lengths = self.view_by_sequence(keys, plan.keys.lengths)[..., :1, None]
            self.history_lengths = (key_lengths - args.candidate_counts[sequences].view(-1, 1, 1, 1)).clamp_(min=0)
            self.min_history_length = int(self.history_lengths.min())

    def view_by_sequence(self, span: RowSpan, values: Tensor) -> Tensor:
        """A [sequences, 1, width] view of per-row `values` that are equal for all heads."""
        return span.view_rows(values)[:: self.plan.queries.heads].unsqueeze(1)

    def slice_dense(self, tensor: Tensor, block: ScoreBlock) -> Tensor:
        """The block's part of a tensor that broadcasts to the scores. Full rows only: their groups are consecutive."""
        heads = self.plan.queries.heads
        first = self.queries.first_row // (heads * self.queries.width)
        indices = (slice(first, first + self.queries.batch // heads), slice(None), block.queries, block.keys)
        return tensor[
            tuple(index if size > 1 else slice(None) for index, size in zip(indices, tensor.shape, strict=True))
        ]

    def iter_blocks(self, key_ranges: tuple[list[int], list[int]] | None) -> Iterator[ScoreBlock]:
        """key_ranges: the result of `compute_key_ranges`, if there is a mask."""
        window = self.args.window
        size = self.plan.shape.get_query_block_size(self.queries.width, self.queries.batch)
        if key_ranges is not None:
            # Equal blocks, since a short last one has inefficient matmuls.
            size = cdiv(self.queries.width, cdiv(self.queries.width, size))
        for start in range(0, self.queries.width, size):
            stop = min(start + size, self.queries.width)
            lookahead = 1 if self.args.causal else window
            first = (
                0 if window is None else max(0, min(start + self.min_key_lead, self.min_history_length) - window + 1)
            )
            end = self.keys.width
            if lookahead is not None:
                # At least one key, even if all these queries precede their sequence's first key.
                end = min(end, max(1, stop - 1 + self.max_key_lead + lookahead))
            if key_ranges is not None:
                first = max(first, min(key_ranges[0][start:stop]))
                end = min(end, max(1, *key_ranges[1][start:stop]))
            yield ScoreBlock(slice(start, stop), slice(min(first, end - 1), end))

    def compute_distances(self, block: ScoreBlock) -> Tensor:
        """[sequences or 1, 1, queries, keys]: the query's position minus the key's, in real tokens.

        Every candidate is at the position that follows the history. Two different candidates get -1, which is masked.
        """
        queries, keys = (torch.arange(span.start, span.stop, device=self.args.q.device) for span in block)
        key_leads = (
            self.min_key_lead if self.key_leads is None or self.min_key_lead == self.max_key_lead else self.key_leads
        )
        queries = queries.view(1, 1, -1, 1) + key_leads
        if self.history_lengths is None:
            return queries - keys
        distances = queries.minimum(self.history_lengths) - keys.minimum(self.history_lengths)
        return distances.masked_fill_((keys >= self.history_lengths) & (keys != queries), -1)


def iter_groups(args: AttentionArgs, plan: GroupPlan) -> Iterator[SequenceGroup]:
    for queries, keys, sequences in zip(plan.queries.spans, plan.keys.spans, plan.keys.sequence_groups, strict=True):
        yield SequenceGroup(args, plan, queries, keys, sequences)
