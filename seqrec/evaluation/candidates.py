"""The negatives of the papers' sampled protocols."""

import numpy as np

from ..data.histories import IndexArray, is_in_sorted
from ..data.targets import Targets

_NEGATIVE_COUNT = 100
_REJECTION_ROUNDS = 20


def draw_negatives(targets: Targets, weights: IndexArray, remove_seen: bool, rng: np.random.Generator) -> IndexArray:
    """Return [visits, 100] distinct non-target items, drawn in proportion to `weights` and padded with -1."""
    visit_count = len(targets.users)
    item_count = len(weights)
    excluded = targets.visits.compute_item_keys(item_count)
    if remove_seen:
        excluded = np.union1d(excluded, targets.seen.compute_item_keys(item_count))
    cumulative_weights = np.cumsum(weights)
    negatives = np.full((visit_count, _NEGATIVE_COUNT), -1)
    pending = np.arange(visit_count)
    for _ in range(_REJECTION_ROUNDS):
        drawn = negatives[pending]
        drawn[drawn < 0] = np.searchsorted(
            cumulative_weights, rng.integers(cumulative_weights[-1], size=(drawn < 0).sum()), side="right"
        )
        drawn.sort(axis=1)
        drawn[
            is_in_sorted(pending[:, None] * item_count + drawn, excluded) | (np.diff(drawn, axis=1, prepend=-1) == 0)
        ] = -1
        negatives[pending] = drawn
        pending = pending[(drawn < 0).any(1)]
    # Rejection sampling is slow where most of the probability mass is excluded.
    for visit in pending:
        probabilities = weights.astype(np.float64)
        probabilities[
            excluded[slice(*np.searchsorted(excluded, [visit * item_count, (visit + 1) * item_count]))] % item_count
        ] = 0
        count = min(_NEGATIVE_COUNT, int(np.count_nonzero(probabilities)))
        negatives[visit] = -1
        if count:
            negatives[visit, :count] = rng.choice(
                item_count, count, replace=False, p=probabilities / probabilities.sum()
            )
    return negatives
