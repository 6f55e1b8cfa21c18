"""The non-neural baselines that a model is compared with."""

from collections.abc import Iterator

import numpy as np

from ..cooccurrence.popularity import compute_decayed_counts, compute_half_life, compute_snapshot_interval
from ..data.histories import Histories, IndexArray, compute_offsets, compute_owner_indices
from ..data.targets import Targets
from .count_ranker import CountRanker

# The indices of some visits, their ranker, and each visit's context in it.
RankerChunk = tuple[IndexArray, CountRanker, IndexArray]

REPEAT_BASELINES = ("own_recent", "own_frequent")

_EVENTS_PER_CHUNK = 2**22


class Baselines:
    def __init__(self, train: Histories, popularity: IndexArray) -> None:
        self.popularity = popularity
        self.item_count = len(popularity)
        events, offsets = train.pack()
        has_predecessor = np.ones(len(events) + 1, bool)
        has_predecessor[offsets] = False
        later = np.flatnonzero(has_predecessor)
        pairs = np.unique(events[later - 1] * self.item_count + events[later], return_counts=True)
        self.popular = CountRanker(popularity)
        self.markov = CountRanker(popularity, *pairs)

    def make_rankers(
        self, targets: Targets, observed: Histories, with_trending: bool
    ) -> dict[str, Iterator[RankerChunk]]:
        """Recent popularity counts the `observed` events before a visit's last input, and trending those before it."""
        chunks = list(_split_visits(np.arange(len(targets.users)), targets))
        histories = targets.histories
        last = histories.starts + histories.lengths - 1
        rankers: dict[str, Iterator[RankerChunk]] = {
            "popularity": ((indices, self.popular, indices) for indices in chunks),
            "markov": ((indices, self.markov, histories.events[last[indices]]) for indices in chunks),
            "own_recent": (self._make_repeat_ranker(indices, histories, by_count=False) for indices in chunks),
            "own_frequent": (self._make_repeat_ranker(indices, histories, by_count=True) for indices in chunks),
        }
        if "times" in observed.fields:
            rankers["recent_popularity"] = self._iter_recent_popularity(targets, observed, last)
            if with_trending:
                rankers["trending"] = self._iter_recent_popularity(targets, observed, last + 1)
        return rankers

    def _make_repeat_ranker(self, indices: IndexArray, histories: Histories, by_count: bool) -> RankerChunk:
        events, offsets = histories.take(indices).pack()
        owners = compute_owner_indices(offsets)
        keys = owners * self.item_count + events
        if by_count:
            pairs, strengths = np.unique(keys, return_counts=True)
        else:
            pairs, from_end = np.unique(keys[::-1], return_index=True)
            strengths = len(keys) - from_end - offsets[pairs // self.item_count]
        return indices, CountRanker(self.popularity, pairs, strengths), np.arange(len(indices))

    def _iter_recent_popularity(self, targets: Targets, observed: Histories, last: IndexArray) -> Iterator[RankerChunk]:
        event_indices = observed.get_event_indices()
        event_indices = event_indices[np.argsort(observed.fields["times"][event_indices], kind="stable")]
        interval = compute_snapshot_interval(len(event_indices), self.item_count)
        snapshots = (
            np.searchsorted(observed.fields["times"][event_indices], targets.histories.fields["times"][last])
            // interval
        )
        order = np.argsort(snapshots, kind="stable")
        ends = compute_offsets(np.bincount(snapshots))
        snapshot_ends = interval * np.arange(len(ends) - 1)
        half_life = compute_half_life(len(event_indices))
        fallback_scores = self.popularity - self.popularity.max() - 1
        for snapshot, counts in enumerate(
            compute_decayed_counts(observed.events[event_indices], snapshot_ends, half_life, np.zeros(self.item_count))
        ):
            if len(visits := order[ends[snapshot] : ends[snapshot + 1]]):
                ranker = CountRanker(np.where(counts > 0, counts, fallback_scores))
                yield from ((indices, ranker, indices) for indices in _split_visits(visits, targets))


def _split_visits(indices: IndexArray, targets: Targets) -> Iterator[IndexArray]:
    """A user's visits share their events, so all their histories at once might not fit in memory."""
    chunk_numbers = np.cumsum(targets.seen.lengths[indices]) // _EVENTS_PER_CHUNK
    return filter(len, np.split(indices, np.flatnonzero(np.diff(chunk_numbers)) + 1))
