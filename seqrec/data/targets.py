"""Held-out visits, each with the history that it is predicted from."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .histories import Histories, IndexArray, compute_ordinals
from .interactions import Interactions

# Scoring a visit encodes its history, so without a cap one outlier user could dominate the evaluation time.
MAX_VISITS_PER_USER = 2_000


class Targets(NamedTuple):
    """One entry per visit, sorted by user and then by time."""

    users: IndexArray
    histories: Histories
    seen: Histories  # `histories` plus the events that a filter removed
    visits: Histories

    def take(self, rows: NDArray[Any]) -> "Targets":
        return Targets(self.users[rows], self.histories.take(rows), self.seen.take(rows), self.visits.take(rows))

    @property
    def num_users(self) -> int:
        return int(np.count_nonzero(np.diff(self.users, prepend=-1)))

    @property
    def weights(self) -> NDArray[np.float64]:
        """Per-visit weights that sum to 1 for each user."""
        return 1 / np.bincount(self.users)[self.users]

    def select_events(self, is_target: NDArray[np.bool_] | None) -> "Targets":
        """Keep as targets only the events where `is_target` (one value per log event) is true. None keeps all."""
        if is_target is None:
            return self
        visits = self.visits.filter_events(is_target)
        return self._replace(visits=visits).take(visits.lengths > 0)

    def take_last_per_user(self) -> "Targets":
        return self.take(np.diff(self.users, append=-1) != 0)

    def sample(self, max_visits: int) -> "Targets":
        """Return a deterministic sample, in which no user has a second visit until every user has one."""
        order = np.random.default_rng(0).permutation(len(self.users))
        by_user = np.argsort(self.users[order], kind="stable")
        ordinals = np.empty_like(order)
        ordinals[by_user] = compute_ordinals(self.users)
        return self.take(np.sort(order[np.argsort(ordinals, kind="stable")[:max_visits]]))


def compute_visit_bounds(log: Interactions, by_time: bool) -> IndexArray:
    """Return the visits' offsets into the log's events. Unless `by_time`, every event is a visit."""
    starts = np.ones(log.num_events + 1, bool)
    if by_time and log.times is not None:
        starts[1:-1] = log.times[1:] != log.times[:-1]
        starts[log.offsets] = True
    return np.flatnonzero(starts)


def make_targets(log: Interactions, bounds: IndexArray, begin: IndexArray, end: IndexArray) -> Targets:
    """Return each user's events at positions `begin` to `end`, grouped into visits, except the user's first visit.

    `end` must be a visit boundary. A visit that `begin` splits is still predicted from the earlier visits only.
    """
    firsts = log.offsets[:-1]
    low = np.maximum(np.searchsorted(bounds, firsts + begin, side="right") - 1, np.searchsorted(bounds, firsts) + 1)
    high = np.searchsorted(bounds, firsts + end)
    counts = np.maximum(high - low, 0) * (end > begin)
    sampled_counts = np.minimum(counts, MAX_VISITS_PER_USER)
    users = np.repeat(np.arange(log.num_users), sampled_counts)
    visits = low[users] + (compute_ordinals(users) + 1) * counts[users] // sampled_counts[users] - 1
    starts = np.maximum(bounds[visits], (firsts + begin)[users])
    all_histories = Histories.from_log(log)
    histories = all_histories._replace(starts=firsts[users], lengths=bounds[visits] - firsts[users])
    return Targets(users, histories, histories, Histories(log.items, starts, bounds[visits + 1] - starts))
