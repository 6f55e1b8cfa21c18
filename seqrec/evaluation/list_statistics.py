"""Coverage, novelty and the long tail's share: what the recommended lists hold, whatever the targets are."""

import numpy as np

from ..data.histories import IndexArray
from ..runtime.processes import ProcessGroup
from .intervals import Z_95
from .metrics import Estimate, UserMetrics

# The long tail is the catalogue without this share of its most popular items.
_HEAD_SHARE = 0.2


class ListStatistics:
    """Accumulates the lists of one process. Users are numbered from 0 to `user_count - 1`."""

    def __init__(self, popularity: IndexArray, cutoffs: tuple[int, ...], user_count: int) -> None:
        self.cutoffs = cutoffs
        item_count = len(popularity)
        novelty = -np.log2((popularity + 1) / (popularity.sum() + item_count))
        in_tail = popularity <= np.sort(popularity)[::-1][int(_HEAD_SHARE * item_count)]
        # The last column is for the padding item, -1.
        self.item_values = np.pad(np.stack([novelty, in_tail, np.ones(item_count)]), [(0, 0), (0, 1)])
        # Each user's sums over the visits: of novelty, of the tail's share, and of 1.
        self.user_sums = np.zeros((len(cutoffs), 3, user_count))
        # The lowest and the highest user whose list has each item.
        self.min_users = np.full((len(cutoffs), item_count + 1), user_count, np.int32)
        self.max_users = np.full_like(self.min_users, -1)

    def add_lists(self, users: IndexArray, lists: IndexArray) -> None:
        """`lists` is [visits, length], best first and padded with -1. `users` has each visit's user."""
        for index, k in enumerate(self.cutoffs):
            items = lists[:, :k]
            sums = self.item_values[:, items].sum(2)
            np.add.at(self.user_sums[index].T, users, (sums / np.maximum(sums[-1], 1)).T)
            owners = users.astype(np.int32).repeat(items.shape[1])
            np.minimum.at(self.min_users[index], items.ravel(), owners)
            np.maximum.at(self.max_users[index], items.ravel(), owners)

    def summarize(self, processes: ProcessGroup) -> tuple[UserMetrics, dict[str, Estimate]]:
        """Return the per-user metrics, which are NaN for a user without a list, and the coverage at each cutoff."""
        shards = processes.all_gather_object((self.user_sums, self.min_users, self.max_users))
        user_sums, min_users, max_users = zip(*shards, strict=True)
        sums = np.sum(user_sums, axis=0)
        with np.errstate(invalid="ignore"):
            per_user = {
                f"{name}@{k}": sums[index, column] / sums[index, -1]
                for column, name in enumerate(("novelty", "long_tail"))
                for index, k in enumerate(self.cutoffs)
            }
        rows = zip(self.cutoffs, np.min(min_users, axis=0)[:, :-1], np.max(max_users, axis=0)[:, :-1], strict=True)
        return per_user, {f"coverage@{k}": _estimate_coverage(low, high, sums.shape[2]) for k, low, high in rows}


def _estimate_coverage(min_users: IndexArray, max_users: IndexArray, user_count: int) -> Estimate:
    """The variance is the jackknife's: leaving out a user removes the items that no other user was offered."""
    item_count = len(min_users)
    exclusive_counts = np.bincount(min_users[min_users == max_users], minlength=user_count)
    margin = Z_95 * exclusive_counts.std() * np.sqrt(user_count - 1) / item_count
    coverage = float(np.mean(max_users >= 0))
    return Estimate(coverage, np.clip([coverage - margin, coverage + margin], 0, 1).tolist())
