"""HR, recall, NDCG and MRR from the ranks of the targets."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..data.histories import IndexArray, compute_ordinals
from ..kernels import MISS
from .intervals import Interval, compute_mean, compute_mean_interval

Metrics = dict[str, float]
UserMetrics = dict[str, NDArray[np.floating]]  # by name, one value for each user


class Estimate(NamedTuple):
    value: float
    interval: Interval


class Evaluation(NamedTuple):
    """The metrics of one ranker on one set of targets."""

    per_user: UserMetrics
    coverage: Mapping[str, Estimate] = MappingProxyType({})  # which is no mean over users

    def compute_means(self) -> Metrics:
        means = {name: compute_mean(values) for name, values in self.per_user.items()}
        return means | {name: estimate.value for name, estimate in self.coverage.items()}

    def compute_intervals(self) -> dict[str, Interval]:
        intervals = {name: compute_mean_interval(name, values) for name, values in self.per_user.items()}
        return intervals | {name: estimate.interval for name, estimate in self.coverage.items()}


def break_rank_ties(ranks: IndexArray, visits: IndexArray, is_sampled: bool) -> IndexArray:
    """Return each visit's ranks as distinct, ascending ranks in one list. `visits` is ascending, one per rank.

    A full rank counts all ties, including the visit's other targets. A sampled rank counts no other target.
    """
    keys = np.sort(visits * (MISS + 1) + ranks)
    ranks = keys % (MISS + 1)
    shifts = compute_ordinals(visits) if is_sampled else -compute_ordinals(keys[::-1])[::-1]
    return np.where(ranks == MISS, MISS, ranks + shifts)


def compute_user_metrics(
    ranks: IndexArray, visits: IndexArray, sizes: IndexArray, users: IndexArray, cutoffs: tuple[int, ...]
) -> UserMetrics:
    """Return each user's means over the visits. `ranks` and `visits` are as in `break_rank_ties`, and may omit misses.

    `sizes` counts each visit's targets, including unranked ones. `users` numbers each visit's user from 0.
    """
    is_first = compute_ordinals(visits) == 0
    visit_counts = np.bincount(users)
    ideal_gains = np.cumsum(1 / np.log2(np.arange(cutoffs[-1]) + 2.0))
    groups: dict[str, UserMetrics] = {"hr": {}, "recall": {}, "ndcg": {}, "mrr": {}}
    for k in cutoffs:
        is_hit = ranks <= k
        hit_visits = visits[is_hit]
        gains = {
            "hr": is_first[is_hit],
            "recall": 1 / sizes[hit_visits],
            "ndcg": 1 / np.log2(ranks[is_hit] + 1.0) / ideal_gains[np.minimum(sizes[hit_visits], k) - 1],
            "mrr": is_first[is_hit] / ranks[is_hit],
        }
        for name, gain in gains.items():
            groups[name][f"{name}@{k}"] = np.bincount(users[hit_visits], gain, len(visit_counts)) / visit_counts
    return {name: values for group in groups.values() for name, values in group.items()}
