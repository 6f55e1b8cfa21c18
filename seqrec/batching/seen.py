"""The items that a user has seen up to each token, as the `exclude_bits` of `chunked_cross_entropy`."""

import numpy as np
import torch
from torch import Tensor

from ..data.histories import Histories, compute_offsets, compute_owner_indices
from ..kernels.batching.ops import seen_bits
from .batch import Batch

# The number of events before a window that count as seen. It bounds the cost of a step on very long histories.
MAX_LOOKBACK = 2048


class SeenItems:
    def __init__(self, train: Histories, item_count: int, device: torch.device) -> None:
        event_indices = train.get_event_indices()
        user_indices = compute_owner_indices(compute_offsets(train.lengths))
        _, first_occurrences = np.unique(user_indices * item_count + train.events[event_indices], return_index=True)
        first_items = np.full(len(train.events), -1, np.int32)
        first_items[event_indices[first_occurrences]] = train.events[event_indices[first_occurrences]]
        self.first_items = torch.from_numpy(first_items).to(device)
        self.user_starts = torch.from_numpy(train.starts).to(device)
        self.item_count = item_count
        self.lookback = min(MAX_LOOKBACK, int(train.lengths.max()))

    def compute_bits(self, batch: Batch, starts: Tensor, users: Tensor) -> Tensor:
        """Return [tokens, words], for the windows of `users` that begin at the event indices `starts`."""
        token_count = len(batch.items)
        return seen_bits(
            self.first_items,
            self.user_starts,
            users,
            starts,
            batch.offsets,
            token_count,
            self.item_count,
            self.lookback,
        )
