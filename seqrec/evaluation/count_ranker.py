"""Ranks targets under count-based scores, without a users x items array."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..data.histories import IndexArray, compute_owner_indices, is_in_sorted
from ..data.targets import Targets
from ..kernels import MISS


class CountRanker:
    """Orders items by their sparse strength in a context, and then by popularity."""

    def __init__(
        self, popularity: NDArray[Any], pairs: IndexArray | None = None, strengths: IndexArray | None = None
    ) -> None:
        """`pairs` are the ascending values of `context * items + item` that have `strengths`."""
        self.item_count = len(popularity)
        self.pairs = np.zeros(0, np.int64) if pairs is None else pairs
        # Both become their dense ranks, which keeps the combined keys below within 64 bits.
        _, self.popularity, counts = np.unique(popularity, return_inverse=True, return_counts=True)
        self.counts_at_least = np.append(np.cumsum(counts[::-1])[::-1], 0)
        levels = len(counts)
        self.bonus = self.pairs if strengths is None else (np.unique(strengths, return_inverse=True)[1] + 1) * levels
        self.stride = int(self.bonus.max(initial=0)) + levels
        contexts, items = np.divmod(self.pairs, self.item_count)
        base_keys = contexts * self.stride + self.popularity[items]
        self.keys_without_bonus = np.sort(base_keys)
        self.keys_with_bonus = np.sort(base_keys + self.bonus)

    def compute_scores(self, contexts: IndexArray, items: IndexArray) -> IndexArray:
        if len(self.pairs) == 0:
            return self.popularity[items]
        pairs = contexts * self.item_count + items
        indices = np.minimum(np.searchsorted(self.pairs, pairs), len(self.pairs) - 1)
        return self.popularity[items] + np.where(self.pairs[indices] == pairs, self.bonus[indices], 0)

    def rank(
        self, contexts: IndexArray, targets: Targets, remove_seen: bool, negatives: IndexArray | None
    ) -> IndexArray:
        """Return the targets' ranks, concatenated. Each visit has one context, and one row of `negatives`."""
        items, offsets = targets.visits.pack()
        visits = compute_owner_indices(offsets)
        target_scores = self.compute_scores(contexts[visits], items)
        if negatives is not None:
            competitors, columns = np.nonzero(negatives >= 0)
            return 1 + self._count_at_least(
                contexts, competitors, negatives[competitors, columns], visits, target_scores
            )
        # Count as if no item had a bonus, and then correct for those that have one.
        keys = contexts[visits] * self.stride + target_scores
        ranks = self.counts_at_least[np.minimum(target_scores, len(self.counts_at_least) - 1)]
        ranks += np.searchsorted(self.keys_without_bonus, keys) - np.searchsorted(self.keys_with_bonus, keys)
        if remove_seen:
            seen = targets.seen.compute_item_keys(self.item_count)
            ranks -= self._count_at_least(contexts, *np.divmod(seen, self.item_count), visits, target_scores)
            ranks[is_in_sorted(visits * self.item_count + items, seen)] = MISS
        return ranks

    def _count_at_least(
        self,
        contexts: IndexArray,
        owners: IndexArray,
        competitors: IndexArray,
        visits: IndexArray,
        target_scores: IndexArray,
    ) -> IndexArray:
        """Count the `competitors` of each target's visit that score at least as high as the target."""
        keys = np.sort(owners * self.stride + self.compute_scores(contexts[owners], competitors))
        return np.searchsorted(keys, (visits + 1) * self.stride) - np.searchsorted(
            keys, visits * self.stride + target_scores
        )
