"""Item counts that decay exponentially with the number of later events."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ..data.histories import IndexArray

# Snapshots of the counts per log. Each one sorts the catalogue, so a large catalogue gets fewer.
_MAX_SNAPSHOTS = 1_000
_MIN_SNAPSHOTS = 20
_MAX_SORTED_ITEMS = 3 * 10**7
# The half-life in events of all users, and as a share of the log if that is longer.
_MIN_HALF_LIFE = 2_500
_HALF_LIFE_SHARE = 0.002


def compute_snapshot_interval(event_count: int, item_count: int) -> int:
    return max(1, event_count // min(_MAX_SNAPSHOTS, max(_MIN_SNAPSHOTS, _MAX_SORTED_ITEMS // item_count)))


def compute_half_life(event_count: int) -> float:
    return max(_MIN_HALF_LIFE, _HALF_LIFE_SHARE * event_count)


def compute_decayed_counts(
    events: IndexArray, ends: IndexArray, half_life: float, counts: NDArray[np.float64]
) -> Iterator[NDArray[np.float64]]:
    """Add the time-ordered `events` to `counts` in place, and yield it after each prefix length in `ends`."""
    for start, end in zip([0, *ends], ends, strict=False):
        counts *= 0.5 ** ((end - start) / half_life)
        np.add.at(counts, events[start:end], 1)
        yield counts
