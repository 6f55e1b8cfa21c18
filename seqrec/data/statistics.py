"""Summary statistics of a log."""

import numpy as np

from .histories import IndexArray, compute_owner_indices
from .interactions import Interactions


def compute_repeat_rate(items: IndexArray, offsets: IndexArray) -> float:
    """Return the share of events whose item the same user had before."""
    if len(items) == 0:
        return 0.0
    pairs = compute_owner_indices(offsets) * (int(items.max()) + 1) + items
    pairs.sort()
    return int(np.count_nonzero(pairs[1:] == pairs[:-1])) / len(items)


def describe(log: Interactions) -> dict[str, int | float | None]:
    """Return counts, history lengths, and the shares of ties and repeats.

    `tie_share` is the share of a user's consecutive events that have the same time; None if the log has no times.
    """
    statistics: dict[str, int | float | None] = {
        "users": log.num_users,
        "items": log.num_items,
        "events": log.num_events,
    }
    for name, quantile in {"min": 0, "median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}.items():
        length = np.quantile(log.lengths, quantile, method="inverted_cdf") if log.num_users else 0
        statistics[f"length_{name}"] = int(length)
    statistics["length_mean"] = log.num_events / max(log.num_users, 1)
    statistics["tie_share"] = None
    if log.times is not None:
        same_user = np.diff(compute_owner_indices(log.offsets)) == 0
        ties = same_user & (log.times[1:] == log.times[:-1])
        statistics["tie_share"] = int(ties.sum()) / max(int(same_user.sum()), 1)
    statistics["repeat_share"] = compute_repeat_rate(log.items, log.offsets)
    return statistics
