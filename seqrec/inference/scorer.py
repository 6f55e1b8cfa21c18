"""From histories to scores, in bounded memory. Requests, evaluation and the ONNX export all score here."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..batching.batch import Batch, copy_fields
from ..batching.windows import round_token_count
from ..cooccurrence.features import NEIGHBOUR_EVENT_COUNT, REPEAT_EVENT_COUNT, Cooccurrence, RecentEvents
from ..cooccurrence.tables import MAX_NEIGHBOURS
from ..data.histories import Histories, IndexArray, compute_offsets
from ..data.inputs import NO_EVENT_TYPE, NO_TIME, add_input_fields, set_request_flags
from ..kernels import top_k_items
from ..kernels.common.arithmetic import add_by_index_
from ..models import SequenceModel

# A CPU batch stays in cache. Larger ones fragment glibc's heap by hundreds of megabytes.
_TOKENS_PER_CPU_BATCH = 2**11
_TOKENS_PER_DEVICE_BATCH = 2**18
_MAX_USERS_PER_CHUNK = 2**13
_MAX_ENTRIES_PER_CHUNK = 2**21
_PAIRS_PER_PASS = 2**14
_POPULARITY_TIE_BREAK = 0.01


class Scores(NamedTuple):
    """The scores of some users in factored form: vectors @ table.T + bias, plus the sparse `boost`."""

    vectors: Tensor
    table: Tensor
    bias: Tensor | None
    boost: tuple[Tensor, Tensor] | None = None

    def find_top_k(self, k: int, exclude: Tensor | None, allow: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return top_k_items(self.vectors, self.table, k, bias=self.bias, exclude=exclude, allow=allow, boost=self.boost)

    def to_dense(self) -> Tensor:
        """Return [users, items]."""
        scores = self.vectors @ self.table.T
        scores = scores if self.bias is None else scores + self.bias
        if self.boost is None:
            return scores
        items, amounts = self.boost
        return scores.scatter_add(1, items.clamp(min=0), amounts * (items >= 0))

    def gather_pairs(self, user_indices: IndexArray, item_indices: IndexArray) -> Tensor:
        users, items = (torch.from_numpy(x).to(self.table.device) for x in (user_indices, item_indices))
        chunks = zip(users.split(_PAIRS_PER_PASS), items.split(_PAIRS_PER_PASS), strict=True)
        scores = torch.cat([(self.vectors[rows] * self.table[columns]).sum(1) for rows, columns in chunks])
        if self.bias is not None:
            scores += self.bias[items]
        if self.boost is None or len(users) == 0:
            return scores
        boosted, amounts = self.boost
        stride = len(self.table) + 1
        pair_keys, inverse = (users * stride + items + 1).unique(return_inverse=True)
        boost_keys = (torch.arange(len(boosted), device=users.device).unsqueeze(1) * stride + boosted + 1).flatten()
        indices = torch.searchsorted(pair_keys, boost_keys).clamp(max=len(pair_keys) - 1)
        is_match = pair_keys[indices] == boost_keys
        sums = add_by_index_(
            scores.new_zeros(1, len(pair_keys)), indices[None, is_match], amounts.flatten()[None, is_match]
        )
        return scores + sums[0, inverse]


class Chunk(NamedTuple):
    """Histories of similar length, with the network's inputs on the device. It does not depend on the weights."""

    indices: IndexArray  # among all histories
    histories: Histories
    exclude: Tensor | None  # [histories, n], padded with -1
    windows: list[Tensor]  # the events in the model's context, and each history's start and length in them
    fields: dict[str, Tensor]


class Scorer:
    """Caches the item table, so it must be rebuilt after the weights change.

    Popularity is read at the time in the field `time_field` of a history's last event: the request's, or the event's.
    """

    @torch.no_grad()
    def __init__(
        self, model: SequenceModel, cooccurrence: Cooccurrence | None = None, time_field: str = "next_seconds"
    ) -> None:
        self.time_field = time_field
        self.model = model
        self.cooccurrence = cooccurrence
        self.table = model.table
        self.bias = model.item_bias
        if cooccurrence and cooccurrence.weights:
            self.bias = cooccurrence.bias if self.bias is None else self.bias + cooccurrence.bias
        self.model_fields = model.get_batch_fields(model.settings)
        self.input_fields = self.model_fields | ({"seconds", "kinds", time_field} if cooccurrence else set())

    def prepare_histories(self, histories: Histories) -> Histories:
        """Derive `input_fields`, which the other methods require."""
        return add_input_fields(histories, self.model.settings, self.input_fields)

    def iter_scores(self, histories: Histories, exclude: Histories | None, k: int) -> Iterator[tuple[Chunk, Scores]]:
        for chunk in self.iter_chunks(histories, exclude, k):
            yield chunk, self.compute_scores(self.encode_chunk(chunk), chunk.histories)

    def iter_chunks(self, histories: Histories, exclude: Histories | None, k: int) -> Iterator[Chunk]:
        """Split non-empty `histories` into chunks whose lists of length `k` fit in memory."""
        device = self.table.device
        width = max(k, 4 * NEIGHBOUR_EVENT_COUNT * MAX_NEIGHBOURS) if self.cooccurrence else k
        for indices, padded_exclude in group_by_length(histories.lengths, exclude, width, device):
            group = histories.take(indices)
            context = group.select_fields(self.model_fields).truncate(self.model.context).compact()
            set_request_flags(context.fields, context.starts + context.lengths - 1)
            windows = [torch.from_numpy(array).to(device) for array in context[:3]]
            yield Chunk(indices, group, padded_exclude, windows, copy_fields(device, context))

    def encode_chunk(self, chunk: Chunk) -> Tensor:
        """Return the user vectors, [histories, dim]."""
        events, starts, lengths = chunk.windows
        host_lengths = np.minimum(chunk.histories.lengths, self.model.context)
        offsets = compute_offsets(host_lengths)
        max_tokens = _TOKENS_PER_CPU_BATCH if events.is_cpu else _TOKENS_PER_DEVICE_BATCH
        vectors = []
        start = 0
        while start < len(host_lengths):
            end = max(start + 1, int(np.searchsorted(offsets, offsets[start] + max_tokens, side="right")) - 1)
            tokens = int(offsets[end] - offsets[start])
            tokens = round_token_count(tokens) if tokens > max_tokens // 2 else tokens
            span = slice(start, end)
            longest = int(host_lengths[span].max())
            batch = Batch.gather(events, starts[span], lengths[span], tokens, fields=chunk.fields, longest=longest)
            vectors.append(self.model.user_vectors(batch))
            start = end
        return torch.cat(vectors)

    def to_index_vectors(self, vectors: Tensor) -> Tensor:
        """Return user vectors whose dot products with `get_item_vectors` are the network's scores."""
        return vectors if self.model.item_bias is None else F.pad(vectors, (0, 1), value=1.0)

    def get_item_vectors(self) -> Tensor:
        """Return a copy of the table, with the network's item bias as one more column if it has one."""
        bias = self.model.item_bias
        return self.table.clone() if bias is None else torch.cat([self.table, bias.unsqueeze(1)], 1)

    def compute_scores(self, vectors: Tensor, histories: Histories | RecentEvents) -> Scores:
        if not (self.cooccurrence and self.cooccurrence.weights):
            return Scores(vectors, self.table, self.bias)
        recent = histories if isinstance(histories, RecentEvents) else self.get_recent_events(histories)
        return Scores(vectors, self.table, self.bias, self.cooccurrence.compute_boosts(recent))

    def get_recent_events(self, histories: Histories) -> RecentEvents:
        arrays = gather_recent_events(np, histories, min(REPEAT_EVENT_COUNT, histories.lengths.max()), self.time_field)
        return RecentEvents(*(torch.from_numpy(array).to(self.table.device) for array in arrays))


def compute_fallback_scores(popularity: Tensor, cooccurrence: Cooccurrence | None, seconds: Tensor) -> Scores:
    """Score users without a known event by what is trending at `seconds`, or by the all-time `popularity`."""
    boost = cooccurrence.compute_trending_boosts(seconds) if cooccurrence else None
    # Beside trending counts, popularity only orders the remaining items.
    table = popularity if boost is None else popularity / popularity.max() * _POPULARITY_TIE_BREAK
    return Scores(torch.ones_like(seconds, dtype=table.dtype).unsqueeze(1), table.unsqueeze(1), None, boost)


def gather_recent_events(xp: ModuleType, histories: Histories, count: int, time_field: str) -> list[Any]:
    """Return the arrays of `RecentEvents`. `xp` is numpy, or torch if `histories` holds tensors."""
    ages = xp.arange(count)
    indices = ((histories.starts + histories.lengths - 1)[:, None] - ages).clip(0)
    is_valid = ages < histories.lengths[:, None]
    columns = (histories.events, histories.fields["seconds"], histories.fields["kinds"])
    padding = (-1, NO_TIME, NO_EVENT_TYPE)
    padded = [xp.where(is_valid, column[indices], fill) for column, fill in zip(columns, padding, strict=True)]
    return [*padded, histories.fields[time_field][indices[:, 0]]]


def group_by_length(
    lengths: IndexArray, exclude: Histories | None, width: int, device: torch.device
) -> Iterator[tuple[IndexArray, Tensor | None]]:
    """Yield the indices of users with similar `lengths`, and their `exclude` items padded with -1."""
    lengths = lengths if exclude is None else np.maximum(lengths, exclude.lengths)
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        longest = int(lengths[order[0]])
        user_count = min(_MAX_USERS_PER_CHUNK, max(1, _MAX_ENTRIES_PER_CHUNK // max(longest, width)))
        indices, order = np.split(order, [user_count])
        if exclude is None:
            yield indices, None
        else:
            padded = np.full((len(indices), longest), -1)
            padded[np.arange(longest) < exclude.lengths[indices, None]] = exclude.take(indices).pack()[0]
            yield indices, torch.from_numpy(padded).to(device)
